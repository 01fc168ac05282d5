"""The native kernel's tiles for each mainloop, and when they beat the Triton kernels. The rules come from sweeps."""

from dataclasses import replace

from moe_backends.kernels.launch.launcher import ceil_div
from moe_backends.kernels.launch.tiles import BackwardConfig, GroupedConfig, Problem
from moe_backends_cuda.hopper.plan import HopperGemmConfig, mainloop_for

_MIN_JOBS = 64  # half of the SMs; with fewer jobs, Triton's narrower tiles keep more SMs loading
_LARGE_K = 4096  # with such a K there is little epilogue to hide, and Triton's wider wgmma reads less shared memory
_MIN_PRESORT_WIDTH = 6144  # from this width on, a sorted copy costs less than a gather for every tile
_MAX_GEMV_WEIGHTS = 2**27


def _supported_tiles(problem: Problem) -> list[HopperGemmConfig]:
    mainloop = mainloop_for(problem.spec) if problem.aligned else None
    if mainloop == "mixed_input" and problem.spec.quantization and problem.spec.quantization.name == "w8a16":
        small = [HopperGemmConfig(block_m, 128, 128, blocks_per_sm=2) for block_m in (32, 64)]
        return [*small, HopperGemmConfig(128, 256, 64)]
    if mainloop == "mixed_input":
        return [
            HopperGemmConfig(32, 128, 256, blocks_per_sm=2),
            HopperGemmConfig(64, 128, 128, blocks_per_sm=2),
            HopperGemmConfig(128, 256, 128),
        ]
    if mainloop == "blockwise":
        return [HopperGemmConfig(block_m, 256, 128, m_granularity=64) for block_m in (64, 128)]
    if mainloop == "direct":
        return [HopperGemmConfig(block_m, 256, 128 if problem.spec.quantization else 64) for block_m in (64, 128)]
    return []


def offered_tiles(problem: Problem) -> list[GroupedConfig]:
    """Return every native config that can run these experts."""
    tiles = _supported_tiles(problem)
    return [*(GroupedConfig(tile, tile) for tile in tiles), *map(_presorted, tiles[-1:])]


def choose_tiles(problem: Problem) -> GroupedConfig | None:
    """Return native tiles, or None if Triton's are faster.

    It picks the smallest `block_m` that holds nearly every expert's rows, or a smaller one if that leaves too few jobs.
    """
    spec, per_expert, offered = problem.spec, problem.rows_per_expert, _supported_tiles(problem)
    if mainloop_for(spec) == "direct" and _has_large_k(problem):
        return None
    if spec.quantization is None and per_expert <= 8:  # Triton's many small programs read about 2% faster
        return None
    widths = [matrix.parts * matrix.width for matrix in spec.matrices.values()]
    with_enough_jobs = [
        t for t in offered if problem.num_programs(t.block_m, ceil_div(min(widths), t.block_n)) >= _MIN_JOBS
    ]
    if not with_enough_jobs:
        return None
    tile = next((tile for tile in with_enough_jobs if per_expert <= 0.7 * tile.block_m), with_enough_jobs[-1])
    is_wide = mainloop_for(spec) == "blockwise" and spec.intermediate_size >= _MIN_PRESORT_WIDTH
    return _presorted(tile) if is_wide and tile == offered[-1] else GroupedConfig(tile, tile)


def offered_backward_tiles(problem: Problem, triton_tiles: BackwardConfig) -> list[BackwardConfig]:
    """Return every native config for the backward pass. Down's GEMM has six storer warps for the derivative."""
    tiles = [] if problem.spec.quantization else _supported_tiles(problem)
    return [replace(triton_tiles, down=replace(tile, num_warps=8), gate_up=tile) for tile in tiles]


def choose_backward_tiles(problem: Problem, triton_tiles: BackwardConfig) -> BackwardConfig:
    """Return native tiles by the rule of `choose_tiles`, or else `triton_tiles`."""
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


def outgrows_gemv(problem: Problem) -> bool:
    """Return whether the native GEMM beats the decode pipeline.

    Decode saves three launches, but unpacking and quantizing keep it from saturating the memory bandwidth.
    """
    spec = problem.spec
    weights = problem.num_local_routes * sum(m.parts * m.width * m.depth for m in spec.matrices.values())
    return spec.quantization is not None and problem.tokens > 1 and weights > _MAX_GEMV_WEIGHTS


def _has_large_k(problem: Problem) -> bool:
    return min(problem.spec.hidden_size, problem.spec.intermediate_size) >= _LARGE_K and problem.rows_per_expert > 128


def _presorted(tile: HopperGemmConfig) -> GroupedConfig:
    return GroupedConfig(replace(tile, presorted=True), tile)
