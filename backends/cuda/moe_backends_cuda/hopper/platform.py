"""The `Platform` of a Hopper GPU with the toolchain: the native GEMM where it is faster, and Triton for the rest."""

import warnings
from collections.abc import Iterable

from moe_backends.kernels.grouped.gemm import Gemm
from moe_backends.kernels.launch.platform import TileUnavailableError
from moe_backends.kernels.launch.tiles import DecodeConfig, GemmConfig, PipelineConfig, Problem
from moe_backends.kernels.projection import Projection
from moe_backends.kernels.quant.activations import InputPrep
from moe_backends_cuda.hopper.gemm import HopperGemm
from moe_backends_cuda.hopper.plan import HopperGemmConfig, Plan
from moe_backends_cuda.hopper.tiles import choose_tiles, offered_tiles, outgrows_gemv
from moe_backends_cuda.hopper.toolchain import ToolchainError
from moe_backends_cuda.platform import CudaPlatform


class HopperPlatform(CudaPlatform):
    """Also implements `kernels.grouped.gemm.GemmProvider`. After one failed build it offers only Triton's tiles."""

    _has_failed = False

    def tiles(self, problem: Problem) -> PipelineConfig:
        triton_tiles = super().tiles(problem)
        if self._has_failed or (isinstance(triton_tiles, DecodeConfig) and not outgrows_gemv(problem)):
            return triton_tiles
        return choose_tiles(problem) or triton_tiles

    def alternatives(self, problem: Problem) -> Iterable[PipelineConfig]:
        offered = () if self._has_failed else offered_tiles(problem)
        return super().tiles(problem), *offered

    def native_gemm(self, projection: Projection, tile: GemmConfig, input_prep: InputPrep | None) -> Gemm | None:
        if not isinstance(tile, HopperGemmConfig):
            return None
        try:
            return HopperGemm(Plan(projection, tile, input_prep), self)
        except ToolchainError as error:
            self._has_failed = True
            warnings.warn(f"using the Triton kernels, because {error}", stacklevel=1)
            raise TileUnavailableError from error
