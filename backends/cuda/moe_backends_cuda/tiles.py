"""Tile sizes for any shape and card, from the expected rows per expert and the card's shared memory.

The rules come from sweeps on Hopper. Other cards get the same ones, cut down to fit.
"""

from dataclasses import replace

from moe_backends.kernels.launch.launcher import ceil_div, padded
from moe_backends.kernels.launch.platform import FewTokenTiles, GroupedTiles, MatrixTile, Problem, VectorTile
from moe_backends_cuda import format_tiles
from moe_backends_cuda.card import Card
from moe_backends_cuda.fitting import fit

_WARP_LOAD = 256  # 16-bit values that a warp fetches with one instruction
_NARROW = 2048  # wider experts gain nothing from hints to the cache
_PREFETCHED = 4 * 2**20  # bytes for each token: about what memory could deliver between the launches
_MOST_UNROLLED = 8  # copies of a matrix-vector product in one kernel; many more spill, and take minutes to compile


def choose_tiles(problem: Problem, card: Card) -> GroupedTiles | FewTokenTiles:
    spec, quantization = problem.spec, problem.spec.quantization
    if problem.suits_vectors:
        tiles = format_tiles.few_token_tiles(problem, quantization, card) if quantization else _few_token_tiles(problem)
        if spec.top_k <= _MOST_UNROLLED * tiles.down.routes:
            return _streamed(tiles, problem) if card.is_hopper and spec.intermediate_size <= _NARROW else tiles
    if quantization:
        return format_tiles.grouped_tiles(problem, quantization, card)
    hidden, inner = spec.hidden_size, spec.intermediate_size
    gate_up = _matrix_tile(problem, card, spec.activation.parts * inner, hidden)
    down = _matrix_tile(problem, card, hidden, inner)
    if not card.is_data_centre or not problem.packed or spec.dtype.itemsize == 4:
        return GroupedTiles(gate_up, down)
    return GroupedTiles(
        replace(gate_up, described=not spec.interleaved),
        replace(down, described=True, described_source=down.rows == 128),
    )


def _streamed(tiles: FewTokenTiles, problem: Problem) -> FewTokenTiles:
    gate_up, down = (replace(tile, streams=True) for tile in (tiles.gate_up, tiles.down))
    return FewTokenTiles(gate_up, down, _PREFETCHED // problem.spec.top_k)


def _matrix_tile(problem: Problem, card: Card, width: int, depth: int) -> MatrixTile:
    tile, itemsize = _preferred(problem, card, depth), problem.spec.dtype.itemsize
    narrowest = 32 if tile.rows < 64 else 64
    while (
        tile.columns > narrowest and problem.programs(tile.rows, ceil_div(width, tile.columns)) < card.enough_programs
    ):
        tile = replace(tile, columns=tile.columns // 2, depth=tile.depth * (2 if tile.rows < 128 else 1))
    # Weights that cannot be loaded 16 bytes at a time need a register for each address.
    deepest = 32 if itemsize == 4 else 256 if problem.packed else 64 if depth % 8 == 0 else 16
    tile = replace(tile, depth=max(16, min(tile.depth, deepest, padded(depth))))
    return fit(card, tile, (tile.rows + tile.columns) * itemsize)


def _preferred(problem: Problem, card: Card, depth: int) -> MatrixTile:
    """Enough rows that a typical expert needs one tile, and its weights are read once."""
    spec, per_expert = problem.spec, problem.rows_per_expert
    if spec.dtype.itemsize == 4:  # no tensor cores
        return MatrixTile(16 if per_expert <= 16 else 32, 64, 32, 4, 3)
    if per_expert <= 8:
        return MatrixTile(16, 64, 256, 4, 3) if depth >= 2048 else MatrixTile(16, 128, 128, 4, 3)
    if per_expert <= 20:
        return MatrixTile(32, 128, 128, 4, 3)
    if per_expert <= 48 or problem.programs(128, ceil_div(spec.intermediate_size, 64)) < card.enough_programs:
        return MatrixTile(64, 128, 64, 4, 4 if depth >= 2048 else 3)
    if not card.is_data_centre or not problem.packed:  # addresses and operands need the registers
        return MatrixTile(128, 128, 64, 8, 4, halve=True)
    if depth <= 512:  # storing is most of the work, and two small programs on a multiprocessor overlap it
        return MatrixTile(128, 128, 32, 4, 4, halve=True)
    return MatrixTile(128, 256, 64, 8, 4, halve=True)


def _few_token_tiles(problem: Problem) -> FewTokenTiles:
    """Many small programs with several loads in flight in each thread. One warp routes with no barrier."""
    spec = problem.spec
    gate_up = VectorTile(1, max(8, min(padded(spec.hidden_size), 512)), 1, unroll=4)
    routes, inner = min(2, spec.top_k), spec.intermediate_size
    if inner > 2048:
        return FewTokenTiles(gate_up, VectorTile(2, 1024, 4, routes, unroll=4))
    depth = max(8, min(padded(inner), _WARP_LOAD))
    warps = ceil_div(routes * depth, _WARP_LOAD)
    return FewTokenTiles(gate_up, VectorTile(2, depth, warps, routes, unroll=min(4, ceil_div(inner, depth))))
