"""The weighted sum over each token's routes."""

import torch
import triton
import triton.language as tl

from moe_backends.kernels.launch.launcher import Launcher, ceil_div, next_power_of_2
from moe_backends.kernels.launch.platform import Platform
from moe_backends.kernels.projection import Projection, in_bounds, output_factor
from moe_backends.routes import LocalRoutes

_REGISTERS = 80  # enough for ten rows in flight; by itself, ptxas aims for 32 and loads them in turn


@triton.jit
def _combine(
    rows: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    addend: tl.tensor | None,
    out: tl.tensor,
    P: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL_WAIT: tl.constexpr,
) -> None:
    """Reduce rows [T * K, H] to out [T, H], summing in float32 in top-k order.

    There is one program for each token and BLOCK_N columns. The loop is unrolled so that all K loads are in flight at
    once. The row of a skipped route was never written, and is never read.
    """
    PDL_WAIT()
    TOP_K: tl.constexpr = P.top_k
    GRID_N: tl.constexpr = (P.size_n + BLOCK_N - 1) // BLOCK_N
    token = (tl.program_id(0) // GRID_N).to(tl.int64)
    column = tl.program_id(0) % GRID_N * BLOCK_N + tl.arange(0, BLOCK_N)
    exists = in_bounds(column, P.size_n, BLOCK_N)
    acc = tl.zeros([BLOCK_N], tl.float32)
    for pick in tl.static_range(TOP_K):
        route = token * P.top_k + pick
        valid, factor = output_factor(tl.load(ids + route), tl.load(weights + route), P)
        acc += factor * tl.load(rows + route * P.size_n + column, exists & valid, 0.0).to(tl.float32)
    if addend is not None:
        acc += tl.load(addend + token * P.size_n + column, exists, 0.0).to(tl.float32)
    tl.store(out + token * P.size_n + column, acc.to(out.dtype.element_ty), exists)


class Combiner:
    def __init__(self, down: Projection, platform: Platform) -> None:
        block_n = min(1024, next_power_of_2(down.size_n))
        self._grid_n = ceil_div(down.size_n, block_n)
        self._launch = Launcher(_combine, platform, down, block_n, num_warps=4, **platform.register_limit(_REGISTERS))

    def __call__(self, rows: torch.Tensor, routes: LocalRoutes, addend: torch.Tensor | None, out: torch.Tensor) -> None:
        self._launch(out.shape[0] * self._grid_n, rows, routes.ids, routes.weights, addend, out)
