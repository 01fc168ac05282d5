"""Quantizing a GEMM's input once for each route, for a format in which each expert has an input scale of its own."""

import torch
import triton
import triton.language as tl

from moe_backends.backend import Weights
from moe_backends.kernels.grouped.sort import Schedule
from moe_backends.kernels.launch.launcher import Launcher, ceil_div
from moe_backends.kernels.launch.platform import Platform
from moe_backends.kernels.projection import Projection
from moe_backends.kernels.quant.activations import Activations, store_prepared

_BLOCK_VALUES = 4096


@triton.jit
def _route_quant(
    source: tl.tensor,
    input_scale: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor | None,
    sorted_token_ids: tl.tensor,
    tiles: tl.tensor,
    P: tl.constexpr,
    PREP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GRID_K: tl.constexpr,
    PDL_WAIT: tl.constexpr,
) -> None:
    """Prepare source [tokens or routes, size_k] into out [routes, size_k] in sorted order.

    There is one program for each entry of `Schedule.tiles` and each BLOCK_K columns, so it needs only one scale.
    """
    PDL_WAIT()
    tile, k_start = tl.program_id(0) // GRID_K, tl.program_id(0) % GRID_K * BLOCK_K
    entry = tiles + tile * 4
    end = tl.load(entry + 3)
    if end > 0:
        position = tl.load(entry + 2) + (tile - tl.load(entry + 1)) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        valid, column = position < end, k_start + tl.arange(0, BLOCK_K)[None, :]
        row = position if P.activation is None else tl.load(sorted_token_ids + position, valid, 0) // P.top_k
        values = tl.load(source + row.to(tl.int64) * P.size_k + column, valid & (column < P.size_k), 0.0)
        store_prepared(values, out, scales, position, valid, k_start, PREP, tl.load(input_scale + tl.load(entry)))


class RouteQuant:
    """Applies `projection.input_prep`. `block_m` is that of the schedule."""

    def __init__(self, projection: Projection, block_m: int, platform: Platform) -> None:
        assert projection.input_prep is not None
        self._prep, self._name = projection.input_prep, "down" if projection.activation is None else "gate_up"
        block_k = max(self._prep.min_block_k, min(_BLOCK_VALUES // block_m, 256))
        self._grid_k = ceil_div(projection.size_k, block_k)
        self._launch = Launcher(
            _route_quant, platform, projection, self._prep, block_m, block_k, self._grid_k, num_warps=4
        )

    def __call__(self, rows: torch.Tensor, weights: Weights, schedule: Schedule) -> Activations:
        prepared = self._prep.allocate(rows, schedule.sorted_token_ids.shape[0], rows.dtype)
        programs = schedule.tiles.shape[0] * self._grid_k
        self._launch(programs, rows, weights[f"{self._name}_input_scale"], *prepared, *schedule[:2])
        return prepared
