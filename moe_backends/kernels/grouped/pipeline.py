"""The pipeline for many tokens: sort the routes by expert, run two grouped GEMMs, and combine."""

import torch

from moe_backends.backend import Batch, Routing, Weights
from moe_backends.kernels.grouped.combine import Combiner
from moe_backends.kernels.grouped.gemm import build_gemm
from moe_backends.kernels.grouped.lora import LoraOperands, LoraShrink
from moe_backends.kernels.grouped.route_quant import RouteQuant
from moe_backends.kernels.grouped.sort import Schedule, Sorter
from moe_backends.kernels.launch.platform import Platform
from moe_backends.kernels.launch.streams import Join
from moe_backends.kernels.launch.tiles import GroupedConfig
from moe_backends.kernels.projection import Projection
from moe_backends.kernels.routing import TritonRouter
from moe_backends.routes import LocalRoutes

_SMALL_SORT, LARGE_SORT = 256, 1024  # routes per block


class GroupedPipeline:
    def __init__(
        self,
        projections: tuple[Projection, Projection],
        tiles: GroupedConfig,
        router: TritonRouter | None,
        platform: Platform,
    ) -> None:
        gate_up, down = projections
        self._router, self._weight_on_input = router, gate_up.weight_on_input
        is_stable, block_m = gate_up.keeps_preactivation, tiles.gate_up.block_m
        self._route_quants = [RouteQuant(each, block_m, platform) for each in projections if each.quantizes_by_route]
        first_prep, input_prep = (None if each.quantizes_by_route else each.input_prep for each in projections)
        self._small_sort, self._large_sort = (
            Sorter(gate_up.experts, block_m, block, first_prep, platform, is_stable)
            for block in (_SMALL_SORT, LARGE_SORT)
        )
        self._shrinkers, self._inner = None, gate_up.size_n
        if gate_up.adapter_columns:
            self._shrinkers = LoraShrink(gate_up, tiles.gate_up, platform), LoraShrink(down, tiles.down, platform)
        self._gate_up = build_gemm(gate_up, tiles.gate_up, input_prep, platform)
        self._down = build_gemm(down, tiles.down, None, platform)
        self._combine = Combiner(down, platform)

    def __call__(
        self,
        weights: Weights,
        batch: Batch,
        routes: LocalRoutes | Routing,
        out: torch.Tensor | None,
        join: Join | None,
        preactivation: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if isinstance(routes, Routing):
            assert self._router is not None
            routes = self._router.local_routes(routes)
        rows = self.expert_outputs(weights, batch, routes, preactivation)
        if out is None:  # allocating it last lets it reuse the intermediate activations' memory
            out = torch.empty_like(batch.x)
        if join:
            join()
        self._combine(rows, routes, batch.addend, out)
        return out

    def expert_outputs(
        self, weights: Weights, batch: Batch, routes: LocalRoutes, preactivation: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Return the output of each route's expert, [T * K, H]. The rows of skipped routes are not written."""
        sort = self._small_sort if routes.ids.numel() <= _SMALL_SORT else self._large_sort
        schedule, rows = sort(routes.ids, batch.x)
        input_weights = routes.weights if self._weight_on_input else None
        lora = self._lora_operands(0, batch.x, weights, batch, schedule)
        rows = self._route_quants[0](rows[0], weights, schedule) if self._route_quants else rows
        unprepared = batch.x.new_empty((routes.ids.numel(), self._inner)) if self._shrinkers else None
        rows = self._gate_up(rows, weights, schedule, lora, input_weights, preactivation, unprepared)
        lora = self._lora_operands(1, unprepared, weights, batch, schedule)
        del unprepared
        rows = self._route_quants[1](rows[0], weights, schedule) if self._route_quants else rows
        return self._down(rows, weights, schedule, lora)[0]

    def _lora_operands(
        self, index: int, rows: torch.Tensor | None, weights: Weights, batch: Batch, schedule: Schedule
    ) -> LoraOperands:
        if self._shrinkers is None or rows is None or batch.adapters is None:
            return None, None
        return self._shrinkers[index](rows, weights, batch.adapters, schedule)
