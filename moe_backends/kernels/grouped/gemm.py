"""The grouped GEMM behind both projections, with the gather, the activation and the scatter fused in."""

from typing import Protocol

import torch
import triton
import triton.language as tl

from moe_backends.backend import Weights
from moe_backends.kernels.grouped import mainloop
from moe_backends.kernels.grouped.lora import Update, expand
from moe_backends.kernels.grouped.sort import Schedule
from moe_backends.kernels.launch.launcher import Launcher, ceil_div
from moe_backends.kernels.launch.platform import MatrixTile, Platform
from moe_backends.kernels.projection import Projection, activate, load_bias, weight_rows, within
from moe_backends.kernels.quant.activations import Rows, Stager, Staging, store_staged


@triton.jit
def _results(
    total: tl.tensor,
    row_scales: tl.tensor | None,
    factors: tl.tensor | None,
    bias: tl.tensor | None,
    update: tl.tuple,
    matrix: tl.tuple,
    P: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """One of a program's sums to [rows, outputs] in the layer's type."""
    COLUMNS: tl.constexpr = TILE.columns
    _weight, _tables, expert, first = matrix
    total = mainloop.finish(total, row_scales, matrix, P, TILE)
    if P.adapter_columns > 0:
        total = expand(total, update, matrix, P, TILE)
    if factors is not None:
        total *= factors[:, None]
    if bias is not None:
        row, exists = weight_rows(first, COLUMNS, P, 2 if TILE.paired else 1)
        total += load_bias(bias, expert, row, exists, P)[None, :]
    return (total if P.activation is None else activate(total, P)).to(P.stored_type)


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
    S: tl.constexpr,
) -> None:
    """Sorted rows from `start`, up to `end` or ROWS of them, times the weights of the outputs from `first` on."""
    source, source_scales, described, weight, bias, tables, shrunk, b, route_weights, out, out_scales, order = pointers
    OUTPUTS: tl.constexpr = TILE.columns // P.parts
    position = start + tl.arange(0, ROWS)
    live = position < end
    route = tl.load(order + position, live, 0)
    if P.activation is not None:  # tokens in, sorted rows out
        source_row, out_row = route // P.top_k, position
    else:  # sorted rows in, routes out
        source_row, out_row = position, route
    ENTRIES: tl.constexpr = P.depth // P.inputs_per_entry
    STEP: tl.constexpr = TILE.depth // P.inputs_per_entry
    source_rows = source + source_row[:, None].to(tl.int64) * ENTRIES

    row_scales = None
    if source_scales is not None:
        row_scales = source_scales + tl.where(live, source_row, 0).to(tl.int64) * P.inputs.groups
    matrix, neighbour = (weight, tables, expert, first), (weight, tables, expert, first + OUTPUTS)
    total, second = mainloop.start(ROWS, P, TILE), mainloop.start(ROWS, P, TILE)
    for k in range(0, P.depth, TILE.depth):
        if TILE.described_source and TILE.rows == ROWS:
            rows = described.load([start, k])  # rows past `end` may hold anything, and are not stored
        else:
            depth = k // P.inputs_per_entry + tl.arange(0, STEP)[None, :]
            rows = tl.load(source_rows + depth, live[:, None] & within(depth, ENTRIES, STEP), 0.0)
        total = mainloop.step(total, rows, row_scales, matrix, k, P, TILE)
        if TILE.paired:
            second = mainloop.step(second, rows, row_scales, neighbour, k, P, TILE)

    factors = None
    if route_weights is not None:
        factors = tl.load(route_weights + route, live, 0.0)
    update = (shrunk, b, position, live)
    result = _results(total, row_scales, factors, bias, update, matrix, P, TILE)
    if TILE.paired:
        both = tl.join(result, _results(second, row_scales, factors, bias, update, neighbour, P, TILE))
        result = tl.reshape(tl.permute(both, 0, 2, 1), [ROWS, 2 * OUTPUTS])
    if S is None:
        column = first + tl.arange(0, result.shape[1])[None, :]
        mask = live[:, None] & within(column, P.width, result.shape[1])
        tl.store(out + out_row[:, None].to(tl.int64) * P.width + column, result, mask)
    else:
        store_staged(result, out, out_scales, out_row[:, None], live[:, None], first, S)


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
    shrunk: tl.tensor | None,
    b: tl.tensor | None,
    route_weights: tl.tensor | None,
    out: tl.tensor,
    out_scales: tl.tensor | None,
    order: tl.tensor,
    tiles: tl.tensor,
    P: tl.constexpr,
    TILE: tl.constexpr,
    S: tl.constexpr,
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
        first = in_band // band_tiles * (TILE.span // P.parts)
        tables = (scale, zero, global_scale, group_index, input_scale)
        pointers = (
            source,
            source_scales,
            described,
            weight,
            bias,
            tables,
            shrunk,
            b,
            route_weights,
            out,
            out_scales,
            order,
        )
        if TILE.halve and end - start <= TILE.rows // 2:
            _multiply(pointers, expert, start, end, first, TILE.rows // 2, P, TILE, S)
        else:
            _multiply(pointers, expert, start, end, first, TILE.rows, P, TILE, S)


class Gemm(Protocol):
    def __call__(
        self,
        rows: Rows,
        weights: Weights,
        schedule: Schedule,
        update: Update,
        route_weights: torch.Tensor | None = None,
    ) -> Rows:
        """`route_weights` scale the rows. The result is staged for the next product."""


def build_gemm(projection: Projection, tile: MatrixTile, staging: Staging | None, platform: Platform) -> Gemm:
    return platform.own_gemm(projection, tile, staging) or GroupedGemm(projection, tile, staging, platform)


class GroupedGemm:
    """`staging` is that of the next product's input. It is done here where a tile holds whole groups."""

    def __init__(self, projection: Projection, tile: MatrixTile, staging: Staging | None, platform: Platform) -> None:
        self._projection, self._tile, self._platform = projection, tile, platform
        outputs = tile.span // projection.parts
        self._across = ceil_div(projection.width, outputs)
        self._fused = staging if staging and staging.least_columns <= outputs else None
        self._stage = Stager(staging, platform) if staging and not self._fused else None
        self._launch = Launcher(
            _grouped_gemm, platform, projection, tile, self._fused, self._across,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip

    def __call__(
        self,
        rows: Rows,
        weights: Weights,
        schedule: Schedule,
        update: Update,
        route_weights: torch.Tensor | None = None,
    ) -> Rows:
        projection, tile, source = self._projection, self._tile, rows[0]
        weight = self._operand(weights["down" if projection.activation is None else "gate_up"])
        described = self._platform.describe(source, [tile.rows, tile.depth]) if tile.described_source else None
        routes = schedule.order.shape[0]
        if self._fused:
            out = self._fused.allocate(source, routes, projection.dtype)
        else:
            out = source.new_empty((routes, projection.width), dtype=projection.dtype), None
        programs, tensors = schedule.tiles.shape[0] * self._across, projection.tensors(weights)
        self._launch(programs, *rows, described, weight, *tensors, *update, route_weights, *out, *schedule[:2])
        return self._stage(out[0]) if self._stage else out

    def _operand(self, weight: torch.Tensor) -> object:
        projection, tile, packing = self._projection, self._tile, self._projection.packing
        depth = tile.depth
        if packing and packing.order:
            weight, depth = weight.view(torch.int32), depth // packing.per_word
        elif packing and packing.operand and packing.element == "e4m3":
            weight = weight.view(packing.operand)
        if not tile.described:
            return weight
        # As [experts * parts, width, depth], one load fetches gate and up together.
        parts = weight.view(-1, projection.width, weight.shape[2])
        return self._platform.describe(parts, [projection.parts, tile.columns // projection.parts, depth])
