"""Tile sizes for quantized weights."""

import math
from dataclasses import replace

from moe_backends.kernels.launch.launcher import ceil_div, padded
from moe_backends.kernels.launch.platform import FewTokenTiles, GroupedTiles, MatrixTile, Problem, VectorTile
from moe_backends.quantization.elements import ELEMENTS
from moe_backends.quantization.formats import Quantization
from moe_backends_cuda.card import Card
from moe_backends_cuda.fitting import fit

_ENOUGH_THIN_PROGRAMS = 500  # several for each multiprocessor, since one alone cannot keep it loading
_ENOUGH_WARPS = 1024


def grouped_tiles(problem: Problem, quantization: Quantization, card: Card) -> GroupedTiles:
    matrices = problem.spec.matrices.values()
    gate_up, down = (_matrix_tile(problem, quantization, card, m.parts * m.width, m.depth) for m in matrices)
    is_tall = down.rows == 128 or (down.rows == 64 and not down.swapped)
    return GroupedTiles(
        gate_up, replace(down, described_source=down.described and is_tall and not quantization.static_activations)
    )


def _matrix_tile(problem: Problem, quantization: Quantization, card: Card, width: int, depth: int) -> MatrixTile:
    method, bits = problem.method, ELEMENTS[quantization.format.weights.element].bits
    group, is_whole = quantization.group_width(depth), method.operand is not None and bits == 8
    if not problem.packed or not (method.by_words or is_whole):  # a register for each address or each value
        rows = 16 if problem.rows_per_expert <= 16 else 32 if problem.spec.dtype.itemsize == 4 else 64
        return MatrixTile(rows, 32 if rows < 64 else 64, 32, 4, 2)

    if method.by_words:
        tile = _unpacked(problem, card)
    elif group < depth or quantization.format.weights.group_rows > 1:
        tile = _rescaled(problem, card, depth)
    else:
        tile = _summed_whole(problem, card, depth, quantization.static_activations)
    enough = _ENOUGH_THIN_PROGRAMS if tile.rows <= 16 and depth >= 2048 else card.enough_programs
    if tile.columns > 64 and problem.programs(tile.rows, ceil_div(width, tile.span)) < enough:
        tile = replace(tile, columns=64, depth=tile.depth * (2 if tile.rows <= 16 else 1), paired=False)
    deepest = math.gcd(256, group) if method.operand and group < depth else padded(depth)  # a step is in one group
    tile = replace(tile, depth=max(32, min(tile.depth, deepest)), described=card.is_data_centre)

    row_bits = 8 if method.operand and not quantization.static_activations else 16
    scale_bits = 2 if method.by_words else 0  # at most a word for each 16 weights
    return fit(card, tile, (tile.rows * row_bits + tile.span * (bits + scale_bits)) / 8)


def _unpacked(problem: Problem, card: Card) -> MatrixTile:
    """A program unpacks, multiplies and waits in turn, so two or more small ones must share a multiprocessor."""
    per_expert = problem.rows_per_expert
    if per_expert <= 20:
        return MatrixTile(8 if per_expert <= 3 else 16 if per_expert <= 8 else 32, 128, 128, 4, 3, swapped=True)
    if not card.is_data_centre:  # both operands need registers
        return MatrixTile(64, 64, 128 if problem.method.operand else 64, 4, 3, swapped=True)
    if problem.method.operand is not None:  # each step's product needs registers of its own
        return MatrixTile(64, 128 if card.is_hopper else 64, 128, 4, 3, swapped=True)
    return MatrixTile(128 if per_expert > 96 else 64, 128, 64, 4, 4, halve=True, swapped=True)


def _rescaled(problem: Problem, card: Card, depth: int) -> MatrixTile:
    """For 8-bit operands whose product is scaled after each step, which doubles its registers."""
    per_expert = problem.rows_per_expert
    if per_expert <= 18:
        return MatrixTile(16 if per_expert <= 8 else 32, 128, 128, 4, 4 if depth >= 2048 else 3, swapped=True)
    if not card.is_data_centre:
        return MatrixTile(64, 64, 128, 4, 3)
    # Tall tiles save reads from the cache, but only one fits a multiprocessor. That pays over a long first product.
    if per_expert < 200 or problem.spec.hidden_size < 4096 or not card.is_hopper:
        return MatrixTile(64, 128, 128, 4, 3)
    return MatrixTile(128, 128, 128, 8, 3, halve=True, paired=True)


def _summed_whole(problem: Problem, card: Card, depth: int, is_static: bool) -> MatrixTile:
    """For 8-bit operands that are scaled once, at the end."""
    per_expert = problem.rows_per_expert
    if per_expert <= 8 and depth >= 2048:
        return MatrixTile(16, 64, 256, 4, 3)
    if per_expert <= 20:
        return MatrixTile(16 if per_expert <= 8 else 32, 128, 128, 4, 3)
    if per_expert <= 96 or is_static or not card.is_hopper:
        return MatrixTile(64, 128, 64 if is_static else 128, 4, 3)
    return MatrixTile(128, 128, 128, 4, 3, halve=True)


def few_token_tiles(problem: Problem, quantization: Quantization, card: Card) -> FewTokenTiles:
    """More columns to a program than dense weights get, since it converts and perhaps rounds its vectors."""
    spec, element = problem.spec, quantization.format.weights.element
    inner, warp_load = spec.intermediate_size, 32 * 128 // ELEMENTS[element].bits
    if spec.top_k * inner < 4 * _ENOUGH_WARPS and spec.hidden_size >= 2048:
        gate_up = VectorTile(4, 2048, 2048 // warp_load)
    elif element == "e2m1" or (element == "int4" and card.capability[0] >= 10):  # unpacking takes more registers
        gate_up = VectorTile(2, 1024, 1, unroll=2)
    else:
        gate_up = VectorTile(4, 1024, 1)

    depth = 2048 if inner > 4096 else 1024 if inner > 1024 else 256 if inner % 512 else 512
    routes = min(padded(spec.top_k), 4 if inner <= 256 else 4 * warp_load // depth)
    depth = max(depth, warp_load // routes)  # as `VectorTile` asks
    unroll = min(3, ceil_div(inner, depth)) if depth == 256 and warp_load == 512 else 1
    down = VectorTile(4 if 256 < inner <= 4096 else 8, depth, ceil_div(routes * depth, warp_load), routes, unroll)
    return FewTokenTiles(gate_up, down)
