"""Copying the tokens into sorted order. It pays off for wide experts, whose many tiles then use TMA, not gathers."""

import torch
import triton
import triton.language as tl

from moe_backends.kernels.grouped.sort import Schedule
from moe_backends.kernels.launch.launcher import Launcher, ceil_div, next_power_of_2
from moe_backends.kernels.launch.platform import Platform
from moe_backends.kernels.projection import in_bounds
from moe_backends.kernels.quant.activations import Activations

_BLOCK_K, _BLOCK_SCALES = 128, 4  # the columns and the scales that each program copies


@triton.jit
def _copy(
    source: tl.tensor, out: tl.tensor, rows: tl.tuple, part: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token, position, valid = rows
    column = part * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask = valid & (column < WIDTH)
    tl.store(out + position * WIDTH + column, tl.load(source + token * WIDTH + column, mask), mask)


@triton.jit
def _presort(
    source: tl.tensor,
    scales: tl.tensor | None,
    out: tl.tensor,
    out_scales: tl.tensor | None,
    sorted_token_ids: tl.tensor,
    tiles: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    PADDED_M: tl.constexpr,
    SIZE_K: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_SCALES: tl.constexpr,
    PDL_WAIT: tl.constexpr,
) -> None:
    """Copy source [T, SIZE_K] and scales [T, NUM_GROUPS] to one row per route, with a program per tile and BLOCK_K."""
    PDL_WAIT()
    GRID_K: tl.constexpr = (SIZE_K + BLOCK_K - 1) // BLOCK_K
    tile, part = tl.program_id(0) // GRID_K, tl.program_id(0) % GRID_K
    first_tile, start, end = tl.load(tiles + tile * 4 + 1), tl.load(tiles + tile * 4 + 2), tl.load(tiles + tile * 4 + 3)
    row = tl.arange(0, PADDED_M)[:, None]
    position = start + (tile - first_tile) * BLOCK_M + row
    valid = (position < end) & in_bounds(row, BLOCK_M, PADDED_M)
    rows = ((tl.load(sorted_token_ids + position, valid, 0) // TOP_K).to(tl.int64), position.to(tl.int64), valid)
    _copy(source, out, rows, part, SIZE_K, BLOCK_K)
    if scales is not None:
        _copy(scales, out_scales, rows, part, NUM_GROUPS, BLOCK_SCALES)


class Presorter:
    def __init__(self, top_k: int, block_m: int, size_k: int, num_groups: int, platform: Platform) -> None:
        self._grid_k, padded_m = ceil_div(size_k, _BLOCK_K), next_power_of_2(block_m)
        self._launch = Launcher(
            _presort, platform, top_k, block_m, padded_m, size_k, num_groups, _BLOCK_K, _BLOCK_SCALES, num_warps=4
        )

    def __call__(self, rows: Activations, schedule: Schedule) -> Activations:
        (source, scales), routes = rows, schedule.sorted_token_ids.shape[0]
        out = _for_each_route(source, routes), None if scales is None else _for_each_route(scales, routes)
        self._launch(schedule.tiles.shape[0] * self._grid_k, *rows, *out, schedule.sorted_token_ids, schedule.tiles)
        return out


def _for_each_route(rows: torch.Tensor, routes: int) -> torch.Tensor:
    return rows.new_empty((routes, rows.shape[1]))
