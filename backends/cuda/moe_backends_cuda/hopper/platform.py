"""A Hopper card with the toolchain: its own GEMM where that is quicker, and the Triton kernels for the rest."""

import warnings
from collections.abc import Iterable

from moe_backends.kernels.grouped.gemm import Gemm
from moe_backends.kernels.launch.platform import FewTokenTiles, MatrixTile, Problem, Tiles, TileWithdrawnError
from moe_backends.kernels.projection import Projection
from moe_backends.kernels.quant.activations import Staging
from moe_backends_cuda.hopper.gemm import HopperGemm
from moe_backends_cuda.hopper.plan import HopperTile, Plan
from moe_backends_cuda.hopper.tiles import choose_tiles, offered_tiles, outgrows_vectors
from moe_backends_cuda.hopper.toolchain import ToolchainError
from moe_backends_cuda.platform import CudaPlatform


class HopperPlatform(CudaPlatform):
    _has_failed = False

    def tiles(self, problem: Problem) -> Tiles:
        portable = super().tiles(problem)
        if self._has_failed or (isinstance(portable, FewTokenTiles) and not outgrows_vectors(problem)):
            return portable
        return choose_tiles(problem) or portable

    def alternatives(self, problem: Problem) -> Iterable[Tiles]:
        offered = () if self._has_failed else offered_tiles(problem)
        return super().tiles(problem), *offered

    def own_gemm(self, projection: Projection, tile: MatrixTile, staging: Staging | None) -> Gemm | None:
        if not isinstance(tile, HopperTile):
            return None
        try:
            return HopperGemm(Plan(projection, tile, staging), self)
        except ToolchainError as error:
            self._has_failed = True
            warnings.warn(f"using the Triton kernels, because {error}", stacklevel=1)
            raise TileWithdrawnError from error
