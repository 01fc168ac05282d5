"""AMD's side of the shared kernels."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from moe_backends.kernels.grouped.gemm import Gemm
from moe_backends.kernels.launch.platform import MatrixTile, Problem, Tiles, no_fence
from moe_backends.kernels.launch.strategy import Instructions
from moe_backends.kernels.projection import Projection
from moe_backends.kernels.quant.activations import Staging
from moe_backends_rocm.card import Card
from moe_backends_rocm.tiles import choose_tiles


class RocmPlatform:
    """Implements `kernels.platform.Platform`."""

    def __init__(self, card: Card) -> None:
        self.card, self.name = card, card.target
        # The 16 x 16 instructions, which most of vLLM's tunings for MI300 choose. Before gfx950 one takes only 8 bytes
        # from a thread, so two share each read of LDS.
        self.options: Mapping[str, Any] = {
            "matrix_instr_nonkdim": 16,
            "kpack": 1 if card.target == "gfx950" else 2,
            "enable_fp_fusion": True,
        }
        self.fence, self.prefetch = no_fence, None
        self.instructions = Instructions(card.fp8, card.has_mx, interleaved_words=1, has_bfloat16_math=False)
        self.has_short_offsets = True
        self.branched_tokens = 0  # a graph's branches have not been timed on these cards

    def tiles(self, problem: Problem) -> Tiles:
        return choose_tiles(problem, self.card)

    def alternatives(self, problem: Problem) -> Iterable[Tiles]:
        return ()

    def own_gemm(self, projection: Projection, tile: MatrixTile, staging: Staging | None) -> Gemm | None:
        return None

    def describe(self, tensor: torch.Tensor, block: Sequence[int]) -> Any:
        raise TypeError(f"{self.card.target} has no tensor descriptors")
