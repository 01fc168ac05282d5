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
from moe_backends.kernels.launch.tiles import GemmConfig, router_suits_gemv

_PROGRAMS = 132  # one for each SM of an H100
_MAX_SPLITS, _SUM_BLOCK = 16, 256
_MIN_ROUNDED_LOGITS = 2**18  # from here on, so many programs read each weight that a 16-bit copy pays for its launch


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
def _round_weight(
    weight: tl.tensor,
    rounded: tl.tensor,
    lost_bits: tl.tensor,
    HIDDEN: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL_WAIT: tl.constexpr,
) -> None:
    """Write one row of the weight in bfloat16, and a number that is 0 if that is exact."""
    PDL_WAIT()
    row, bits = tl.program_id(0).to(tl.int64), tl.zeros([BLOCK_K], tl.int32)
    for start in range(0, HIDDEN, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        values = tl.load(weight + row * HIDDEN + k, k < HIDDEN, 0.0).to(tl.float32)
        tl.store(rounded + row * HIDDEN + k, values.to(tl.bfloat16), k < HIDDEN)
        bits |= values.to(tl.int32, bitcast=True)
    tl.store(lost_bits + row, tl.max(bits & 65535))


@triton.jit
def _leading_term(values: tl.tensor) -> tl.tensor:
    """Return float32 values truncated to bfloat16's precision."""
    return (values.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)


@triton.jit
def _load_step(x: tl.tensor, weight: tl.tensor, k: tl.tensor, HIDDEN: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tuple:
    """Return tokens [K, M] and weights [N, K], given the starts of their rows."""
    offsets = tl.multiple_of(k, BLOCK_K) + tl.arange(0, BLOCK_K)
    is_inside = tl.full([BLOCK_K], True, tl.int1) if HIDDEN % BLOCK_K == 0 else offsets < HIDDEN
    inputs = tl.load(x + offsets[:, None], is_inside[:, None], 0.0)
    return inputs, tl.load(weight + offsets[None, :], is_inside[None, :], 0.0)


@triton.jit
def _add_product(carried: tl.tensor, rows: tl.tensor, inputs: tl.tensor) -> tl.tensor:
    """Add a product to float32 sums, which `carried` holds either as they are or as their bits in int32.

    Computed `rows` need the bits, so that Triton waits for the wgmma that reads them. See `grouped.mainloop.init`.
    """
    acc = tl.dot(rows.to(inputs.dtype), inputs, carried.to(tl.float32, bitcast=True))
    return acc.to(carried.dtype, bitcast=True)


@triton.jit(do_not_specialize=["tokens", "steps"])
def _logits_gemm(
    x: tl.tensor,
    weight: tl.tensor,
    rounded: tl.tensor | None,
    lost_bits: tl.tensor | None,
    bias: tl.tensor | None,
    out: tl.tensor,
    tokens: tl.tensor,
    steps: tl.tensor,
    COLUMNS: tl.constexpr,
    HIDDEN: tl.constexpr,
    TILE: tl.constexpr,
    PDL_WAIT: tl.constexpr,
) -> None:
    """Compute out [splits, tokens, COLUMNS]. Each program has one tile, and one split of `steps` steps along HIDDEN.

    A router has so few columns that only splitting the reduction gives enough programs. `rounded` and
    `lost_bits` are from `_round_weight`. Without them, each program rounds its own part of the weight.
    """
    PDL_WAIT()
    BLOCK_M: tl.constexpr = TILE.block_m
    BLOCK_N: tl.constexpr = TILE.block_n
    BLOCK_K: tl.constexpr = TILE.block_k
    GRID_N: tl.constexpr = (COLUMNS + BLOCK_N - 1) // BLOCK_N
    grid_m, rest = tl.cdiv(tokens, BLOCK_M), tl.program_id(0) // GRID_N
    token, split = (rest % grid_m * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]).to(tl.int64), rest // grid_m
    column = tl.program_id(0) % GRID_N * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    x += tl.minimum(token, tokens - 1) * HIDDEN
    row = tl.minimum(column, COLUMNS - 1).to(tl.int64)
    weight += row * HIDDEN
    start = split * steps * BLOCK_K
    count = tl.minimum(steps, tl.cdiv(HIDDEN - start, BLOCK_K))
    bits = tl.zeros([BLOCK_N, BLOCK_K], tl.int32) if rounded is None else tl.load(lost_bits + row)
    first_try = weight if rounded is None else rounded + row * HIDDEN
    carried = tl.zeros([BLOCK_N, BLOCK_M], tl.float32 if first_try.dtype == x.dtype else tl.int32)
    for step in range(count):
        inputs, rows = _load_step(x, first_try, start + step * BLOCK_K, HIDDEN, BLOCK_K)
        if rows.dtype != inputs.dtype:
            bits |= rows.to(tl.float32).to(tl.int32, bitcast=True)
        carried = _add_product(carried, rows, inputs)
    acc = carried.to(tl.float32, bitcast=True)
    if weight.dtype.element_ty != x.dtype.element_ty:  # noqa: SIM102  (this is a compile-time test)
        if tl.max(bits & 65535) > 0:  # start again, with the smallest terms, which a large sum would round away
            exact = tl.zeros([BLOCK_N, BLOCK_M], tl.int32)
            for turn in tl.range(3 * count, num_stages=2):
                inputs, rows = _load_step(x, weight, start + turn % count * BLOCK_K, HIDDEN, BLOCK_K)
                terms = rows.to(tl.float32)
                for index in tl.static_range(2):
                    terms = tl.where(turn < (2 - index) * count, terms - _leading_term(terms), terms)
                exact = _add_product(exact, _leading_term(terms), inputs)
            acc = exact.to(tl.float32, bitcast=True)
    if bias is not None:
        acc += tl.load(bias + column, (column < COLUMNS) & (split == 0), 0.0).to(tl.float32)
    tl.store(out + (split * tokens + token) * COLUMNS + column, acc, (token < tokens) & (column < COLUMNS))


@triton.jit(do_not_specialize=["tokens", "splits"])
def _sum_splits(
    partial: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    splits: tl.tensor,
    COLUMNS: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL_WAIT: tl.constexpr,
) -> None:
    """Sum partial [splits, tokens, COLUMNS] into out [tokens, COLUMNS]."""
    PDL_WAIT()
    count = tokens * COLUMNS
    index, split = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, MAX_SPLITS)[:, None]
    terms = tl.load(partial + split * count + index[None, :], (split < splits) & (index[None, :] < count), 0.0)
    tl.store(out + index, tl.sum(terms, 0), index < count)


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
        rounded = lost_bits = None
        if not is_direct and tokens * columns >= _MIN_ROUNDED_LOGITS:
            rounded, lost_bits = x.new_empty((columns, hidden)), x.new_empty(columns, dtype=torch.int32)
            self._launcher(_round_weight, 8, 1, hidden, block_k)(columns, weight, rounded, lost_bits)
        launch, tiles, steps, splits = self._gemm_for(tokens, columns, hidden, is_direct or rounded is not None)
        partial = out if splits == 1 else out.new_empty((splits, tokens, columns))
        launch(tiles * splits, x, weight, rounded, lost_bits, bias, partial, tokens, steps)
        if splits > 1:
            launch = self._launcher(_sum_splits, 4, 1, columns, _MAX_SPLITS, _SUM_BLOCK)
            launch(ceil_div(out.numel(), _SUM_BLOCK), partial, out, tokens, splits)
        return out

    def _choose_gemm(self, tokens: int, columns: int, hidden: int, is_16_bits: bool) -> tuple[Launcher, int, int, int]:
        """Return the kernel, its number of tiles, the steps in each split, and the number of splits."""
        is_large = is_16_bits and tokens * columns >= 2**18 and self._platform.shared_memory >= 2**17
        block_m = 16 if tokens <= 16 else 32 if tokens * columns <= 2**14 else 64 if tokens <= 512 else 128
        block_n = min(128 if is_large else 64, max(16, next_power_of_2(columns)))
        max_block_k = 64 if self._platform.shared_memory > 2**16 else 32  # Radeon's registers hold no more
        block_k = min(max_block_k, max(16, next_power_of_2(hidden))) if hidden % 8 == 0 else 16
        stage_bytes = block_k * (2 * block_m + (2 if is_16_bits else 4) * block_n)
        tile = GemmConfig(
            block_m, block_n, block_k, 8 if block_n > 64 else 4, min(4, self._platform.shared_memory // stage_bytes)
        )
        tiles, total = ceil_div(tokens, block_m) * ceil_div(columns, block_n), ceil_div(hidden, block_k)
        steps = ceil_div(total, max(1, min(_PROGRAMS // tiles, _MAX_SPLITS)))
        launch = self._launcher(_logits_gemm, tile.num_warps, tile.num_stages, columns, hidden, tile)
        return launch, tiles, steps, ceil_div(total, steps)

    def _build(self, kernel: object, num_warps: int, num_stages: int, *constants: object) -> Launcher:
        options = self._platform.register_limit(255) if self._platform.spills_early and kernel is _logits_gemm else {}
        return Launcher(kernel, self._platform, *constants, num_warps=num_warps, num_stages=num_stages, **options)
