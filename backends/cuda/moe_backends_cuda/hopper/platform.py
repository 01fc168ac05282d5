"""The `Platform` of a Hopper GPU with the toolchain: the native GEMM where it is faster, and Triton for the rest."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator

from moe_backends.kernels.backward.activation import DownBackward
from moe_backends.kernels.backward.wgrad import Wgrad, WgradShape
from moe_backends.kernels.grouped.gemm import Gemm
from moe_backends.kernels.launch.platform import TileUnavailableError
from moe_backends.kernels.launch.tiles import BackwardConfig, DecodeConfig, GemmConfig, PipelineConfig, Problem
from moe_backends.kernels.projection import Projection
from moe_backends.kernels.quant.activations import InputPrep
from moe_backends_cuda.hopper.gemm import HopperDownBackward, HopperGemm
from moe_backends_cuda.hopper.plan import HopperGemmConfig, Plan
from moe_backends_cuda.hopper.tiles import choose_backward_tiles, choose_tiles, offered_tiles, outgrows_gemv
from moe_backends_cuda.hopper.toolchain import ToolchainError
from moe_backends_cuda.hopper.wgrad import HopperWgrad, WgradPlan
from moe_backends_cuda.platform import CudaPlatform


class HopperPlatform(CudaPlatform):
    """Also implements `GemmProvider` and `BackwardProvider`. After one failed build it offers only Triton's tiles."""

    _has_failed = False

    def tiles(self, problem: Problem) -> PipelineConfig:
        triton_tiles = super().tiles(problem)
        if self._has_failed or (isinstance(triton_tiles, DecodeConfig) and not outgrows_gemv(problem)):
            return triton_tiles
        return choose_tiles(problem) or triton_tiles

    def alternatives(self, problem: Problem) -> Iterable[PipelineConfig]:
        offered = () if self._has_failed else offered_tiles(problem)
        return super().tiles(problem), *offered

    def backward_tiles(self, problem: Problem) -> BackwardConfig:
        triton_tiles = super().backward_tiles(problem)
        return triton_tiles if self._has_failed else choose_backward_tiles(problem, triton_tiles)

    def native_gemm(self, projection: Projection, tile: GemmConfig, input_prep: InputPrep | None) -> Gemm | None:
        if not isinstance(tile, HopperGemmConfig):
            return None
        with self._building():
            return HopperGemm(Plan(projection, tile, input_prep), self)

    def native_down_backward(self, projection: Projection, tile: GemmConfig) -> DownBackward | None:
        if not isinstance(tile, HopperGemmConfig):
            return None
        with self._building():
            return HopperDownBackward(Plan(projection, tile, None), self)

    def native_wgrad(self, shape: WgradShape) -> Wgrad | None:
        if not self._has_failed and (plan := WgradPlan(shape)).is_faster:
            with contextlib.suppress(TileUnavailableError), self._building():
                return HopperWgrad(plan)
        return None

    @contextlib.contextmanager
    def _building(self) -> Iterator[None]:
        try:
            yield
        except ToolchainError as error:
            self._has_failed = True
            warnings.warn(f"using the Triton kernels, because {error}", stacklevel=1)
            raise TileUnavailableError from error
