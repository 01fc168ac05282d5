"""LoRA inside the grouped path: a narrow GEMM by every adapter's A, whose result the main GEMM multiplies by B."""

import torch
import triton
import triton.language as tl

from moe_backends.backend import Weights
from moe_backends.kernels.grouped.sort import Schedule
from moe_backends.kernels.launch.launcher import Launcher, padded
from moe_backends.kernels.launch.platform import MatrixTile, Platform
from moe_backends.kernels.projection import Projection, weight_rows, within

Update = tuple[torch.Tensor | None, torch.Tensor | None]  # sorted rows times A, and B


@triton.jit
def _shrink(
    source: tl.tensor,
    a: tl.tensor,
    owners: tl.tensor,
    scales: tl.tensor,
    adapters: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    P: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    FENCE: tl.constexpr,
) -> None:
    """source [rows, depth] to out [routes, adapter columns] in sorted order, with 0 in other adapters' columns.

    One program for each entry of `Schedule.tiles` and each COLUMNS. One whose rows own none of its columns reads no A.
    """
    FENCE()
    ACROSS: tl.constexpr = P.adapter_columns // COLUMNS
    tile = tl.program_id(0) // ACROSS
    entry = tiles + tile * 4
    expert, first_tile, start, end = (tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3))
    if end > 0:
        position = start + (tile - first_tile) * ROWS + tl.arange(0, ROWS)
        live = position < end
        token = tl.load(order + position, live, 0) // P.top_k
        adapter = tl.load(adapters + token, live, -1)
        if P.activation is not None:
            found = (adapter == -1).to(tl.int32)
            for first in range(0, P.adapter_columns, 32):
                some = tl.load(owners + first + tl.arange(0, 32))
                found |= tl.max((adapter[:, None] == some[None, :]).to(tl.int32), 1)
        column = tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)
        owned = adapter[:, None] == tl.load(owners + column)[None, :]
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        if tl.max(owned.to(tl.int32)) > 0:
            rows = source + (token if P.activation is not None else position)[:, None].to(tl.int64) * P.depth
            matrix = a + (expert.to(tl.int64) * P.adapter_columns + column[None, :]) * P.depth
            for k in range(0, P.depth, DEPTH):
                depth = k + tl.arange(0, DEPTH)
                is_inside = within(depth, P.depth, DEPTH)
                inputs = tl.load(rows + depth[None, :], live[:, None] & is_inside[None, :], 0.0)
                block = tl.load(matrix + depth[:, None], is_inside[:, None], 0.0)
                total = tl.dot(inputs, block, total, input_precision="ieee")
        total = tl.where(owned, total * tl.load(scales + column)[None, :], 0.0)
        if P.activation is not None:  # an id that names no adapter must not pass for none
            total = tl.where(found[:, None] > 0, total, float("nan"))
        places = out + position[:, None].to(tl.int64) * P.adapter_columns + column[None, :]
        tl.store(places, total.to(out.dtype.element_ty), live[:, None])


@triton.jit
def expand(total: tl.tensor, update: tl.tuple, matrix: tl.tuple, P: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """float32 [rows, columns] plus the rows' updates, from `_shrink`'s result, B, and the rows with their mask."""
    shrunk, b, position, live = update
    _weight, _tables, expert, first = matrix
    COLUMNS: tl.constexpr = TILE.columns
    STEP: tl.constexpr = 32
    row, exists = weight_rows(first, COLUMNS, P, 2 if TILE.paired else 1)
    rows = shrunk + position[:, None].to(tl.int64) * P.adapter_columns
    factors = b + (expert.to(tl.int64) * (P.parts * P.width) + row[None, :]) * P.adapter_columns
    for k in range(0, P.adapter_columns, STEP):
        column = k + tl.arange(0, STEP)
        block = tl.load(factors + column[:, None], exists[None, :], 0.0)
        total = tl.dot(tl.load(rows + column[None, :], live[:, None], 0.0), block, total, input_precision="ieee")
    return total


class Shrinker:
    def __init__(self, projection: Projection, tile: MatrixTile, platform: Platform) -> None:
        self._name, self._columns = "down" if projection.activation is None else "gate_up", projection.adapter_columns
        columns = 32 if self._columns % 64 or tile.rows <= 32 else 64
        is_regular = projection.depth % 8 == 0 and projection.dtype.itemsize == 2
        depth = max(16, min(padded(projection.depth), 32 if not is_regular else 128 if tile.rows <= 32 else 64))
        warps = 8 if tile.rows > 64 else 4
        self._across = self._columns // columns
        self._launch = Launcher(_shrink, platform, projection, tile.rows, columns, depth, num_warps=warps)

    def __call__(self, rows: torch.Tensor, weights: Weights, adapters: torch.Tensor, schedule: Schedule) -> Update:
        a, b, owners, scales = (weights[f"{self._name}_lora_{suffix}"] for suffix in ("a", "b", "owners", "scales"))
        out = rows.new_empty((schedule.order.shape[0], self._columns))
        self._launch(schedule.tiles.shape[0] * self._across, rows, a, owners, scales, adapters, out, *schedule[:2])
        return out, b
