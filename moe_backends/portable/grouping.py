"""Two ways to multiply each route's row by its own expert's matrix.

Both take one key per route: its slot, or the number of slots for a route that has none.
"""

import functools
from typing import Protocol

import torch
import torch.nn.functional as F

# Without half-precision instructions, widening an expert to float32 costs about as much as multiplying a few
# rows by it, and makes each further row several times cheaper.
_WIDEN_FROM_ROWS = 6
_MAX_GATHERED_BYTES = 2**28


class Grouping(Protocol):
    """Attributes:
    sources: The route that fills each row.
    rows: The row of each route. What it holds for a route with no slot is undefined.
    """

    sources: torch.Tensor
    rows: torch.Tensor

    def linear(self, rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor: ...


class Runs:
    """One matrix product per busy expert. It reads the counts on the host, which is free on a CPU."""

    def __init__(self, keys: torch.Tensor, slots: int) -> None:
        self.sources = keys.argsort(stable=True)
        self.rows = self.sources.argsort()
        counts = keys.bincount(minlength=slots + 1).tolist()
        self._busy = [slot for slot in range(slots) if counts[slot]]
        self._sizes = [*(counts[slot] for slot in self._busy), counts[slots]]

    def linear(self, rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        *runs, idle = rows.split(self._sizes)
        # Indexing would make autograd build a gradient of the whole weight for every expert.
        matrices = weight.unbind() if weight.requires_grad and torch.is_grad_enabled() else weight
        products = [
            _linear(run, matrices[slot], None if bias is None else bias[slot])
            for slot, run in zip(self._busy, runs, strict=True)
        ]
        if not products:  # an empty product keeps the weights in the graph, with a gradient of zero
            products = [F.linear(idle[:0], weight[0], None if bias is None else bias[0])]
        return torch.cat([*products, rows.new_zeros(len(idle), weight.shape[1])])


class Blocks:
    """Batched products over equal blocks of rows. Shapes do not depend on the routing, so nothing waits.

    A block holds the mean rows per expert, which at most doubles the arithmetic. Each gets a copy of its weights.
    """

    def __init__(self, keys: torch.Tensor, slots: int) -> None:
        routes, busy = len(keys), min(len(keys), slots + 1)
        self._size = size = -(-routes // slots)
        blocks = busy + (routes - busy) // size
        counts = keys.new_zeros(slots + 1).scatter_add_(0, keys, torch.ones_like(keys))
        needed = (counts + size - 1) // size
        last_block = needed.cumsum(0)
        shift = (last_block - needed) * size - (counts.cumsum(0) - counts)
        self.rows = keys.argsort(stable=True).argsort() + shift[keys]
        self.sources = keys.new_zeros(blocks * size).scatter_(0, self.rows, torch.arange(routes, device=keys.device))
        owners = torch.searchsorted(last_block, torch.arange(blocks, device=keys.device), right=True)
        self._owners = owners.clamp(max=slots - 1)

    def linear(self, rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        step = max(1, _MAX_GATHERED_BYTES // weight[0].nbytes)
        blocks = rows.unflatten(0, (-1, self._size))
        products = [
            part @ weight[owners].mT if bias is None else bias[owners, None].baddbmm(part, weight[owners].mT)
            for part, owners in zip(blocks.split(step), self._owners.split(step), strict=True)
        ]
        return torch.cat(products).flatten(0, 1)


def _linear(rows: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if rows.is_cpu and len(rows) >= _WIDEN_FROM_ROWS and not cpu_multiplies(rows.dtype):
        return F.linear(rows.float(), matrix.float(), None if bias is None else bias.float()).to(rows.dtype)
    return F.linear(rows, matrix, bias)


@functools.cache
def cpu_multiplies(dtype: torch.dtype) -> bool:
    """Whether this CPU has matrix instructions for `dtype` that torch uses."""
    if dtype == torch.float32:
        return True
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.float16:
        return torch.ops.mkldnn._is_mkldnn_fp16_supported()
    # oneDNN claims bf16 on any AVX-512 CPU, and emulates it on those that lack the instructions.
    emulated = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    return torch.ops.mkldnn._is_mkldnn_bf16_supported() and not emulated
