"""The grouped GEMM behind both projections, with the gather, the activation and the scatter fused in."""

import torch
import triton
import triton.language as tl

from moe_backends.kernels.launch import Launcher, ceil_div
from moe_backends.kernels.platform import MatrixTile, Platform
from moe_backends.kernels.projection import Projection, activate, load_bias, weight_rows, within
from moe_backends.kernels.sorting import Schedule


@triton.jit
def _load_weights(
    weight: tl.tensor, expert: tl.tensor, first: tl.tensor, k: tl.tensor, P: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """[depth, columns] of one expert, for the outputs from `first` on."""
    COLUMNS: tl.constexpr = TILE.columns
    DEPTH: tl.constexpr = TILE.depth
    if TILE.described:
        block = tl.trans(tl.reshape(weight.load([expert * P.parts, first, k]), [COLUMNS, DEPTH]))
    else:
        row, exists = weight_rows(first, COLUMNS, P)
        depth = k + tl.arange(0, DEPTH)[:, None]
        rows = weight + expert.to(tl.int64) * P.expert_stride + row[None, :].to(tl.int64) * P.row_stride
        mask = exists[None, :] & within(depth, P.depth, DEPTH)
        block = tl.load(rows + depth.to(tl.int64) * P.depth_stride, mask, 0.0)
    return block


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
) -> None:
    """Sorted rows from `start`, up to `end` or ROWS of them, times the weights of the outputs from `first` on."""
    source, described, weight, bias, route_weights, out, order = pointers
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

    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for k in range(0, P.depth, TILE.depth):
        if TILE.described_source and TILE.rows == ROWS:
            rows = described.load([start, k])  # rows past `end` may hold anything, and are not stored
        else:
            depth = k + tl.arange(0, TILE.depth)[None, :]
            rows = tl.load(source_rows + depth, live[:, None] & within(depth, P.depth, TILE.depth), 0.0)
        total = tl.dot(rows, _load_weights(weight, expert, first, k, P, TILE), total, input_precision="ieee")

    if route_weights is not None:
        total *= tl.load(route_weights + route, live, 0.0)[:, None]
    if bias is not None:
        row, exists = weight_rows(first, COLUMNS, P)
        total += load_bias(bias, expert, row, exists, P)[None, :]
    result = total if P.activation is None else activate(total, P)
    column = first + tl.arange(0, OUTPUTS)[None, :]
    mask = live[:, None] & within(column, P.width, OUTPUTS)
    tl.store(out_rows + column, result.to(out.dtype.element_ty), mask)


@triton.jit
def _grouped_gemm(
    source: tl.tensor,
    described: tl.tensor | None,
    weight: tl.tensor,
    bias: tl.tensor | None,
    route_weights: tl.tensor | None,
    out: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    P: tl.constexpr,
    TILE: tl.constexpr,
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
        pointers = (source, described, weight, bias, route_weights, out, order)
        if TILE.halve and end - start <= TILE.rows // 2:
            _multiply(pointers, expert, start, end, first, TILE.rows // 2, P, TILE)
        else:
            _multiply(pointers, expert, start, end, first, TILE.rows, P, TILE)


class GroupedGemm:
    def __init__(self, projection: Projection, tile: MatrixTile, platform: Platform) -> None:
        self._projection, self._tile, self._platform = projection, tile, platform
        self._outputs = tile.columns // projection.parts
        self._across = ceil_div(projection.width, self._outputs)
        self._launch = Launcher(
            _grouped_gemm, platform, projection, tile, self._across, num_warps=tile.warps, num_stages=tile.stages
        )

    def __call__(
        self,
        source: torch.Tensor,
        matrix: tuple[torch.Tensor, torch.Tensor | None],
        schedule: Schedule,
        route_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """`matrix` is the weight and its bias. `route_weights` scale the rows of `source`."""
        projection, tile = self._projection, self._tile
        weight, bias = matrix
        if tile.described:  # as [experts * parts, width, depth], one load fetches gate and up together
            parts = weight.view(-1, projection.width, projection.depth)
            weight = self._platform.describe(parts, [projection.parts, self._outputs, tile.depth])
        described = self._platform.describe(source, [tile.rows, tile.depth]) if tile.described_source else None
        out = source.new_empty((schedule.order.shape[0], projection.width))
        self._launch(
            schedule.tiles.shape[0] * self._across, source, described, weight, bias, route_weights, out, *schedule
        )
        return out
