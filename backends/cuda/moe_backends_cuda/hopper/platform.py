"""The `Platform` of a Hopper GPU with the toolchain: native kernels where they are faster, and Triton for the rest."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator

from moe_backends.kernels.backward.activation import DownBackward
from moe_backends.kernels.backward.wgrad import Wgrad, WgradShape
from moe_backends.kernels.decode.pipeline import Decode
from moe_backends.kernels.grouped.gemm import Gemm
from moe_backends.kernels.launch.platform import TileUnavailableError
from moe_backends.kernels.launch.tiles import BackwardConfig, DecodeConfig, GemmConfig, PipelineConfig, Problem
from moe_backends.kernels.projection import Projection
from moe_backends.kernels.quant.activations import InputPrep
from moe_backends.kernels.routing import TritonRouter
from moe_backends.specs import ExpertsSpec
from moe_backends_cuda.gpu_info import GpuInfo
from moe_backends_cuda.hopper.cost_model import Card
from moe_backends_cuda.hopper.decode import HopperDecode
from moe_backends_cuda.hopper.gemm import HopperDownBackward, HopperGemm
from moe_backends_cuda.hopper.gemv_plan import HopperGemvConfig, gemv_plans
from moe_backends_cuda.hopper.plan import HopperGemmConfig, Plan
from moe_backends_cuda.hopper.tiles import choose_backward_tiles, choose_tiles, offered_tiles
from moe_backends_cuda.hopper.toolchain import ToolchainError
from moe_backends_cuda.hopper.wgrad import HopperWgrad, WgradPlan
from moe_backends_cuda.platform import CudaPlatform


class HopperPlatform(CudaPlatform):
    """Also implements the `Provider` protocols. After one failed build it offers only Triton's tiles."""

    def __init__(self, gpu: GpuInfo, find_card: Callable[[], Card] = Card) -> None:
        """`find_card` may create a CUDA context, so it is not called until tiles are chosen."""
        super().__init__(gpu)
        self._card, self._has_failed = functools.cache(find_card), False

    def tiles(self, problem: Problem) -> PipelineConfig:
        return super().tiles(problem) if self._has_failed else choose_tiles(problem, self._card(), super().tiles)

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

    def native_decode(
        self,
        spec: ExpertsSpec,
        projections: tuple[Projection, Projection],
        tiles: DecodeConfig,
        router: TritonRouter | None,
    ) -> Decode | None:
        if not isinstance(tiles.gate_up, HopperGemvConfig):
            return None
        with self._building():
            return HopperDecode(*gemv_plans(projections, tiles, router.params if router else None), router)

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
