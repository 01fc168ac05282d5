"""The `Platform` of NVIDIA GPUs. From Hopper on, it adds programmatic dependent launch (PDL) and TMA."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from moe_backends.kernels.launch.platform import no_pdl_wait
from moe_backends.kernels.launch.strategy import Instructions
from moe_backends.kernels.launch.tiles import BackwardConfig, PipelineConfig, Problem
from moe_backends_cuda.backward_tiles import choose_backward_tiles
from moe_backends_cuda.gpu_info import GpuInfo
from moe_backends_cuda.tiles import choose_tiles


@triton.jit
def _pdl_wait() -> None:
    """Wait until the previous kernel has finished.

    Every program waits before it reads or writes, so the ordering is that of a plain stream, with shorter gaps between
    kernels. No kernel triggers its dependents early, because their waiting programs would take SMs from working ones.
    """
    tl.extra.cuda.gdc_wait()


@triton.jit
def _prefetch(pointer: tl.tensor, size: tl.tensor) -> None:
    """Start to fetch `size` bytes at `pointer` into L2. Both must be multiples of 16."""
    tl.inline_asm_elementwise(
        "{ .reg .pred first; mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0; "
        "@first cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=&r,l,r", [pointer, size], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def _discard(pointers: tl.tensor, mask: tl.tensor) -> None:
    tl.inline_asm_elementwise(
        "{ .reg .pred wanted; mov.u32 $0, 0; setp.ne.u32 wanted, $2, 0; @wanted discard.global.L2 [$1], 128; }",
        "=&r,l,r", [pointers, mask.to(tl.int32)], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


class CudaPlatform:
    """Implements `kernels.launch.platform.Platform`."""

    def __init__(self, gpu: GpuInfo) -> None:
        self.gpu, self.name, self.shared_memory = gpu, gpu.name, gpu.shared_memory
        has_pdl = gpu.capability >= (9, 0)
        self.options: Mapping[str, Any] = {"launch_pdl": has_pdl, "enable_fp_fusion": True}
        self.pdl_wait = _pdl_wait if has_pdl else no_pdl_wait
        self.prefetch = _prefetch if has_pdl else None
        self.discard = _discard if gpu.is_hopper else None  # its gain has been measured only there
        self.max_cached_bytes = 48 * 2**20  # about the size of L2
        fp8 = torch.float8_e4m3fn if gpu.capability >= (8, 9) else None
        self.instructions = Instructions(fp8, has_nvfp4=gpu.capability[0] in (10, 12))
        self.spills_early, self.has_32bit_offsets = gpu.capability[0] >= 10, False
        self.max_overlap_tokens = 2048  # an H200 gains 5% to 10% at 1024 tokens, and nothing at 8192

    def tiles(self, problem: Problem) -> PipelineConfig:
        return choose_tiles(problem, self.gpu)

    def backward_tiles(self, problem: Problem) -> BackwardConfig:
        return choose_backward_tiles(problem, self.gpu)

    def alternatives(self, problem: Problem) -> Iterable[PipelineConfig]:
        return ()

    def register_limit(self, count: int) -> Mapping[str, int]:
        return {"maxnreg": count}

    def make_tensor_descriptor(self, tensor: torch.Tensor, block: Sequence[int]) -> TensorDescriptor:
        return TensorDescriptor.from_tensor(tensor, list(block))
