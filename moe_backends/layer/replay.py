"""Recording the routes of every layer in a model, and making it take them again. Ids are logical."""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import nn

from moe_backends.base.checks import INTEGERS, as_rows, check_tensor, check_type
from moe_backends.layer.moe_layer import MoELayer, Steer
from moe_backends.portable import router
from moe_backends.routes import LogicalRoutes
from moe_backends.specs import router_spec

Recorded = LogicalRoutes | torch.Tensor


@contextlib.contextmanager
def record_routes(model: nn.Module) -> Iterator[dict[str, list[LogicalRoutes]]]:
    """Yields a dictionary that gets, under each layer's module name, the routes of each of its calls.

    Ids and weights have the shape of the layer's input, with K in place of H.
    """
    layers = _layers(model)
    recorded: dict[str, list[LogicalRoutes]] = {name: [] for name in layers}
    with _steering({layer: functools.partial(_record, recorded[name]) for name, layer in layers.items()}):
        yield recorded


@contextlib.contextmanager
def replay_routes(model: nn.Module, routes: Mapping[str, Recorded | Sequence[Recorded]]) -> Iterator[None]:
    """Within this block, layers take `routes` and make no choice of their own.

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
    with _steering(replays):
        yield
    for layer, replay in replays.items():
        if replay.has_trained:
            layer._steer = _refuse_recomputing
    if unused := max(replay.unused for replay in replays.values()):
        warnings.warn(f"the routes of {unused} calls were not replayed", stacklevel=3)


def _layers(model: nn.Module) -> dict[str, MoELayer]:
    check_type("model", model, nn.Module)
    layers = {name: module for name, module in model.named_modules() if isinstance(module, MoELayer)}
    if not layers:
        raise ValueError(f"this {type(model).__name__} holds no MoELayer; call moe_backends.accelerate on it first")
    if any(layer._steer not in (None, _refuse_recomputing) for layer in layers.values()):
        raise RuntimeError("this model's routes are already being recorded or replayed")
    return layers


@contextlib.contextmanager
def _steering(steers: Mapping[MoELayer, Steer]) -> Iterator[None]:
    for layer, steer in steers.items():
        layer._steer = steer
    try:
        yield
    finally:
        for layer in steers:
            del layer._steer


def _record(
    calls: list[LogicalRoutes],
    layer: MoELayer,
    x: torch.Tensor,
    logits: torch.Tensor | None,
    routes: LogicalRoutes | None,
) -> LogicalRoutes:
    if routes is None:
        routes = layer.route(layer._logits(logits, x))
    else:
        layer._checked_routes(routes, logits, x)
    if not _is_recomputing():
        shape = *x.shape[:-1], layer.config.top_k
        calls.append(LogicalRoutes(*(each.detach().reshape(shape).clone() for each in (routes.ids, routes.weights))))
    return routes


def _is_recomputing() -> bool:
    """A call during a backward pass is activation checkpointing's repeat of an earlier one."""
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


def _refuse_recomputing(layer: MoELayer, *arguments: object) -> None:
    """Stands guard from the end of a replay until the next ordinary call."""
    if _is_recomputing():
        raise RuntimeError("checkpointing would repeat a replayed call by other routes; call backward within the block")
    del layer._steer


class _Replay:
    def __init__(self, name: str, entry: Recorded | Sequence[Recorded]) -> None:
        self._name, self._entry, self._calls, self.has_trained = name, entry, 0, False
        for item in entry if isinstance(entry, Sequence) else [entry]:
            if not isinstance(item, LogicalRoutes):
                check_tensor(f"an item of routes[{name!r}] that is no LogicalRoutes", item, INTEGERS)

    @property
    def unused(self) -> int:
        return len(self._entry) - self._calls if isinstance(self._entry, Sequence) else 0

    def __call__(
        self, layer: MoELayer, x: torch.Tensor, logits: torch.Tensor | None, given: LogicalRoutes | None
    ) -> LogicalRoutes:
        item, self.has_trained = self._entry, self.has_trained or layer.training
        if isinstance(item, Sequence) and _is_recomputing():
            if len(item) != 1:
                raise RuntimeError("checkpointing does not say which call it repeats; replay one call in each block")
            item = item[0]
        elif isinstance(item, Sequence):
            if self._calls == len(item):
                raise RuntimeError(f"layer {self._name!r} has more calls than the {len(item)} to replay")
            item, self._calls = item[self._calls], self._calls + 1
        if isinstance(item, LogicalRoutes):
            return LogicalRoutes(item.ids.to(x.device), item.weights.to(x.device))
        if given is not None:
            raise ValueError(f"layer {self._name!r} is routed from outside, so replay its weights too, not only ids")
        ids = as_rows(f"routes[{self._name!r}]", item.to(x.device).long(), x, layer.config.top_k, "top_k")
        columns = layer.slot_map.columns
        if ids.numel() and not 0 <= int(ids.min()) <= int(ids.max()) < columns:
            raise ValueError(f"routes[{self._name!r}] holds an id outside 0 to {columns - 1}")
        return router.route(router_spec(layer.config), layer._logits(logits, x), None, ids)
