"""The path for many tokens: sort the routes by expert, two grouped GEMMs, combine."""

import torch

from moe_backends.backend import Batch, Routing, Weights
from moe_backends.kernels.grouped.combine import Combiner
from moe_backends.kernels.grouped.gemm import build_gemm
from moe_backends.kernels.grouped.lora import Shrinker, Update
from moe_backends.kernels.grouped.sort import Schedule, Sorter
from moe_backends.kernels.launch.platform import GroupedTiles, Platform
from moe_backends.kernels.launch.streams import Join
from moe_backends.kernels.projection import Projection
from moe_backends.kernels.quant.activations import Stager
from moe_backends.kernels.routing import TritonRouter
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
        self._shrinkers, self._stage, staging = None, None, down.staging
        if gate_up.adapter_columns:  # down's adapters want the activated rows as they are, so staging must wait
            self._shrinkers = Shrinker(gate_up, tiles.gate_up, platform), Shrinker(down, tiles.down, platform)
            self._stage, staging = staging and Stager(staging, platform), None
        self._gate_up = build_gemm(gate_up, tiles.gate_up, staging, platform)
        self._down = build_gemm(down, tiles.down, None, platform)
        self._combine = Combiner(down, platform)

    def __call__(
        self, weights: Weights, batch: Batch, routes: LocalRoutes | Routing, out: torch.Tensor | None, join: Join | None
    ) -> torch.Tensor:
        if isinstance(routes, Routing):
            assert self._router is not None
            routes = self._router.local_routes(routes)
        sort = self._small_sort if routes.ids.numel() <= _SMALL_SORT else self._large_sort
        schedule, rows = sort(routes.ids, batch.x)
        input_weights = routes.weights if self._weight_on_input else None
        rows = self._gate_up(rows, weights, schedule, self._update(0, batch.x, weights, batch, schedule), input_weights)
        update = self._update(1, rows[0], weights, batch, schedule)
        rows = self._stage(rows[0]) if self._stage else rows
        rows = self._down(rows, weights, schedule, update)
        if out is None:  # allocated last, it can take the memory of the activated rows
            out = torch.empty_like(batch.x)
        if join:
            join()
        self._combine(rows[0], routes, batch.addend, out)
        return out

    def _update(self, index: int, rows: torch.Tensor, weights: Weights, batch: Batch, schedule: Schedule) -> Update:
        if self._shrinkers is None or batch.adapters is None:
            return None, None
        return self._shrinkers[index](rows, weights, batch.adapters, schedule)
