"""Tile heuristics for AMD GPUs, from the expected rows per expert, the LDS size and the wavefront's width.

These tiles are known to fit and to compile without spills. None has been timed.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from moe_backends.kernels.launch.launcher import ceil_div, next_power_of_2
from moe_backends.kernels.launch.tiles import (
    BackwardConfig,
    DecodeConfig,
    GemmConfig,
    GemvConfig,
    GroupedConfig,
    Problem,
)
from moe_backends.quantization.elements import ELEMENTS
from moe_backends.quantization.packing import Matrix
from moe_backends_rocm.gpu_info import GpuInfo

_NUM_STAGES = 2  # a third stage costs more LDS than the latency that it hides is worth
_LANE_BITS = 128  # the bits that a lane loads with one instruction
_MAX_UNROLLED = 4  # the max number of unrolled GEMVs in one kernel


def choose_tiles(problem: Problem, gpu: GpuInfo) -> GroupedConfig | DecodeConfig:
    if (
        problem.suits_gemv
        and problem.spec.top_k <= _MAX_UNROLLED * (tiles := _decode_tiles(problem, gpu)).down.block_routes
    ):
        return tiles
    return GroupedConfig(*(_gemm_tile(problem, gpu, matrix) for matrix in problem.spec.matrices.values()))


def other_tiles(problem: Problem, gpu: GpuInfo) -> Iterator[GroupedConfig | DecodeConfig]:
    """Yield the neighbours of the default tiles, for the tuner to time. Unlike the defaults, they may spill."""
    tiles = choose_tiles(problem, gpu)
    if isinstance(tiles, DecodeConfig):
        for block_n in (1, 2, 4):
            yield DecodeConfig(replace(tiles.gate_up, block_n=block_n), replace(tiles.down, block_n=2 * block_n))
        if (unrolled := _decode_tiles(problem, gpu, max_threads=gpu.warp_size)) != tiles:
            yield unrolled  # the tuning tables of release 0.1.0 name these tiles
        return
    min_block_k = 128 if problem.strategy.block_scaled else 32
    changes: list[Callable[[GemmConfig], GemmConfig]] = [
        lambda tile: replace(tile, num_warps=4 if tile.num_warps == 8 else 8),
        lambda tile: replace(tile, block_k=max(min_block_k, tile.block_k // 2)),
        lambda tile: replace(tile, block_n=64),
    ]
    yield from (GroupedConfig(change(tiles.gate_up), change(tiles.down)) for change in changes if _is_regular(problem))


def choose_backward_tiles(problem: Problem, gpu: GpuInfo) -> BackwardConfig:
    spec = problem.spec
    is_regular = spec.dtype.itemsize == 2 and spec.hidden_size % 16 == spec.intermediate_size % 16 == 0
    num_warps = 256 // gpu.warp_size
    wgrad = GemmConfig(
        *((128, 128, 32, 8) if is_regular else (64, 64, 16, num_warps)), _NUM_STAGES, warp_size=gpu.warp_size
    )
    if gpu.is_radeon and spec.dtype.itemsize == 4:  # with no matrix instruction, the operands need more registers
        wgrad = replace(wgrad, block_m=32, block_n=32)
    if spec.quantization:  # dequantizing a transposed block needs a register for each value
        tile = GemmConfig(
            64 if is_regular and problem.aligned else 32, 64, 32, num_warps, _NUM_STAGES, warp_size=gpu.warp_size
        )
        return BackwardConfig(tile, tile, wgrad)
    gate_up, down = (
        _gemm_tile(problem, gpu, Matrix(1, depth, parts * width)) for parts, width, depth in spec.matrices.values()
    )
    return BackwardConfig(down, gate_up, wgrad)


def _weight_bits(problem: Problem) -> int:
    quantization = problem.spec.quantization
    return ELEMENTS[quantization.format.weights.element].bits if quantization else 8 * problem.spec.dtype.itemsize


def _is_regular(problem: Problem) -> bool:
    """Return whether a GEMM can load its weights in wide, packed vectors."""
    spec, strategy = problem.spec, problem.strategy
    needs_no_unpacking = (
        spec.quantization is None
        or strategy.block_scaled
        or (strategy.operand is not None and _weight_bits(problem) == 8)
    )
    return problem.aligned and (needs_no_unpacking or strategy.unpack_threads > 0) and spec.dtype.itemsize != 4


def _gemm_tile(problem: Problem, gpu: GpuInfo, matrix: Matrix) -> GemmConfig:
    spec, strategy, bits = problem.spec, problem.strategy, _weight_bits(problem)
    block_m = next(
        (block_m for block_m, max_rows in ((16, 8), (32, 20), (64, 96)) if problem.rows_per_expert <= max_rows), 128
    )
    # A program of 32-lane wavefronts has half the registers, and on a Radeon the WMMA's operands take more of them.
    is_cramped = gpu.warp_size == 32 and (gpu.is_radeon or strategy.operand == torch.int8)
    if (spec.adapter_rank and (strategy.operand or gpu.warp_size == 32)) or (is_cramped and spec.quantization):
        block_m = min(block_m, 64)
    if not _is_regular(problem):  # loads then need a register for each address or each value, so the tile must be small
        return GemmConfig(min(block_m, 32), 64, 32, 256 // gpu.warp_size, _NUM_STAGES, warp_size=gpu.warp_size)

    block_n = 128
    if problem.num_programs(block_m, ceil_div(matrix.parts * matrix.width, block_n)) < gpu.min_programs:
        block_n = 64
    row_bits = 16 if strategy.operand is None or spec.quantization.static_activations else 8  # type: ignore[union-attr]
    block_k = (2048 if block_m <= 32 else 1024) // row_bits // (2 if is_cramped and spec.quantization else 1)
    if spec.quantization and strategy.operand and not strategy.block_scaled:
        group = spec.quantization.group_width(matrix.depth)
        # A step must stay within one scale group.
        block_k = math.gcd(block_k, group) if group < matrix.depth else block_k
    block_k = max(128 if strategy.block_scaled else 32, min(block_k, next_power_of_2(matrix.depth)))
    is_large = block_m == block_n == 128 if gpu.warp_size == 64 else block_n == 128 or block_m >= 64
    tile = GemmConfig(block_m, block_n, block_k, 8 if is_large else 4, _NUM_STAGES, warp_size=gpu.warp_size)
    while tile.num_stages * tile.block_k * (tile.block_m * row_bits + tile.block_n * bits) > 8 * gpu.lds:
        tile = replace(tile, block_k=tile.block_k // 2)
    return tile


def _decode_tiles(problem: Problem, gpu: GpuInfo, max_threads: int = 512) -> DecodeConfig:
    """Return GEMV tiles. Those for gate and up have one wavefront, so that their sums and routing need no barrier."""
    spec, load = problem.spec, gpu.warp_size * _LANE_BITS // _weight_bits(problem)
    block_n = 2  # more would take so many registers that few wavefronts could share a compute unit
    name = spec.quantization and spec.quantization.name
    spills_scalars = name == "w4a8" or (name == "w4a4-nvfp4" and gpu.warp_size == 64)
    gate_up = GemvConfig(1 if spills_scalars else block_n, max(load, 512), 1)
    block_k = max(256, min(next_power_of_2(spec.intermediate_size), load))
    # The steps over the routes are unrolled, and would spill with quantized weights, so those get more wavefronts.
    max_warps = max_threads // gpu.warp_size if spec.quantization else 1
    routes = min(next_power_of_2(spec.top_k), max(2, max_warps * load // block_k))
    block_k = max(block_k, load // routes)  # gives every thread a 16-byte load
    return DecodeConfig(gate_up, GemvConfig(block_n, block_k, ceil_div(routes * block_k, load), routes))
