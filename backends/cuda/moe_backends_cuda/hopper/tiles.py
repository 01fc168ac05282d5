"""The native kernels' tiles, and the choice between them and Triton's."""

from collections.abc import Callable
from dataclasses import replace

import torch

from moe_backends.kernels.launch.launcher import ceil_div
from moe_backends.kernels.launch.tiles import BackwardConfig, DecodeConfig, GroupedConfig, PipelineConfig, Problem
from moe_backends.kernels.launch.tuning import MAX_GEMV_TOKENS
from moe_backends.quantization.elements import ELEMENTS
from moe_backends_cuda.hopper.cost_model import Card, decode_us, grouped_us
from moe_backends_cuda.hopper.gemv_plan import ROWS, HopperGemvConfig, down_blocks_share_an_sm, has_gemv
from moe_backends_cuda.hopper.plan import LINE, HopperGemmConfig
from moe_backends_cuda.hopper.support import mainloop_for

_MIN_JOBS = 64  # half of the SMs; with fewer jobs, Triton's narrower tiles keep more SMs loading
_LARGE_K = 4096  # with such a K there is little epilogue to hide, and Triton's wider wgmma reads less shared memory
_MIN_PRESORT_WIDTH = 6144  # from this width on, a sorted copy costs less than a gather for every tile
_MAX_DENSE_TRITON_ROWS = 32  # up to this tile height, Triton's many small programs may read faster
_GEMV_STEPS_IN_FLIGHT = 48  # gate_up's on an SM, which leaves shared memory for down's blocks to start beside them


def _supported_tiles(problem: Problem) -> list[HopperGemmConfig]:
    mainloop = mainloop_for(problem.spec) if problem.aligned else None
    if mainloop == "mixed_input" and (quantization := problem.spec.quantization):
        # Each step has a fixed cost, so most tiles take a whole line of each weight row in a step.
        # The two narrow tiles are for batches with few jobs, and stored tuning tables name them.
        line_k = 8 * LINE // ELEMENTS[quantization.format.weights.element].bits
        # Two stages of 96 rows would not fit in shared memory beside eight float32 scales and zero points for each row.
        group_size = min(quantization.group_width(matrix.depth) for matrix in problem.spec.matrices.values())
        has_wide_entries = quantization.zero_points and quantization.scale_dtype == torch.float32
        heights = (32, 64) if has_wide_entries and line_k // group_size == 8 else (32, 64, 96)
        return [
            HopperGemmConfig(32, 128, line_k, blocks_per_sm=2),
            HopperGemmConfig(64, 128, 128, blocks_per_sm=2),
            *(HopperGemmConfig(block_m, 256, line_k) for block_m in heights),
            HopperGemmConfig(128, 256, 128),
        ]
    if mainloop == "int4_int8":  # beside a partial product, the sums of 128 rows would not fit in registers
        return [
            HopperGemmConfig(32, 128, 2 * LINE, blocks_per_sm=2),
            *(HopperGemmConfig(block_m, 256, 2 * LINE) for block_m in (32, 64, 96)),
        ]
    if mainloop == "blockwise":
        return [HopperGemmConfig(block_m, 256, 128, m_granularity=64) for block_m in (64, 128)]
    if mainloop == "direct":
        return [HopperGemmConfig(block_m, 256, 128 if problem.spec.quantization else 64) for block_m in (64, 128)]
    return []


def offered_tiles(problem: Problem) -> list[GroupedConfig]:
    """Return every config of the native GEMM that can run these experts."""
    tiles = _supported_tiles(problem)
    return [*(GroupedConfig(tile, tile) for tile in tiles), *map(_presorted, tiles[-1:])]


def gemv_tiles(problem: Problem, card: Card) -> DecodeConfig | None:
    """Return the tiles of the native GEMV, or None if it cannot run these experts. They do not depend on the batch."""
    spec = problem.spec
    if not problem.aligned or not has_gemv(spec):
        return None
    (gate_up_rows, gate_up_steps), (down_rows, down_steps) = (
        (rows, ceil_div(size_k * dtype.itemsize, LINE))
        for (rows, size_k), dtype in map(spec.tensors.__getitem__, spec.matrices)
    )

    def tile(num_warps: int, num_stages: int, steps: int) -> HopperGemvConfig:
        return HopperGemvConfig.of(min(num_warps, steps), min(num_stages, ceil_div(steps, num_warps)))

    blocks_per_sm = ceil_div(spec.top_k * gate_up_rows // ROWS, card.multiprocessors)
    num_warps = next((n for n in (8, 4, 2) if 2 * n * blocks_per_sm <= _GEMV_STEPS_IN_FLIGHT), None)
    if num_warps is None or blocks_per_sm > 8:  # the blocks run in several waves
        num_warps = 8 if gate_up_steps > 16 else 4
    down_warps = 8 if down_rows // ROWS <= 2 * card.multiprocessors else 4
    # Two blocks on an SM are faster than one with more stages, so long input vectors get fewer stages. If only one
    # stage fits, more warps keep enough loads in flight.
    choices = [
        DecodeConfig(tile(num_warps, 2, gate_up_steps), tile(warps, stages, spec.top_k * down_steps))
        for warps, stages in ((down_warps, 3), (down_warps, 2), (12, 1))
    ]
    return next((tiles for tiles in choices if down_blocks_share_an_sm(spec, tiles)), choices[0])


def choose_tiles(problem: Problem, card: Card, triton_tiles: Callable[[Problem], PipelineConfig]) -> PipelineConfig:
    """Return the tiles that the cost model expects to be the fastest, among the native kernels' and Triton's."""
    usual = triton_tiles(problem)
    decode = gemv_tiles(problem, card) if problem.tokens <= MAX_GEMV_TOKENS else None
    decode = decode or (usual if isinstance(usual, DecodeConfig) else None)
    if decode and problem.tokens == 1:
        return decode
    if isinstance(usual, DecodeConfig):
        usual = triton_tiles(replace(problem, tokens=MAX_GEMV_TOKENS + 1))
    assert isinstance(usual, GroupedConfig)
    choices = _suited_tiles(problem)
    if not choices or (problem.spec.quantization is None and usual.down.block_m <= _MAX_DENSE_TRITON_ROWS):
        choices.append(usual)
    time, grouped = min(((grouped_us(problem, tiles, card), tiles) for tiles in choices), key=lambda pair: pair[0])
    return decode if decode and decode_us(problem, card) < time else grouped


def _suited_tiles(problem: Problem) -> list[GroupedConfig]:
    """Return the native GEMM's configs that have enough jobs, or none if K is so large that Triton's are faster."""
    spec, offered = problem.spec, [] if _has_large_k(problem) else _supported_tiles(problem)
    width = min(matrix.parts * matrix.width for matrix in spec.matrices.values())
    is_wide = mainloop_for(spec) == "blockwise" and spec.intermediate_size >= _MIN_PRESORT_WIDTH
    return [
        _presorted(tile) if is_wide and tile == offered[-1] else GroupedConfig(tile, tile)
        for tile in offered
        if problem.num_programs(tile.block_m, ceil_div(width, tile.block_n)) >= _MIN_JOBS
    ]


def offered_backward_tiles(problem: Problem, triton_tiles: BackwardConfig) -> list[BackwardConfig]:
    """Return every native config for the backward pass. Down's GEMM has six storer warps for the derivative."""
    tiles = [] if problem.spec.quantization else _supported_tiles(problem)
    return [replace(triton_tiles, down=replace(tile, num_warps=8), gate_up=tile) for tile in tiles]


def choose_backward_tiles(problem: Problem, triton_tiles: BackwardConfig) -> BackwardConfig:
    """Return the lowest native tiles that hold nearly every expert's rows and give enough jobs, or `triton_tiles`."""
    spec, offered = problem.spec, offered_backward_tiles(problem, triton_tiles)
    grid_n = ceil_div(min(spec.hidden_size, spec.intermediate_size), 256)
    offered = [tiles for tiles in offered if problem.num_programs(tiles.down.block_m, grid_n) >= _MIN_JOBS]
    suited = [tiles for tiles in offered if problem.rows_per_expert <= 0.7 * tiles.down.block_m]
    tiles = (suited or offered[-1:] or [triton_tiles])[0]
    return (
        replace(tiles, gate_up=triton_tiles.gate_up)
        if _has_large_k(problem) and tiles.down.block_m == triton_tiles.down.block_m
        else tiles
    )


def _has_large_k(problem: Problem) -> bool:
    spec = problem.spec
    is_large = min(spec.hidden_size, spec.intermediate_size) >= _LARGE_K
    return is_large and spec.quantization is None and problem.rows_per_expert > 128


def _presorted(tile: HopperGemmConfig) -> GroupedConfig:
    return GroupedConfig(replace(tile, presorted=True), tile)
