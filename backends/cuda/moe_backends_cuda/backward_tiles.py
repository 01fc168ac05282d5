"""Tile heuristics for the backward pass in Triton, on any NVIDIA GPU."""

from dataclasses import replace

from moe_backends.kernels.launch.tiles import BackwardConfig, GemmConfig, Problem
from moe_backends_cuda.fitting import fit_shared_memory
from moe_backends_cuda.gpu_info import GpuInfo
from moe_backends_cuda.tiles import gemm_tile


def choose_backward_tiles(problem: Problem, gpu: GpuInfo) -> BackwardConfig:
    spec, wgrad = problem.spec, _wgrad_tile(problem, gpu)
    if spec.quantization:
        tile = _dequantizing_tile(problem, gpu)
        return BackwardConfig(tile, tile, wgrad)
    hidden, inner = spec.hidden_size, spec.intermediate_size
    down, gate_up = (
        gemm_tile(problem, gpu, inner, hidden),
        gemm_tile(problem, gpu, hidden, spec.activation.parts * inner),
    )
    if gpu.is_datacenter and problem.aligned and spec.dtype.itemsize == 2:
        down, gate_up = replace(down, use_tma=True), replace(gate_up, use_tma=True, use_tma_a=gate_up.block_m == 128)
    return BackwardConfig(down, gate_up, wgrad)


def _is_regular(problem: Problem) -> bool:
    """Return whether tensor cores apply, and rows of activations can be loaded 16 bytes at a time."""
    spec = problem.spec
    return spec.dtype.itemsize == 2 and spec.hidden_size % 16 == spec.intermediate_size % 16 == 0


def _dequantizing_tile(problem: Problem, gpu: GpuInfo) -> GemmConfig:
    """Return a tile with many rows, since each program dequantizes its weights again."""
    quantization = problem.spec.quantization
    if not (_is_regular(problem) and problem.aligned) or (quantization and quantization.group_index):
        return GemmConfig(32, 64, 32, 4, 2)
    block_m = next((rows for rows in (16, 32, 64) if problem.rows_per_expert <= 0.7 * rows), 128)
    is_tall = block_m == 128
    block_k = 32 if is_tall and not gpu.is_datacenter else 64  # both operands need registers there
    num_warps = 8 if is_tall and not gpu.is_hopper else 4
    tile = GemmConfig(block_m, 128, block_k, num_warps, 3, halve_m=is_tall and gpu.is_hopper)
    return fit_shared_memory(gpu, tile, 2 * (tile.block_m + tile.block_n))


def _wgrad_tile(problem: Problem, gpu: GpuInfo) -> GemmConfig:
    """A gather takes two loads in a row, so Triton keeps only half as many steps in flight as there are stages."""
    if not _is_regular(problem):
        return GemmConfig(64, 64, 16, 4, 3)
    return fit_shared_memory(gpu, GemmConfig(128, 128, 32, 8, 7), 2 * (128 + 128) * 0.6)
