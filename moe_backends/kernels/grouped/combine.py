"""The weighted sum over each token's routes."""

import torch
import triton
import triton.language as tl

from moe_backends.kernels.launch.launcher import Launcher, ceil_div, next_power_of_2
from moe_backends.kernels.launch.platform import DISCARDED_LINE, Platform
from moe_backends.kernels.projection import Projection, in_bounds, output_factor
from moe_backends.routes import LocalRoutes

_REGISTERS = 80  # enough for ten rows in flight; by itself, ptxas aims for 32 and loads them in turn


@triton.jit
def _discard_rows(
    rows: tl.tensor,
    token: tl.tensor,
    start: tl.tensor,
    P: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LINE: tl.constexpr,
    DISCARD: tl.constexpr,
) -> None:
    """Drop BLOCK_N columns of a token's rows from the cache, so that they are never written back to memory."""
    pick = tl.arange(0, P.padded_top_k)[:, None]
    column = start + tl.arange(0, BLOCK_N // LINE)[None, :] * LINE
    tl.debug_barrier()  # other threads load these lines
    DISCARD(rows + (token * P.top_k + pick) * P.size_n + column, (pick < P.top_k) & (column < P.size_n))


@triton.jit(do_not_specialize=["discards"])
def _combine(
    rows: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    addend: tl.tensor | None,
    out: tl.tensor,
    discards: tl.tensor,
    P: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LINE: tl.constexpr,
    DISCARD: tl.constexpr,
    PDL_WAIT: tl.constexpr,
) -> None:
    """Reduce rows [T * K, H] to out [T, H], summing in float32 in top-k order.

    There is one program for each token and BLOCK_N columns. The loop is unrolled so that all K loads are in flight at
    once. The row of a skipped route was never written, and is never read. If `discards`, the rows are undefined
    afterwards. LINE is the number of values in a cache line.
    """
    PDL_WAIT()
    TOP_K: tl.constexpr = P.top_k
    GRID_N: tl.constexpr = (P.size_n + BLOCK_N - 1) // BLOCK_N
    token = (tl.program_id(0) // GRID_N).to(tl.int64)
    start = tl.program_id(0) % GRID_N * BLOCK_N
    column = start + tl.arange(0, BLOCK_N)
    exists = in_bounds(column, P.size_n, BLOCK_N)
    acc = tl.zeros([BLOCK_N], tl.float32)
    for pick in tl.static_range(TOP_K):
        route = token * P.top_k + pick
        valid, factor = output_factor(tl.load(ids + route), tl.load(weights + route), P)
        acc += factor * tl.load(rows + route * P.size_n + column, exists & valid, 0.0).to(tl.float32)
    if addend is not None:
        acc += tl.load(addend + token * P.size_n + column, exists, 0.0).to(tl.float32)
    tl.store(out + token * P.size_n + column, acc.to(out.dtype.element_ty), exists)
    if DISCARD is not None:  # noqa: SIM102  (this is a compile-time test, and the next a run-time one)
        if discards:
            _discard_rows(rows, token, start, P, BLOCK_N, LINE, DISCARD)


class Combiner:
    """A call consumes its `rows`. If they fit in the cache they are discarded there, which saves writing them back."""

    def __init__(self, down: Projection, platform: Platform) -> None:
        block_n, line = min(1024, next_power_of_2(down.size_n)), DISCARDED_LINE // down.dtype.itemsize
        self._grid_n, self._max_discarded = ceil_div(down.size_n, block_n), platform.max_cached_bytes
        discard = None if down.size_n % line else platform.discard
        self._launch = Launcher(
            _combine, platform, down, block_n, line, discard, num_warps=4, **platform.register_limit(_REGISTERS)
        )

    def __call__(self, rows: torch.Tensor, routes: LocalRoutes, addend: torch.Tensor | None, out: torch.Tensor) -> None:
        discards = int(rows.nbytes <= self._max_discarded and rows.data_ptr() % DISCARDED_LINE == 0)
        self._launch(out.shape[0] * self._grid_n, rows, routes.ids, routes.weights, addend, out, discards)
