"""The dot product of each route's row with its token's row, which is the gradient of a routing weight."""

import torch
import triton
import triton.language as tl

from moe_backends.kernels.launch.launcher import Launcher, next_power_of_2
from moe_backends.kernels.launch.platform import Platform
from moe_backends.kernels.projection import Projection, in_bounds


@triton.jit
def _route_dots(
    rows: tl.tensor,
    tokens: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    P: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL_WAIT: tl.constexpr,
) -> None:
    """Reduce rows [T * K, H] and tokens [T, H] to out [T, K], with one program for each route. A skipped one gets 0."""
    PDL_WAIT()
    route = tl.program_id(0).to(tl.int64)
    slot = tl.load(ids + route)
    products = tl.zeros([BLOCK_N], tl.float32)
    for start in range(0, P.size_n, BLOCK_N):
        column = start + tl.arange(0, BLOCK_N)
        mask = in_bounds(column, P.size_n, BLOCK_N) & (slot >= 0) & (slot < P.experts)
        row = tl.load(rows + route * P.size_n + column, mask, 0.0).to(tl.float32)
        products += row * tl.load(tokens + route // P.top_k * P.size_n + column, mask, 0.0).to(tl.float32)
    tl.store(out + route, tl.sum(products))


class RouteDots:
    def __init__(self, down: Projection, platform: Platform) -> None:
        self._launch = Launcher(_route_dots, platform, down, min(1024, next_power_of_2(down.size_n)), num_warps=4)

    def __call__(self, rows: torch.Tensor, tokens: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(ids, dtype=torch.float32)
        self._launch(ids.numel(), rows, tokens, ids, out)
        return out
