"""Recording the routes of every layer in a model, and replaying them. Ids are logical."""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import nn

from moe_backends.base.checks import INTEGERS, as_rows, check_tensor, check_type
from moe_backends.layer.call import checked_logical_routes, logits_for
from moe_backends.layer.expert_map import is_recomputing
from moe_backends.layer.moe_layer import MoELayer, RoutingOverride
from moe_backends.portable import router
from moe_backends.routes import LogicalRoutes
from moe_backends.specs import router_spec

Recorded = LogicalRoutes | torch.Tensor


@contextlib.contextmanager
def record_routes(model: nn.Module) -> Iterator[dict[str, list[LogicalRoutes]]]:
    """Yield a dictionary from each layer's module name to a list, to which the routes of each call are appended.

    Ids and weights have the shape of the layer's input, with K in place of H.
    """
    layers = _layers(model)
    recorded: dict[str, list[LogicalRoutes]] = {name: [] for name in layers}
    with _overriding({layer: functools.partial(_record, recorded[name]) for name, layer in layers.items()}):
        yield recorded


@contextlib.contextmanager
def replay_routes(model: nn.Module, routes: Mapping[str, Recorded | Sequence[Recorded]]) -> Iterator[None]:
    """Make the layers use `routes` within this block, instead of choosing their own experts.

    A layer's entry is a list with an item for each call, or one item for all calls. `LogicalRoutes` are used as given.
    A tensor of ids gets its weights from the router as it is now, so that gradients reach the router. With activation
    checkpointing, give one item and call `backward` within the block.
    """
    layers = _layers(model)
    check_type("routes", routes, Mapping)
    if odd := sorted(layers.keys() ^ routes.keys()):
        fact = "routes has no entry for layer" if odd[0] in layers else "the model has no layer"
        raise ValueError(f"{fact} {odd[0]!r}")
    replays = {layer: _Replay(name, routes[name]) for name, layer in layers.items()}
    with _overriding(replays):
        yield
    for layer, replay in replays.items():
        if replay.has_trained:
            layer.routing_override = _refuse_recomputing
    if unused := max(replay.unused for replay in replays.values()):
        warnings.warn(f"the routes of {unused} calls were not replayed", stacklevel=3)


def _layers(model: nn.Module) -> dict[str, MoELayer]:
    check_type("model", model, nn.Module)
    layers = {name: module for name, module in model.named_modules() if isinstance(module, MoELayer)}
    if not layers:
        raise ValueError(f"this {type(model).__name__} holds no MoELayer; call moe_backends.accelerate on it first")
    if any(layer.routing_override not in (None, _refuse_recomputing) for layer in layers.values()):
        raise RuntimeError("this model's routes are already being recorded or replayed")
    return layers


@contextlib.contextmanager
def _overriding(overrides: Mapping[MoELayer, RoutingOverride]) -> Iterator[None]:
    for layer, override in overrides.items():
        layer.routing_override = override
    try:
        yield
    finally:
        for layer in overrides:
            layer.routing_override = None


def _record(
    calls: list[LogicalRoutes],
    layer: MoELayer,
    x: torch.Tensor,
    logits: torch.Tensor | None,
    routes: LogicalRoutes | None,
) -> LogicalRoutes:
    if routes is None:
        routes = layer.route(logits_for(x, logits, layer.router, layer.unloaded))
    else:
        checked_logical_routes(routes, logits, x, layer.config)
    if not is_recomputing():
        shape = *x.shape[:-1], layer.config.top_k
        calls.append(LogicalRoutes(*(each.detach().reshape(shape).clone() for each in (routes.ids, routes.weights))))
    return routes


def _refuse_recomputing(layer: MoELayer, *arguments: object) -> None:
    """Raise if a replayed call is recomputed after the replay has ended. The next ordinary call removes this."""
    if is_recomputing():
        raise RuntimeError(
            "activation checkpointing would recompute a replayed call with other routes; call backward within the block"
        )
    layer.routing_override = None


class _Replay:
    def __init__(self, name: str, entry: Recorded | Sequence[Recorded]) -> None:
        self._name, self._entry, self._calls, self.has_trained = name, entry, 0, False
        for item in entry if isinstance(entry, Sequence) else [entry]:
            if not isinstance(item, LogicalRoutes):
                check_tensor(f"an item of routes[{name!r}] that is not a LogicalRoutes", item, INTEGERS)

    @property
    def unused(self) -> int:
        return len(self._entry) - self._calls if isinstance(self._entry, Sequence) else 0

    def __call__(
        self, layer: MoELayer, x: torch.Tensor, logits: torch.Tensor | None, given: LogicalRoutes | None
    ) -> LogicalRoutes:
        item, self.has_trained = self._entry, self.has_trained or layer.training
        if isinstance(item, Sequence) and is_recomputing():
            if len(item) != 1:
                raise RuntimeError("checkpointing does not say which call it recomputes; replay one call in each block")
            item = item[0]
        elif isinstance(item, Sequence):
            if self._calls == len(item):
                raise RuntimeError(f"layer {self._name!r} has more calls than the {len(item)} to replay")
            item, self._calls = item[self._calls], self._calls + 1
        if isinstance(item, LogicalRoutes):
            return LogicalRoutes(item.ids.to(x.device), item.weights.to(x.device))
        if given is not None:
            raise ValueError(f"layer {self._name!r} is called with routes=, so replay its weights too, not only ids")
        ids = as_rows(f"routes[{self._name!r}]", item.to(x.device).long(), x, layer.config.top_k, "top_k")
        columns = layer.expert_map.columns
        if ids.numel() and not 0 <= int(ids.min()) <= int(ids.max()) < columns:
            raise ValueError(f"routes[{self._name!r}] holds an id outside 0 to {columns - 1}")
        return router.route(router_spec(layer.config), logits_for(x, logits, layer.router, layer.unloaded), None, ids)
