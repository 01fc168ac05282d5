"""Shrinking a tile to fit a GPU's shared memory."""

from dataclasses import replace

from moe_backends.kernels.launch.tiles import GemmConfig
from moe_backends_cuda.gpu_info import GpuInfo


def fit_shared_memory(gpu: GpuInfo, tile: GemmConfig, bytes_per_k: float) -> GemmConfig:
    """Return the tile with fewer stages, down to three, and then a smaller `block_k`, until it fits.

    `bytes_per_k` is the size of both operands in one stage, divided by `block_k`.
    """
    while tile.num_stages * tile.block_k * bytes_per_k + 1024 > gpu.shared_memory:
        tile = (
            replace(tile, num_stages=tile.num_stages - 1)
            if tile.num_stages > 3
            else replace(tile, block_k=tile.block_k // 2)
        )
    return tile
