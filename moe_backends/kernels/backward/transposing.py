"""The weights as the backward pass's GEMMs read them."""

import functools

import torch
import triton
import triton.language as tl

from moe_backends.backend import Weights
from moe_backends.kernels.launch.launcher import Launcher, ceil_div
from moe_backends.kernels.launch.platform import Platform

_BLOCK = 64


@triton.jit
def _transpose(
    source: tl.tensor,
    out: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL_WAIT: tl.constexpr,
) -> None:
    """Copy [experts, ROWS, COLUMNS] to [experts, COLUMNS, ROWS]. Unlike torch's copy, both sides are coalesced."""
    PDL_WAIT()
    GRID_M: tl.constexpr = (ROWS + BLOCK - 1) // BLOCK
    GRID_N: tl.constexpr = (COLUMNS + BLOCK - 1) // BLOCK
    first = (tl.program_id(0) // (GRID_M * GRID_N)).to(tl.int64) * (ROWS * COLUMNS)
    row = tl.program_id(0) // GRID_N % GRID_M * BLOCK + tl.arange(0, BLOCK)[:, None]
    column = tl.program_id(0) % GRID_N * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask = (row < ROWS) & (column < COLUMNS)
    tl.store(out + first + column * ROWS + row, tl.load(source + first + row * COLUMNS + column, mask), mask)


class Transposer:
    """Swaps the names of gate_up and down, and of LoRA's A and B. Only the factors are copied.

    A dense matrix becomes a transposed view. A quantized one stays as it is, and is read along the other axis.
    """

    def __init__(self, is_dense: bool, platform: Platform) -> None:
        self._is_dense = is_dense
        self._launcher = functools.cache(lambda rows, columns: Launcher(_transpose, platform, rows, columns, _BLOCK))

    def __call__(self, weights: Weights) -> Weights:
        result = {}
        for name, tensor in weights.items():
            own, other = ("down", "gate_up") if name.startswith("down") else ("gate_up", "down")
            suffix = name.removeprefix(own)
            if suffix in ("_lora_a", "_lora_b"):
                result[other + ("_lora_b" if suffix == "_lora_a" else "_lora_a")] = self._copy(tensor)
            elif suffix != "_bias":
                result[other + suffix] = tensor.mT if self._is_dense and not suffix else tensor
        return result

    def _copy(self, factor: torch.Tensor) -> torch.Tensor:
        experts, rows, columns = factor.shape
        out = factor.new_empty((experts, columns, rows))
        self._launcher(rows, columns)(experts * ceil_div(rows, _BLOCK) * ceil_div(columns, _BLOCK), factor, out)
        return out
