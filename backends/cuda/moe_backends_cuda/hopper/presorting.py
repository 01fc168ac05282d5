"""A sorted copy of the tokens. It pays for wide experts, whose many tiles then load it by TMA and gather nothing."""

import torch
import triton
import triton.language as tl

from moe_backends.kernels.grouped.sort import Schedule
from moe_backends.kernels.launch.launcher import Launcher, ceil_div
from moe_backends.kernels.launch.platform import Platform
from moe_backends.kernels.quant.activations import Rows

_COLUMNS, _SCALES = 128, 4  # for each program


@triton.jit
def _copy(
    source: tl.tensor, out: tl.tensor, rows: tl.tuple, part: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    token, position, live = rows
    column = part * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = live & (column < WIDTH)
    tl.store(out + position * WIDTH + column, tl.load(source + token * WIDTH + column, mask), mask)


@triton.jit
def _presort(
    source: tl.tensor,
    scales: tl.tensor | None,
    out: tl.tensor,
    out_scales: tl.tensor | None,
    order: tl.tensor,
    tiles: tl.tensor,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUPS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SCALES: tl.constexpr,
    FENCE: tl.constexpr,
) -> None:
    """source [T, DEPTH] and scales [T, GROUPS] to a row for each route. One program per tile and COLUMNS."""
    FENCE()
    ACROSS: tl.constexpr = (DEPTH + COLUMNS - 1) // COLUMNS
    tile, part = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS
    first_tile, start, end = tl.load(tiles + tile * 4 + 1), tl.load(tiles + tile * 4 + 2), tl.load(tiles + tile * 4 + 3)
    position = start + (tile - first_tile) * ROWS + tl.arange(0, ROWS)[:, None]
    live = position < end
    rows = ((tl.load(order + position, live, 0) // TOP_K).to(tl.int64), position.to(tl.int64), live)
    _copy(source, out, rows, part, DEPTH, COLUMNS)
    if scales is not None:
        _copy(scales, out_scales, rows, part, GROUPS, SCALES)


class Presorter:
    def __init__(self, top_k: int, tile_rows: int, depth: int, groups: int, platform: Platform) -> None:
        self._across = ceil_div(depth, _COLUMNS)
        self._launch = Launcher(_presort, platform, top_k, tile_rows, depth, groups, _COLUMNS, _SCALES, num_warps=4)

    def __call__(self, rows: Rows, schedule: Schedule) -> Rows:
        (source, scales), routes = rows, schedule.order.shape[0]
        out = _for_each_route(source, routes), None if scales is None else _for_each_route(scales, routes)
        self._launch(schedule.tiles.shape[0] * self._across, *rows, *out, schedule.order, schedule.tiles)
        return out


def _for_each_route(rows: torch.Tensor, routes: int) -> torch.Tensor:
    return rows.new_empty((routes, rows.shape[1]))
