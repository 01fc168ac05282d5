"""The path for many tokens: sort the routes by expert, two grouped GEMMs, combine."""

import torch

from moe_backends.backend import Batch, Routing, Weights
from moe_backends.kernels.combine import Combiner
from moe_backends.kernels.gemm import GroupedGemm
from moe_backends.kernels.platform import GroupedTiles, Platform
from moe_backends.kernels.projection import Projection
from moe_backends.kernels.routing import TritonRouter
from moe_backends.kernels.sorting import Sorter
from moe_backends.routes import LocalRoutes

_SMALL_SORT, _LARGE_SORT = 256, 2048  # routes per program


class GroupedPath:
    def __init__(
        self,
        projections: tuple[Projection, Projection],
        tiles: GroupedTiles,
        router: TritonRouter | None,
        platform: Platform,
    ) -> None:
        gate_up, down = projections
        self._router, self._weight_on_input = router, gate_up.weight_on_input
        self._small_sort = Sorter(gate_up.experts, tiles.gate_up.rows, _SMALL_SORT, gate_up.staging, platform)
        self._large_sort = Sorter(gate_up.experts, tiles.gate_up.rows, _LARGE_SORT, gate_up.staging, platform)
        self._gate_up = GroupedGemm(gate_up, tiles.gate_up, down.staging, platform)
        self._down = GroupedGemm(down, tiles.down, None, platform)
        self._combine = Combiner(down, platform)

    def __call__(
        self, weights: Weights, batch: Batch, routes: LocalRoutes | Routing, out: torch.Tensor | None
    ) -> torch.Tensor:
        if isinstance(routes, Routing):
            assert self._router is not None
            routes = self._router.local_routes(routes)
        sort = self._small_sort if routes.ids.numel() <= _SMALL_SORT else self._large_sort
        schedule, rows = sort(routes.ids, batch.x)
        input_weights = routes.weights if self._weight_on_input else None
        rows = self._gate_up(rows, weights, schedule, input_weights)
        rows = self._down(rows, weights, schedule)
        if out is None:  # allocated last, it can take the memory of the activated rows
            out = torch.empty_like(batch.x)
        self._combine(rows[0], routes, batch.addend, out)
        return out
