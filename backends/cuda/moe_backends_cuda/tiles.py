"""Tile heuristics for any shape and NVIDIA GPU, from the expected rows per expert and the GPU's shared memory.

The heuristics come from sweeps on Hopper. Other GPUs get the same tiles, shrunk to fit.
"""

from dataclasses import replace

from moe_backends.kernels.launch.launcher import ceil_div, next_power_of_2
from moe_backends.kernels.launch.tiles import DecodeConfig, GemmConfig, GemvConfig, GroupedConfig, Problem
from moe_backends_cuda import format_tiles
from moe_backends_cuda.fitting import fit_shared_memory
from moe_backends_cuda.gpu_info import GpuInfo

_WARP_LOAD = 256  # the 16-bit values that a warp loads with one instruction
_MAX_CACHE_HINT_WIDTH = 2048  # wider experts gain nothing from cache hints
_PREFETCH_BYTES = 4 * 2**20  # per token: about what memory can deliver between the two launches
_MAX_UNROLLED = 8  # the max GEMVs unrolled in one kernel; many more spill, and take minutes to compile


def choose_tiles(problem: Problem, gpu: GpuInfo) -> GroupedConfig | DecodeConfig:
    spec, quantization = problem.spec, problem.spec.quantization
    if problem.suits_gemv:
        tiles = format_tiles.decode_tiles(problem, quantization, gpu) if quantization else _decode_tiles(problem)
        if spec.top_k <= _MAX_UNROLLED * tiles.down.block_routes:
            hints_help = gpu.is_hopper and spec.intermediate_size <= _MAX_CACHE_HINT_WIDTH
            return _with_cache_hints(tiles, problem) if hints_help else tiles
    if quantization:
        return format_tiles.grouped_tiles(problem, quantization, gpu)
    hidden, inner = spec.hidden_size, spec.intermediate_size
    gate_up = gemm_tile(problem, gpu, spec.activation.parts * inner, hidden)
    down = gemm_tile(problem, gpu, hidden, inner)
    if not gpu.is_datacenter or not problem.aligned or spec.dtype.itemsize == 4:
        return GroupedConfig(gate_up, down)
    return GroupedConfig(
        replace(gate_up, use_tma=not spec.interleaved), replace(down, use_tma=True, use_tma_a=down.block_m == 128)
    )


def _with_cache_hints(tiles: DecodeConfig, problem: Problem) -> DecodeConfig:
    gate_up, down = (replace(tile, evict_first=True) for tile in (tiles.gate_up, tiles.down))
    return DecodeConfig(gate_up, down, _PREFETCH_BYTES // problem.spec.top_k)


def gemm_tile(problem: Problem, gpu: GpuInfo, size_n: int, size_k: int) -> GemmConfig:
    tile, itemsize = _preferred_tile(problem, gpu, size_k), problem.spec.dtype.itemsize
    min_block_n = 32 if tile.block_m < 64 else 64
    while (
        tile.block_n > min_block_n
        and problem.num_programs(tile.block_m, ceil_div(size_n, tile.block_n)) < gpu.min_programs
    ):
        tile = replace(tile, block_n=tile.block_n // 2, block_k=tile.block_k * (2 if tile.block_m < 128 else 1))
    # Weights that cannot be loaded 16 bytes at a time need a register for each address.
    max_block_k = 32 if itemsize == 4 else 256 if problem.aligned else 64 if size_k % 8 == 0 else 16
    tile = replace(tile, block_k=max(16, min(tile.block_k, max_block_k, next_power_of_2(size_k))))
    return fit_shared_memory(gpu, tile, (tile.block_m + tile.block_n) * itemsize)


def _preferred_tile(problem: Problem, gpu: GpuInfo, size_k: int) -> GemmConfig:
    """Return a tile with enough rows that a typical expert needs only one, so that its weights are read once."""
    spec, per_expert = problem.spec, problem.rows_per_expert
    if spec.dtype.itemsize == 4:  # no tensor cores
        return GemmConfig(16 if per_expert <= 16 else 32, 64, 32, 4, 3)
    if per_expert <= 8:
        return GemmConfig(16, 64, 256, 4, 3) if size_k >= 2048 else GemmConfig(16, 128, 128, 4, 3)
    if per_expert <= 20:
        return GemmConfig(32, 128, 128, 4, 3)
    if per_expert <= 48 or problem.num_programs(128, ceil_div(spec.intermediate_size, 64)) < gpu.min_programs:
        return GemmConfig(64, 128, 64, 4, 4 if size_k >= 2048 else 3)
    if not gpu.is_datacenter or not problem.aligned:  # addresses and operands need the registers
        return GemmConfig(128, 128, 64, 8, 4, halve_m=True)
    if size_k <= 512:  # the epilogue dominates, and two small programs on an SM overlap it
        return GemmConfig(128, 128, 32, 4, 4, halve_m=True)
    return GemmConfig(128, 256, 64, 8, 4, halve_m=True)


def _decode_tiles(problem: Problem) -> DecodeConfig:
    """Return tiles for many small programs with several loads in flight per thread.

    The gate_up tile has one warp, so its fused routing needs no barrier.
    """
    spec = problem.spec
    gate_up = GemvConfig(1, max(8, min(next_power_of_2(spec.hidden_size), 512)), 1, unroll=4)
    routes, inner = min(2, spec.top_k), spec.intermediate_size
    if inner > 2048:
        return DecodeConfig(gate_up, GemvConfig(2, 1024, 4, routes, unroll=4))
    block_k = max(8, min(next_power_of_2(inner), _WARP_LOAD))
    num_warps = ceil_div(routes * block_k, _WARP_LOAD)
    return DecodeConfig(gate_up, GemvConfig(2, block_k, num_warps, routes, unroll=min(4, ceil_div(inner, block_k))))
