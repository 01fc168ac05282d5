"""The `Platform` of AMD GPUs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from moe_backends.kernels.launch.platform import no_pdl_wait
from moe_backends.kernels.launch.strategy import Instructions
from moe_backends.kernels.launch.tiles import BackwardConfig, PipelineConfig, Problem
from moe_backends_rocm.gpu_info import GpuInfo
from moe_backends_rocm.tiles import choose_backward_tiles, choose_tiles, other_tiles


class RocmPlatform:
    """Implements `kernels.launch.platform.Platform`."""

    def __init__(self, gpu: GpuInfo) -> None:
        self.gpu, self.name = gpu, gpu.target
        self.options: Mapping[str, Any] = {"enable_fp_fusion": True}
        self.shared_memory, self.spills_early = gpu.lds, False
        if gpu.warp_size == 64:
            # Use the 16 x 16 MFMA instructions, as most of vLLM's tuned configs for MI300 do. Before gfx950 an MFMA
            # takes only 8 bytes from each thread, so two of them share each LDS read.
            self.options = {**self.options, "matrix_instr_nonkdim": 16, "kpack": 1 if gpu.target == "gfx950" else 2}
        self.pdl_wait, self.prefetch = no_pdl_wait, None
        self.discard, self.max_cached_bytes = None, 0
        self.instructions = Instructions(
            gpu.fp8, gpu.has_mx, unpack_threads=1, has_bfloat16_math=False, converts_fp8=not gpu.is_radeon
        )
        self.has_32bit_offsets = True
        self.max_overlap_tokens = 0  # overlapping streams in a graph has not been timed on these GPUs

    def tiles(self, problem: Problem) -> PipelineConfig:
        return choose_tiles(problem, self.gpu)

    def backward_tiles(self, problem: Problem) -> BackwardConfig:
        return choose_backward_tiles(problem, self.gpu)

    def alternatives(self, problem: Problem) -> Iterable[PipelineConfig]:
        return other_tiles(problem, self.gpu)

    def register_limit(self, count: int) -> Mapping[str, int]:
        return {}

    def make_tensor_descriptor(self, tensor: torch.Tensor, block: Sequence[int]) -> Any:
        raise TypeError(f"{self.gpu.target} has no tensor descriptors")
