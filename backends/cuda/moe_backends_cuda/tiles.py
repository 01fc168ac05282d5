"""Tile sizes for any shape and card, from the expected rows per expert and the card's shared memory.

The rules come from sweeps on Hopper. Other cards get the same ones, cut down to fit.
"""

import math
from dataclasses import replace

from moe_backends.kernels.launch import ceil_div, padded
from moe_backends.kernels.platform import FewTokenTiles, GroupedTiles, MatrixTile, Problem, VectorTile
from moe_backends.quantization.formats import Quantization
from moe_backends_cuda.card import Card

_DATA_CENTRE = (9, 10)  # generations with TMA and matrix instructions that read shared memory
_ENOUGH_PROGRAMS = 100  # about one for each multiprocessor of a large card
_WARP_LOAD = 256  # 16-bit values that a warp fetches with one instruction


def choose_tiles(problem: Problem, card: Card) -> GroupedTiles | FewTokenTiles:
    spec, quantization = problem.spec, problem.spec.quantization
    # Matrix-vector programs read an expert once for each route, so they win while few routes share one.
    is_few = problem.tokens == 1 or (problem.tokens <= 4 and 2 * problem.tokens * spec.top_k <= spec.num_local_experts)
    if is_few and problem.packed and not (quantization and quantization.group_index):
        return _few_token_tiles(problem)
    hidden, inner = spec.hidden_size, spec.intermediate_size
    gate_up = _matrix_tile(problem, card, spec.activation.parts * inner, hidden)
    down = _matrix_tile(problem, card, hidden, inner)
    needs_unpacking = quantization and (not (problem.method.operand is not None) or quantization.format.weights.element == "int4")
    if card.capability[0] not in _DATA_CENTRE or not problem.packed or spec.dtype.itemsize == 4 or needs_unpacking:
        return GroupedTiles(gate_up, down)
    return GroupedTiles(
        replace(gate_up, described=not spec.interleaved),
        replace(down, described=True, described_source=down.rows == 128 and not quantization),
    )


def _matrix_tile(problem: Problem, card: Card, width: int, depth: int) -> MatrixTile:
    spec, itemsize = problem.spec, problem.spec.dtype.itemsize
    tile = _preferred(problem, card, depth)
    narrowest = 32 if tile.rows < 64 else 64
    while tile.columns > narrowest and _too_few_programs(problem, tile.rows, ceil_div(width, tile.columns)):
        tile = replace(tile, columns=tile.columns // 2, depth=tile.depth * (2 if tile.rows < 128 else 1))
    # Weights that cannot be loaded 16 bytes at a time need a register for each address.
    deepest = 32 if itemsize == 4 else 256 if problem.packed else 64 if depth % 8 == 0 else 16
    tile = replace(tile, depth=max(16, min(tile.depth, deepest, padded(depth))))
    if spec.quantization:
        tile = _for_format(tile, problem, spec.quantization, depth)
        itemsize = 1 if (problem.method.operand is not None) and not spec.quantization.static_activations else itemsize
    while tile.stages * (tile.rows + tile.columns) * tile.depth * itemsize + 1024 > card.shared_memory:
        tile = replace(tile, stages=tile.stages - 1) if tile.stages > 3 else replace(tile, depth=tile.depth // 2)
    return tile


def _for_format(tile: MatrixTile, problem: Problem, quantization: Quantization, depth: int) -> MatrixTile:
    """A dense tile, changed so that the format fits the registers. These rules are not fitted to measurements."""
    if not problem.packed or quantization.group_index or problem.spec.dtype.itemsize == 4:
        return replace(tile, columns=32 if tile.rows < 64 else 64, depth=32, stages=2, halve=False)
    smaller = replace(tile, columns=min(tile.columns, 128), warps=8)
    if tile.rows < 128:
        smaller = replace(tile, columns=min(tile.columns, 64), warps=4)
    group = quantization.group_width(depth)
    if not (problem.method.operand is not None):
        return replace(smaller, depth=128 if tile.rows < 64 else 64, swapped=problem.method.by_words)
    if quantization.static_activations:
        return replace(smaller, depth=64)
    if group < depth:  # a step must lie within one group, and its product needs registers of its own
        return replace(smaller, depth=math.gcd(128, group))
    return replace(smaller if quantization.format.weights.element == "int4" else tile, depth=128)


def _too_few_programs(problem: Problem, rows: int, column_tiles: int) -> bool:
    routes = problem.tokens * problem.spec.top_k
    return max(min(routes, problem.spec.num_local_experts), ceil_div(routes, rows)) * column_tiles < _ENOUGH_PROGRAMS


def _preferred(problem: Problem, card: Card, depth: int) -> MatrixTile:
    """Enough rows that a typical expert needs one tile, and its weights are read once."""
    spec = problem.spec
    per_expert = problem.tokens * spec.top_k / spec.num_local_experts
    if spec.dtype.itemsize == 4:  # no tensor cores
        return MatrixTile(16 if per_expert <= 16 else 32, 64, 32, 4, 3)
    if per_expert <= 8:
        return MatrixTile(16, 64, 256, 4, 3) if depth >= 2048 else MatrixTile(16, 128, 128, 4, 3)
    if per_expert <= 20:
        return MatrixTile(32, 128, 128, 4, 3)
    if per_expert <= 48 or _too_few_programs(problem, 128, ceil_div(spec.intermediate_size, 64)):
        return MatrixTile(64, 128, 64, 4, 4 if depth >= 2048 else 3)
    if card.capability[0] not in _DATA_CENTRE or not problem.packed:  # addresses and operands need the registers
        return MatrixTile(128, 128, 64, 8, 4, halve=True)
    if depth <= 512:  # storing is most of the work, and two small programs on a multiprocessor overlap it
        return MatrixTile(128, 128, 32, 4, 4, halve=True)
    return MatrixTile(128, 256, 64, 8, 4, halve=True)


def _few_token_tiles(problem: Problem) -> FewTokenTiles:
    """Many small programs with several loads in flight in each thread. One warp routes with no barrier."""
    spec = problem.spec
    gate_up = VectorTile(1, max(8, min(padded(spec.hidden_size), 512)), 1, unroll=4)
    routes, inner = min(2, spec.top_k), spec.intermediate_size
    if spec.quantization:
        return FewTokenTiles(VectorTile(4, 1024, 1), VectorTile(8, 512 if inner > 1024 else 256, 1, 2))
    if inner > 2048:
        return FewTokenTiles(gate_up, VectorTile(2, 1024, 4, routes, unroll=4))
    depth = max(8, min(padded(inner), _WARP_LOAD))
    warps = ceil_div(routes * depth, _WARP_LOAD)
    return FewTokenTiles(gate_up, VectorTile(2, depth, warps, routes, unroll=min(4, ceil_div(inner, depth))))
