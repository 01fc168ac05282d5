"""Cutting a tile down to a card's shared memory."""

from dataclasses import replace

from moe_backends.kernels.launch.platform import MatrixTile
from moe_backends_cuda.card import Card


def fit(card: Card, tile: MatrixTile, bytes_per_depth: float) -> MatrixTile:
    """`bytes_per_depth` is what a stage holds of both operands for each unit of depth."""
    while tile.stages * tile.depth * bytes_per_depth + 1024 > card.shared_memory:
        tile = replace(tile, stages=tile.stages - 1) if tile.stages > 3 else replace(tile, depth=tile.depth // 2)
    return tile
