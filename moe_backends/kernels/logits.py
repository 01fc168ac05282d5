"""The router's logits, with float32's accuracy and without a float32 copy of the tokens.

The product of two 16-bit floats is exact in float32, so tensor cores lose nothing on 16-bit operands. A float32 weight
is the exact sum of three bfloat16 terms. The second and third are skipped where they are zero, as they are in a router
that was loaded from a bfloat16 checkpoint.
"""

import functools

import torch
import triton
import triton.language as tl

from moe_backends.kernels.launch.launcher import Launcher, ceil_div, next_power_of_2
from moe_backends.kernels.launch.platform import Platform
from moe_backends.kernels.launch.tiles import router_suits_gemv

_MIN_PROGRAMS = 100


@triton.jit
def _logits_gemv(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    COLUMNS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL_WAIT: tl.constexpr,
) -> None:
    """Compute BLOCK_N logits of one token in each program, in float32."""
    PDL_WAIT()
    GRID_N: tl.constexpr = (COLUMNS + BLOCK_N - 1) // BLOCK_N
    token, column = tl.program_id(0) // GRID_N, tl.program_id(0) % GRID_N * BLOCK_N + tl.arange(0, BLOCK_N)
    products = tl.zeros([BLOCK_N, BLOCK_K], tl.float32)
    for start in range(0, HIDDEN, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, :]
        rows = tl.load(weight + column[:, None] * HIDDEN + k, (column[:, None] < COLUMNS) & (k < HIDDEN), 0.0)
        products += rows.to(tl.float32) * tl.load(x + token * HIDDEN + k, k < HIDDEN, 0.0).to(tl.float32)
    logits = tl.sum(products, 1)
    if bias is not None:
        logits += tl.load(bias + column, column < COLUMNS, 0.0).to(tl.float32)
    tl.store(out + token * COLUMNS + column, logits, column < COLUMNS)


@triton.jit
def _split_weight(
    weight: tl.tensor,
    terms: tl.tensor,
    counts: tl.tensor,
    HIDDEN: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL_WAIT: tl.constexpr,
) -> None:
    """Write one row's terms to [columns, 3, HIDDEN], the largest first, and how many of them are needed."""
    PDL_WAIT()
    column = tl.program_id(0).to(tl.int64)
    is_inexact = tl.zeros([BLOCK_K], tl.int32)
    for start in range(0, HIDDEN, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        rest = tl.load(weight + column * HIDDEN + k, k < HIDDEN, 0.0).to(tl.float32)
        for index in tl.static_range(3):
            term = rest.to(tl.bfloat16)
            tl.store(terms + (column * 3 + index) * HIDDEN + k, term, k < HIDDEN)
            rest -= term.to(tl.float32)
            is_inexact |= (rest != 0.0).to(tl.int32)
    tl.store(counts + column, 1 + 2 * tl.max(is_inexact))


@triton.jit(do_not_specialize=["tokens"])
def _logits_gemm(
    x: tl.tensor,
    terms: tl.tensor,
    counts: tl.tensor | None,
    bias: tl.tensor | None,
    out: tl.tensor,
    tokens: tl.tensor,
    COLUMNS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL_WAIT: tl.constexpr,
) -> None:
    """Compute one tile of [tokens, COLUMNS] in each program. Without `counts`, `terms` is the weight itself.

    The smallest terms are summed first, so that the accumulator does not round them away.
    """
    PDL_WAIT()
    GRID_N: tl.constexpr = (COLUMNS + BLOCK_N - 1) // BLOCK_N
    STEPS: tl.constexpr = (HIDDEN + BLOCK_K - 1) // BLOCK_K
    token = (tl.program_id(0) // GRID_N * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]).to(tl.int64)
    column = tl.program_id(0) % GRID_N * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    count = 1 if counts is None else tl.max(tl.load(counts + column, column < COLUMNS, 1))
    rows = terms + column.to(tl.int64) * (HIDDEN if counts is None else 3 * HIDDEN)
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for step in range(count * STEPS):
        k = step % STEPS * BLOCK_K + tl.arange(0, BLOCK_K)
        inputs = tl.load(x + token * HIDDEN + k[None, :], (token < tokens) & (k[None, :] < HIDDEN), 0.0)
        offsets = (count - 1 - step // STEPS) * HIDDEN + k[:, None]
        acc = tl.dot(inputs, tl.load(rows + offsets, (column < COLUMNS) & (k[:, None] < HIDDEN), 0.0), acc)
    if bias is not None:
        acc += tl.load(bias + column, column < COLUMNS, 0.0).to(tl.float32)
    tl.store(out + token * COLUMNS + column, acc, (token < tokens) & (column < COLUMNS))


class RouterLinear:
    """Implements `backend.LinearTopK.linear`."""

    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        self._launcher = functools.cache(self._build)
        self._gemm_for = functools.lru_cache(maxsize=4096)(self._choose_gemm)

    def __call__(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor | None:
        (tokens, hidden), columns = x.shape, weight.shape[0]
        if weight.shape[1] != hidden or (bias is not None and (bias.shape, bias.device) != ((columns,), x.device)):
            return None  # torch will say what is wrong
        is_few = router_suits_gemv(tokens, columns * hidden)
        is_direct = x.dtype == weight.dtype and x.itemsize == 2
        if not (is_few or is_direct or x.dtype == torch.bfloat16):
            return None
        if x.is_cuda and x.get_device() != torch._C._cuda_getDevice():
            with torch.cuda.device(x.device):
                return self(x, weight, bias)
        x, weight, bias = x.contiguous(), weight.contiguous(), None if bias is None else bias.contiguous()
        out, block_k = x.new_empty((tokens, columns), dtype=torch.float32), min(4096, next_power_of_2(hidden))
        if is_few:
            block_n = max(1, min(next_power_of_2(columns), 2048 // block_k))
            launch = self._launcher(_logits_gemv, 8, 1, columns, hidden, block_n, block_k)
            launch(tokens * ceil_div(columns, block_n), x, weight, bias, out)
            return out
        terms, counts = weight, None
        if not is_direct:
            terms, counts = x.new_empty((columns, 3, hidden)), x.new_empty(columns, dtype=torch.int32)
            self._launcher(_split_weight, 8, 1, hidden, block_k)(columns, weight, terms, counts)
        launch, programs = self._gemm_for(tokens, columns, hidden)
        launch(programs, x, terms, counts, bias, out, tokens)
        return out

    def _choose_gemm(self, tokens: int, columns: int, hidden: int) -> tuple[Launcher, int]:
        """Return the largest tile that gives enough programs. A smaller one is deeper, as it is bound by latency."""
        for block_m, block_n, block_k in ((128, 128, 32), (64, 64, 64), (32, 32, 128), (16, 16, 256)):
            block_n = min(block_n, max(16, next_power_of_2(columns)))
            programs = ceil_div(tokens, block_m) * ceil_div(columns, block_n)
            block = block_m, block_n, min(block_k, max(16, next_power_of_2(hidden))) if hidden % 8 == 0 else 16
            if programs >= _MIN_PROGRAMS:
                break
        return self._launcher(_logits_gemm, 8 if block_m == 128 else 4, 4, columns, hidden, *block), programs

    def _build(self, kernel: object, num_warps: int, num_stages: int, *constants: int) -> Launcher:
        return Launcher(kernel, self._platform, *constants, num_warps=num_warps, num_stages=num_stages)
