"""Tile sizes for any shape and card, from the expected rows per expert and the card's shared memory."""

from dataclasses import replace

from moe_backends.kernels.launch import ceil_div, padded
from moe_backends.kernels.platform import FewTokenTiles, GroupedTiles, MatrixTile, Problem, VectorTile
from moe_backends_cuda.card import Card


def choose_tiles(problem: Problem, card: Card) -> GroupedTiles | FewTokenTiles:
    spec = problem.spec
    routes = problem.tokens * spec.top_k
    if problem.packed and (problem.tokens == 1 or (problem.tokens <= 4 and 4 * routes <= spec.num_local_experts)):
        return _few_token_tiles(problem)
    per_expert = routes / spec.num_local_experts
    if spec.dtype.itemsize == 4:
        tile = MatrixTile(16, 64, 32, 4, 3) if per_expert <= 16 else MatrixTile(64, 64, 32, 4, 3)
    elif per_expert <= 10:
        tile = MatrixTile(16, 64, 128, 4, 4)
    elif per_expert <= 48:
        tile = MatrixTile(64, 128, 64, 4, 4)
    elif card.capability[0] in (9, 10):
        tile = MatrixTile(128, 256, 64, 8, 4, halve=True)
    else:
        tile = MatrixTile(128, 128, 64, 8, 4, halve=True)
    tile = replace(
        tile, described=card.capability[0] >= 9 and problem.packed and not spec.interleaved and spec.dtype.itemsize == 2
    )
    while tile.stages * (tile.rows + tile.columns) * tile.depth * spec.dtype.itemsize + 1024 > card.shared_memory:
        tile = replace(tile, stages=tile.stages - 1) if tile.stages > 3 else replace(tile, depth=tile.depth // 2)
    return GroupedTiles(tile, tile)


def _few_token_tiles(problem: Problem) -> FewTokenTiles:
    spec = problem.spec
    routes = min(8, padded(spec.top_k))
    depth = max(8, min(padded(spec.intermediate_size), 2048 // routes))
    down = VectorTile(4, depth, ceil_div(routes * depth, 256), routes, 2)
    depth = max(8, min(padded(spec.hidden_size), 1024))
    return FewTokenTiles(VectorTile(2, depth, ceil_div(depth, 256), unroll=2), down)
