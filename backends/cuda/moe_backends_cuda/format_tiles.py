"""Tile heuristics for quantized weights."""

import math
from dataclasses import replace

from moe_backends.kernels.launch.launcher import ceil_div, next_power_of_2
from moe_backends.kernels.launch.tiles import DecodeConfig, GemmConfig, GemvConfig, GroupedConfig, Problem
from moe_backends.quantization.elements import ELEMENTS
from moe_backends.quantization.formats import Quantization
from moe_backends_cuda.fitting import fit_shared_memory
from moe_backends_cuda.gpu_info import GpuInfo

_MIN_THIN_PROGRAMS = 500  # several per SM, since one small program cannot keep an SM loading
_MIN_WARPS = 1024


def grouped_tiles(problem: Problem, quantization: Quantization, gpu: GpuInfo) -> GroupedConfig:
    matrices = problem.spec.matrices.values()
    gate_up, down = (_gemm_tile(problem, quantization, gpu, m.parts * m.width, m.depth) for m in matrices)
    is_tall = down.block_m == 128 or (down.block_m == 64 and not down.swap_ab)
    return GroupedConfig(
        gate_up, replace(down, use_tma_a=down.use_tma and is_tall and not quantization.static_activations)
    )


def _gemm_tile(problem: Problem, quantization: Quantization, gpu: GpuInfo, size_n: int, size_k: int) -> GemmConfig:
    strategy, bits = problem.strategy, ELEMENTS[quantization.format.weights.element].bits
    group, needs_no_unpacking = quantization.group_width(size_k), strategy.operand is not None and bits == 8
    if strategy.block_scaled:
        return _block_scaled_tile(problem, gpu)
    # These loads need a register for each address or each value, so the tile must be small.
    if not problem.aligned or not (strategy.unpack_threads or needs_no_unpacking):
        block_m = 16 if problem.rows_per_expert <= 16 else 32 if problem.spec.dtype.itemsize == 4 else 64
        return GemmConfig(block_m, 32 if block_m < 64 else 64, 32, 4, 2)

    if strategy.unpack_threads:
        tile = _unpacking_tile(problem, gpu)
    elif group < size_k or quantization.format.weights.group_rows > 1:
        tile = _blockwise_tile(problem, gpu, size_k)
    else:
        tile = _channelwise_tile(problem, gpu, size_k, quantization.static_activations)
    min_programs = _MIN_THIN_PROGRAMS if tile.block_m <= 16 and size_k >= 2048 else gpu.min_programs
    if tile.block_n > 64 and problem.num_programs(tile.block_m, ceil_div(size_n, tile.total_n)) < min_programs:
        tile = replace(tile, block_n=64, block_k=tile.block_k * (2 if tile.block_m <= 16 else 1), paired_n=False)
    # A step must stay within one scale group.
    max_block_k = math.gcd(256, group) if strategy.operand and group < size_k else next_power_of_2(size_k)
    tile = replace(tile, block_k=max(32, min(tile.block_k, max_block_k)), use_tma=gpu.is_datacenter)

    row_bits = 8 if strategy.operand and not quantization.static_activations else 16
    scale_bits = 2 if strategy.unpack_threads else 0  # at most a word for each 16 weights
    return fit_shared_memory(gpu, tile, (tile.block_m * row_bits + tile.total_n * (bits + scale_bits)) / 8)


def _block_scaled_tile(problem: Problem, gpu: GpuInfo) -> GemmConfig:
    """Return a tile for Blackwell's FP4 instructions. These tiles fit and do not spill, but none has been timed."""
    if gpu.is_datacenter:  # Triton emulates the instruction for any other number of rows
        return GemmConfig(128, 128, 256, 8, 3)
    per_expert = problem.rows_per_expert
    return GemmConfig(16 if per_expert <= 8 else 32 if per_expert <= 20 else 64, 128, 128, 4, 3)


def _unpacking_tile(problem: Problem, gpu: GpuInfo) -> GemmConfig:
    """Return a tile for weights that are unpacked by words.

    A program unpacks, multiplies and waits in sequence, so two or more small programs must share an SM to overlap them.
    """
    per_expert = problem.rows_per_expert
    if per_expert <= 20:
        return GemmConfig(8 if per_expert <= 3 else 16 if per_expert <= 8 else 32, 128, 128, 4, 3, swap_ab=True)
    if not gpu.is_datacenter:  # both operands need registers
        return GemmConfig(64, 64, 128 if problem.strategy.operand else 64, 4, 3, swap_ab=True)
    if problem.strategy.operand is not None:  # each step's MMA result needs registers of its own
        return GemmConfig(64, 128 if gpu.is_hopper else 64, 128, 4, 3, swap_ab=True)
    return GemmConfig(128 if per_expert > 96 else 64, 128, 64, 4, 4, halve_m=True, swap_ab=True)


def _blockwise_tile(problem: Problem, gpu: GpuInfo, size_k: int) -> GemmConfig:
    """Return a tile for 8-bit operands that are scaled after each step, which doubles the accumulator's registers."""
    per_expert = problem.rows_per_expert
    if per_expert <= 18:
        return GemmConfig(16 if per_expert <= 8 else 32, 128, 128, 4, 4 if size_k >= 2048 else 3, swap_ab=True)
    if not gpu.is_datacenter:
        return GemmConfig(64, 64, 128, 4, 3)
    # Large tiles save cache reads, but only one fits an SM. That pays off only if the gate_up GEMM has a large K.
    if per_expert < 200 or problem.spec.hidden_size < 4096 or not gpu.is_hopper:
        return GemmConfig(64, 128, 128, 4, 3)
    return GemmConfig(128, 128, 128, 8, 3, halve_m=True, paired_n=True)


def _channelwise_tile(problem: Problem, gpu: GpuInfo, size_k: int, is_static: bool) -> GemmConfig:
    """Return a tile for 8-bit operands that are scaled once, in the epilogue."""
    per_expert = problem.rows_per_expert
    if per_expert <= 8 and size_k >= 2048:
        return GemmConfig(16, 64, 256, 4, 3)
    if per_expert <= 20:
        return GemmConfig(16 if per_expert <= 8 else 32, 128, 128, 4, 3)
    if per_expert <= 96 or is_static or not gpu.is_hopper:
        return GemmConfig(64, 128, 64 if is_static else 128, 4, 3)
    return GemmConfig(128, 128, 128, 4, 3, halve_m=True)


def decode_tiles(problem: Problem, quantization: Quantization, gpu: GpuInfo) -> DecodeConfig:
    """Return GEMV tiles with a larger `block_n` than for dense weights, to amortize converting the input vectors."""
    spec, element = problem.spec, quantization.format.weights.element
    inner, warp_load = spec.intermediate_size, 32 * 128 // ELEMENTS[element].bits
    if spec.top_k * inner < 4 * _MIN_WARPS and spec.hidden_size >= 2048:
        gate_up = GemvConfig(4, 2048, 2048 // warp_load)
    elif element == "e2m1" or (element == "int4" and gpu.capability[0] >= 10):  # unpacking takes more registers
        gate_up = GemvConfig(2, 1024, 1, unroll=2)
    else:
        gate_up = GemvConfig(4, 1024, 1)

    block_k = 2048 if inner > 4096 else 1024 if inner > 1024 else 256 if inner % 512 else 512
    routes = min(next_power_of_2(spec.top_k), 4 if inner <= 256 else 4 * warp_load // block_k)
    block_k = max(block_k, warp_load // routes)  # gives every thread a 16-byte load
    unroll = min(3, ceil_div(inner, block_k)) if block_k == 256 and warp_load == 512 else 1
    down = GemvConfig(4 if 256 < inner <= 4096 else 8, block_k, ceil_div(routes * block_k, warp_load), routes, unroll)
    return DecodeConfig(gate_up, down)
