"""Tile sizes from the expected rows per expert, the card's LDS and waves of 64 lanes.

They are known to compile with no spill and to fit. None has been timed.
"""

import math
from dataclasses import replace

from moe_backends.kernels.launch.launcher import ceil_div, padded
from moe_backends.kernels.launch.platform import FewTokenTiles, GroupedTiles, MatrixTile, Problem, VectorTile
from moe_backends.quantization.elements import ELEMENTS
from moe_backends.quantization.packing import Matrix
from moe_backends_rocm.card import Card

_STAGES = 2  # a third needs more LDS than it hides latency
_LANES = 64
_WAVE_BITS = _LANES * 128  # what a wave fetches with one instruction
_MOST_UNROLLED = 4  # copies of a matrix-vector product in one kernel


def choose_tiles(problem: Problem, card: Card) -> GroupedTiles | FewTokenTiles:
    if (
        problem.suits_vectors
        and problem.spec.top_k <= _MOST_UNROLLED * (tiles := _few_token_tiles(problem)).down.routes
    ):
        return tiles
    return GroupedTiles(*(_matrix_tile(problem, card, matrix) for matrix in problem.spec.matrices.values()))


def _weight_bits(problem: Problem) -> int:
    quantization = problem.spec.quantization
    return ELEMENTS[quantization.format.weights.element].bits if quantization else 8 * problem.spec.dtype.itemsize


def _matrix_tile(problem: Problem, card: Card, matrix: Matrix) -> MatrixTile:
    spec, method, bits = problem.spec, problem.method, _weight_bits(problem)
    rows = next((rows for rows, most in ((16, 8), (32, 20), (64, 96)) if problem.rows_per_expert <= most), 128)
    if spec.adapter_rank and method.operand:  # the update needs registers too
        rows = min(rows, 64)
    is_whole = spec.quantization is None or method.block_scaled or (method.operand is not None and bits == 8)
    if not problem.packed or not (is_whole or method.by_words) or spec.dtype.itemsize == 4:
        return MatrixTile(
            min(rows, 32), 64, 32, 4, _STAGES, lanes=_LANES
        )  # a register for each address, or for each value

    columns = 128
    if problem.programs(rows, ceil_div(matrix.parts * matrix.width, columns)) < card.enough_programs:
        columns = 64
    row_bits = 16 if method.operand is None or spec.quantization.static_activations else 8  # type: ignore[union-attr]
    depth = (2048 if rows <= 32 else 1024) // row_bits
    if spec.quantization and method.operand and not method.block_scaled:
        group = spec.quantization.group_width(matrix.depth)
        depth = math.gcd(depth, group) if group < matrix.depth else depth  # a step is in one group
    depth = max(128 if method.block_scaled else 32, min(depth, padded(matrix.depth)))
    tile = MatrixTile(rows, columns, depth, 8 if rows == columns == 128 else 4, _STAGES, lanes=_LANES)
    while tile.stages * tile.depth * (tile.rows * row_bits + tile.columns * bits) > 8 * card.lds:
        tile = replace(tile, depth=tile.depth // 2)
    return tile


def _few_token_tiles(problem: Problem) -> FewTokenTiles:
    """One wave to a program where the rows allow it, so that no sum needs a barrier."""
    spec, load = problem.spec, _WAVE_BITS // _weight_bits(problem)
    columns = 2  # more take so many registers that few waves share a compute unit
    is_w4a8 = spec.quantization is not None and spec.quantization.name == "w4a8"  # it would spill scalar registers
    gate_up = VectorTile(1 if is_w4a8 else columns, max(load, 512), 1)
    depth = max(256, min(padded(spec.intermediate_size), load))
    routes = min(padded(spec.top_k), max(2, load // depth))
    depth = max(depth, load // routes)  # as `VectorTile` asks
    return FewTokenTiles(gate_up, VectorTile(columns, depth, ceil_div(routes * depth, load), routes))
