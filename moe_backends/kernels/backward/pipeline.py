"""The backward pass: sort the routes again, run the two transposed GEMMs and the combine, and then the wgrads.

A routing weight's gradient is taken at the activation, where a row has I values, and not at the expert's output, where
it has H. That is why the forward pass keeps no [T * K, H] tensor. Each large tensor is dropped after its last use.
"""

import functools
from collections.abc import Callable, Set
from typing import NamedTuple, Protocol, runtime_checkable

import torch
import torch.nn.functional as F

from moe_backends.backend import Batch, Weights
from moe_backends.kernels.backward.activation import DownBackward, TwoKernelDownBackward
from moe_backends.kernels.backward.route_dots import RouteDots
from moe_backends.kernels.backward.transposing import Transposer
from moe_backends.kernels.backward.wgrad import TritonWgrad, Wgrad, WgradShape
from moe_backends.kernels.grouped.combine import Combiner
from moe_backends.kernels.grouped.gemm import build_gemm
from moe_backends.kernels.grouped.lora import LoraOperands, LoraShrink
from moe_backends.kernels.grouped.pipeline import LARGE_SORT
from moe_backends.kernels.grouped.sort import Schedule, Sorter
from moe_backends.kernels.launch.platform import Platform
from moe_backends.kernels.launch.tiles import BackwardConfig, GemmConfig
from moe_backends.kernels.projection import Projection, transposed
from moe_backends.routes import LocalRoutes


@runtime_checkable
class BackwardProvider(Protocol):
    """Optional: a `Platform` that has backward kernels of its own."""

    def native_down_backward(self, projection: Projection, tile: GemmConfig) -> DownBackward | None:
        """Return one kernel for the GEMM and the activation's derivative, as `GemmProvider.native_gemm` would."""

    def native_wgrad(self, shape: WgradShape) -> Wgrad | None:
        """Return the vendor's kernel for this shape, or None to use `TritonWgrad`."""


class _Rows(NamedTuple):
    """An operand of a wgrad: a row for each token if `is_gathered`, and otherwise a sorted row for each route."""

    values: torch.Tensor
    is_gathered: bool = False


class _Call(NamedTuple):
    """What the steps of one backward pass share. They add their results to `found`."""

    weights: Weights
    adapters: torch.Tensor | None
    schedule: Schedule
    wanted: Set[str]
    found: dict[str, torch.Tensor]


class BackwardPipeline:
    def __init__(self, forward: tuple[Projection, Projection], tiles: BackwardConfig, platform: Platform) -> None:
        self._projection, self._platform, self._wgrad_tile = forward[0], platform, tiles.wgrad
        down, gate_up = transposed(*forward)
        self._provider = provider = platform if isinstance(platform, BackwardProvider) else None
        self._sort = Sorter(down.experts, tiles.down.block_m, LARGE_SORT, None, platform, stable=True)
        native = provider and provider.native_down_backward(down, tiles.down)
        self._down = native or TwoKernelDownBackward(down, tiles.down, platform)
        self._gate_up = build_gemm(gate_up, tiles.gate_up, None, platform)
        self._combine, self._dots = Combiner(gate_up, platform), RouteDots(gate_up, platform)
        self._transpose = Transposer(forward[0].weight_quant is None, platform)
        self._wgrad_for = functools.cache(self._build_wgrad)
        projections = {"gate_up": forward[0], "down": forward[1], "gate_up.T": gate_up, "down.T": down}
        self._shrinkers = {
            name: LoraShrink(projection, tiles.down, platform)
            for name, projection in projections.items()
            if projection.adapter_columns
        }

    def __call__(
        self,
        weights: Weights,
        batch: Batch,
        routes: LocalRoutes,
        grad_y: torch.Tensor,
        wanted: Set[str],
        saved: list[torch.Tensor],
        expert_outputs: Callable[[], torch.Tensor],
    ) -> dict[str, torch.Tensor]:
        """Do what `SavingExperts.backward` does. `expert_outputs` runs the forward pass again, up to the combine."""
        forward, x, on_input = self._projection, batch.x, self._projection.weight_on_input
        schedule = self._sort(routes.ids, x)[0]
        call = _Call(weights, batch.adapters, schedule, wanted, found := {})
        backward_weights = self._transpose(weights)
        quantizes_inputs = forward.act_quant is not None or forward.static_act_quant

        down_lora = self._shrink("down.T", grad_y, backward_weights, call)
        factors = None if on_input else routes.weights
        grad, activations, dots = self._down(grad_y, backward_weights, schedule, down_lora, factors, saved.pop())
        if "route_weights" in wanted and not on_input:
            if quantizes_inputs:  # the dot products are with activations that down never saw
                found["route_weights"] = self._dots(expert_outputs(), grad_y, routes.ids)
            else:
                found["route_weights"] = _with_bias_term(dots.view(routes.ids.shape), weights, grad_y, routes)

        gate_up_lora = self._shrink("gate_up.T", grad, backward_weights, call)
        wants_input_dots = "route_weights" in wanted and on_input and not quantizes_inputs
        if "x" in wanted or wants_input_dots:
            rows = self._gate_up((grad, None), backward_weights, schedule, gate_up_lora)[0]
            if wants_input_dots:
                found["route_weights"] = self._dots(rows, x, routes.ids)
            if "x" in wanted:
                found["x"] = torch.empty_like(x)
                self._combine(rows, routes, None, found["x"])
            del rows

        self._bias_gradients(call, _Rows(grad), _Rows(grad_y, True), factors)
        grad_shrunk = gate_up_lora[0]
        if on_input:
            for scaled in (grad,) if grad_shrunk is None else (grad, grad_shrunk):
                scaled.mul_(_sorted(routes.weights, schedule))
        self._weight_gradients(call, "gate_up", _Rows(grad), grad_shrunk, _Rows(x, True))
        del grad
        self._weight_gradients(call, "down", _Rows(grad_y, True), down_lora[0], _Rows(activations))
        return found

    def _shrink(self, name: str, rows: torch.Tensor, weights: Weights, call: _Call) -> LoraOperands:
        if call.adapters is None:
            return None, None
        return self._shrinkers[name](rows, weights, call.adapters, call.schedule)

    def _weight_gradients(
        self, call: _Call, name: str, grad: _Rows, grad_shrunk: torch.Tensor | None, inputs: _Rows
    ) -> None:
        """Add the gradients of a matrix and its LoRA factors. `grad_shrunk` is the gradient of A's output."""
        if name in call.wanted and call.weights[name].stride(2) == 1:
            call.found[name] = self._wgrad(grad, inputs, call)
        elif name in call.wanted:  # with the strides of a transposed weight, autograd need not copy the gradient
            call.found[name] = self._wgrad(inputs, grad, call).mT
        if grad_shrunk is not None and f"{name}_lora_a" in call.wanted:
            call.found[f"{name}_lora_a"] = self._wgrad(_Rows(grad_shrunk), inputs, call)
        if (
            f"{name}_lora_b" in call.wanted
            and (shrunk := self._shrink(name, inputs.values, call.weights, call)[0]) is not None
        ):
            call.found[f"{name}_lora_b"] = self._wgrad(grad, _Rows(shrunk), call)

    def _bias_gradients(self, call: _Call, grad: _Rows, grad_y: _Rows, factors: torch.Tensor | None) -> None:
        """A bias is a weight whose input is 1, or for down the routing weight."""
        for name, rows, inputs in (("gate_up_bias", grad, None), ("down_bias", grad_y, factors)):
            if name in call.wanted:
                column = grad.values.new_ones((grad.values.shape[0], 1))
                column = column if inputs is None else column.copy_(_sorted(inputs, call.schedule))
                call.found[name] = self._wgrad(_Rows(column), rows, call).flatten(1)

    def _wgrad(self, left: _Rows, right: _Rows, call: _Call) -> torch.Tensor:
        wgrad = self._wgrad_for(left.values.shape[1], right.values.shape[1], left.is_gathered, right.is_gathered)
        return wgrad(left.values, right.values, call.schedule)

    def _build_wgrad(self, size_m: int, size_n: int, gathers_left: bool, gathers_right: bool) -> Wgrad:
        forward, tile = self._projection, self._wgrad_tile
        shape = WgradShape(forward.experts, forward.top_k, forward.dtype, size_m, size_n, gathers_left, gathers_right)
        native = self._provider and self._provider.native_wgrad(shape)
        return native or TritonWgrad(shape, tile, self._platform)


def _sorted(route_weights: torch.Tensor, schedule: Schedule) -> torch.Tensor:
    return route_weights.view(-1, 1).index_select(0, schedule.sorted_token_ids)


def _with_bias_term(dots: torch.Tensor, weights: Weights, grad_y: torch.Tensor, routes: LocalRoutes) -> torch.Tensor:
    """Add down's bias times the output's gradient, since a routing weight scales that bias too."""
    if (bias := weights.get("down_bias")) is None:
        return dots
    slots = routes.ids.long().clamp(0, len(bias) - 1)
    return dots + F.linear(grad_y, bias).gather(1, slots).where(slots == routes.ids, 0)
