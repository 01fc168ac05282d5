"""NVIDIA's side of the shared kernels: dependent launch and TMA, from Hopper on."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from moe_backends.kernels.grouped.gemm import Gemm
from moe_backends.kernels.launch.platform import MatrixTile, Problem, Tiles, no_fence
from moe_backends.kernels.launch.strategy import Instructions
from moe_backends.kernels.projection import Projection
from moe_backends.kernels.quant.activations import Staging
from moe_backends_cuda.card import Card
from moe_backends_cuda.tiles import choose_tiles


@triton.jit
def _dependent_launch_fence() -> None:
    """Wait until the kernel before has finished.

    Every program waits before it reads or writes, so the order is that of a plain stream, with shorter gaps.
    None lets the next kernel in before it ends: programs that only wait would take room from those that work.
    """
    tl.extra.cuda.gdc_wait()


@triton.jit
def _prefetch(pointer: tl.tensor, size: tl.tensor) -> None:
    """Both must be multiples of 16 bytes."""
    tl.inline_asm_elementwise(
        "{ .reg .pred first; mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0; "
        "@first cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=&r,l,r", [pointer, size], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


class CudaPlatform:
    """Implements `kernels.platform.Platform`."""

    def __init__(self, card: Card) -> None:
        self.card, self.name = card, card.name
        overlaps = card.capability >= (9, 0)
        self.options: Mapping[str, Any] = {"launch_pdl": overlaps, "enable_fp_fusion": True}
        self.fence = _dependent_launch_fence if overlaps else no_fence
        self.prefetch = _prefetch if overlaps else None
        self.instructions = Instructions(torch.float8_e4m3fn if card.capability >= (8, 9) else None)
        self.has_short_offsets = False
        self.branched_tokens = 2048  # at 1024 an H200 gains 5% to 10%, and at 8192 nothing

    def tiles(self, problem: Problem) -> Tiles:
        return choose_tiles(problem, self.card)

    def alternatives(self, problem: Problem) -> Iterable[Tiles]:
        return ()

    def own_gemm(self, projection: Projection, tile: MatrixTile, staging: Staging | None) -> Gemm | None:
        return None

    def describe(self, tensor: torch.Tensor, block: Sequence[int]) -> TensorDescriptor:
        return TensorDescriptor.from_tensor(tensor, list(block))
