"""The grouped GEMM behind both projections, with the gather, the activation and the scatter fused in."""

import torch
import triton
import triton.language as tl

from moe_backends.backend import Weights
from moe_backends.kernels import products
from moe_backends.kernels.launch import Launcher, ceil_div
from moe_backends.kernels.platform import MatrixTile, Platform
from moe_backends.kernels.projection import Projection, activate, load_bias, weight_rows, within
from moe_backends.kernels.rounding import Rounder, Rounding, Rows, store_rounded
from moe_backends.kernels.sorting import Schedule


@triton.jit
def _multiply(
    pointers: tl.tuple,
    expert: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    first: tl.tensor,
    ROWS: tl.constexpr,
    P: tl.constexpr,
    TILE: tl.constexpr,
    R: tl.constexpr,
) -> None:
    """Sorted rows from `start`, up to `end` or ROWS of them, times the weights of the outputs from `first` on."""
    source, source_scales, described, weight, bias, tables, route_weights, out, out_scales, order = pointers
    COLUMNS: tl.constexpr = TILE.columns
    OUTPUTS: tl.constexpr = COLUMNS // P.parts
    position = start + tl.arange(0, ROWS)
    live = position < end
    route = tl.load(order + position, live, 0)
    if P.activation is not None:  # tokens in, sorted rows out
        source_row, out_row = route // P.top_k, position
    else:  # sorted rows in, routes out
        source_row, out_row = position, route
    source_rows = source + source_row[:, None].to(tl.int64) * P.depth
    out_rows = out + out_row[:, None].to(tl.int64) * P.width

    row_scales = None
    if source_scales is not None:
        row_scales = source_scales + tl.where(live, source_row, 0)[:, None].to(tl.int64) * P.inputs.groups
    matrix = (weight, tables, expert, first)
    total = products.start(ROWS, P, TILE)
    for k in range(0, P.depth, TILE.depth):
        if TILE.described_source and TILE.rows == ROWS:
            rows = described.load([start, k])  # rows past `end` may hold anything, and are not stored
        else:
            depth = k + tl.arange(0, TILE.depth)[None, :]
            rows = tl.load(source_rows + depth, live[:, None] & within(depth, P.depth, TILE.depth), 0.0)
        total = products.step(total, rows, row_scales, matrix, k, P, TILE)
    total = products.finish(total, row_scales, matrix, P, TILE)

    if route_weights is not None:
        total *= tl.load(route_weights + route, live, 0.0)[:, None]
    if bias is not None:
        row, exists = weight_rows(first, COLUMNS, P)
        total += load_bias(bias, expert, row, exists, P)[None, :]
    result = total if P.activation is None else activate(total, P)
    if R is None:
        column = first + tl.arange(0, OUTPUTS)[None, :]
        mask = live[:, None] & within(column, P.width, OUTPUTS)
        tl.store(out_rows + column, result.to(out.dtype.element_ty), mask)
    else:
        result = result.to(P.stored_type).to(tl.float32)  # as if it had been stored and then rounded
        store_rounded(result, out, out_scales, out_row[:, None], live[:, None], first, R)


@triton.jit
def _grouped_gemm(
    source: tl.tensor,
    source_scales: tl.tensor | None,
    described: tl.tensor | None,
    weight: tl.tensor,
    bias: tl.tensor | None,
    scale: tl.tensor | None,
    zero: tl.tensor | None,
    global_scale: tl.tensor | None,
    group_index: tl.tensor | None,
    input_scale: tl.tensor | None,
    route_weights: tl.tensor | None,
    out: tl.tensor,
    out_scales: tl.tensor | None,
    order: tl.tensor,
    tiles: tl.tensor,
    P: tl.constexpr,
    TILE: tl.constexpr,
    R: tl.constexpr,
    ACROSS: tl.constexpr,
    FENCE: tl.constexpr,
) -> None:
    """source [rows, depth] times each row's expert, to out [routes, width].

    The grid is ACROSS programs for each entry of `Schedule.tiles`. It is sized for the worst routing, so counts
    never visit the host; a spare program reads its entry and leaves.
    """
    FENCE()
    entry = tiles + tl.program_id(0) // ACROSS * 4
    expert, first_tile, start, end = (tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3))
    if end > 0:
        band_tiles = (end - start + (TILE.rows - 1)) // TILE.rows
        in_band = tl.program_id(0) - first_tile * ACROSS
        start += in_band % band_tiles * TILE.rows
        first = in_band // band_tiles * (TILE.columns // P.parts)
        tables = (scale, zero, global_scale, group_index, input_scale)
        pointers = (source, source_scales, described, weight, bias, tables, route_weights, out, out_scales, order)
        if TILE.halve and end - start <= TILE.rows // 2:
            _multiply(pointers, expert, start, end, first, TILE.rows // 2, P, TILE, R)
        else:
            _multiply(pointers, expert, start, end, first, TILE.rows, P, TILE, R)


class GroupedGemm:
    """`rounding` is that of the next product's input. It is done here where a tile holds whole groups."""

    def __init__(self, projection: Projection, tile: MatrixTile, rounding: Rounding | None, platform: Platform) -> None:
        self._projection, self._tile, self._platform = projection, tile, platform
        self._outputs = tile.columns // projection.parts
        self._across = ceil_div(projection.width, self._outputs)
        self._fused = rounding if rounding and rounding.group and self._outputs % rounding.group == 0 else None
        self._round = Rounder(None if self._fused else rounding, platform)
        self._launch = Launcher(
            _grouped_gemm, platform, projection, tile, self._fused, self._across,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip

    def __call__(
        self, rows: Rows, weights: Weights, schedule: Schedule, route_weights: torch.Tensor | None = None
    ) -> Rows:
        """`route_weights` scale the rows."""
        projection, tile, source = self._projection, self._tile, rows[0]
        weight = weights["down" if projection.activation is None else "gate_up"]
        if projection.packing and projection.packing.operand and projection.packing.element == "e4m3":
            weight = weight.view(projection.packing.operand)
        if tile.described:  # as [experts * parts, width, depth], one load fetches gate and up together
            parts = weight.view(-1, projection.width, projection.depth)
            weight = self._platform.describe(parts, [projection.parts, self._outputs, tile.depth])
        described = self._platform.describe(source, [tile.rows, tile.depth]) if tile.described_source else None
        routes = schedule.order.shape[0]
        if self._fused:
            out = self._fused.allocate(source, routes, projection.dtype)
        else:
            out = source.new_empty((routes, projection.width), dtype=projection.dtype), None
        programs, tensors = schedule.tiles.shape[0] * self._across, projection.tensors(weights)
        self._launch(programs, *rows, described, weight, *tensors, route_weights, *out, *schedule)
        return out if self._fused else self._round(out[0])
