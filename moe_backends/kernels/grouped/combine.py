"""The weighted sum over each token's routes."""

import torch
import triton
import triton.language as tl

from moe_backends.kernels.launch.launcher import Launcher, ceil_div, padded
from moe_backends.kernels.launch.platform import Platform
from moe_backends.kernels.projection import Projection, output_factor, within
from moe_backends.routes import LocalRoutes


@triton.jit
def _combine(
    rows: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    addend: tl.tensor | None,
    out: tl.tensor,
    P: tl.constexpr,
    BLOCK: tl.constexpr,
    FENCE: tl.constexpr,
) -> None:
    """rows [T * K, H] to out [T, H], in float32 and in the order of the picks.

    One program per token and BLOCK columns. The loop is unrolled so that all K loads are in flight at once.
    The row of a skipped route was never written, and is never read.
    """
    FENCE()
    TOP_K: tl.constexpr = P.top_k
    BLOCKS: tl.constexpr = (P.width + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    column = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    exists = within(column, P.width, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for pick in tl.static_range(TOP_K):
        route = token * P.top_k + pick
        live, factor = output_factor(tl.load(ids + route), tl.load(weights + route), P)
        total += factor * tl.load(rows + route * P.width + column, exists & live, 0.0).to(tl.float32)
    if addend is not None:
        total += tl.load(addend + token * P.width + column, exists, 0.0).to(tl.float32)
    tl.store(out + token * P.width + column, total.to(out.dtype.element_ty), exists)


class Combiner:
    def __init__(self, down: Projection, platform: Platform) -> None:
        block = min(1024, padded(down.width))
        self._blocks = ceil_div(down.width, block)
        self._launch = Launcher(_combine, platform, down, block, num_warps=4)

    def __call__(self, rows: torch.Tensor, routes: LocalRoutes, addend: torch.Tensor | None, out: torch.Tensor) -> None:
        self._launch(out.shape[0] * self._blocks, rows, routes.ids, routes.weights, addend, out)
