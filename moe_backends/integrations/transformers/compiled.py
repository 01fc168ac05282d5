"""A compiled inference call of an unchanged block, with as few guards as possible.

Before each call, `torch.compile` evaluates a guard for every object and attribute that the traced code read, and a
compiled decode step is bound by the CPU. So the full checks run only at trace time, untraced, and give a `Plan` of
plain data. The traced code reads only what a user can change afterwards, which puts a guard on just that. It takes
borrowed tensors from the block's present modules, so it follows a child that was replaced by one of the same kind.
"""

import inspect
from typing import Any, NamedTuple

import torch

from moe_backends.backend import Batch
from moe_backends.integrations.transformers.block_weights import BlockWeights
from moe_backends.integrations.transformers.changes import Recorded, is_overridden
from moe_backends.integrations.transformers.lenders import as_part
from moe_backends.integrations.transformers.verdicts import StockModules, Verdicts
from moe_backends.runtime import operators
from moe_backends.runtime.arguments import flatten

_OBJECTS: list[Any] = []
"""Classes and functions, which plans name by index. All blocks read this one list, so they share its guards."""


class _Module(NamedTuple):
    """A `Recorded` module, with an index into `_OBJECTS` in place of its class and of each function."""

    path: tuple[str, ...]
    kind: int
    absent: tuple[str, ...]
    values: tuple[tuple[str, Any], ...]
    functions: tuple[tuple[str, int], ...]
    methods: tuple[tuple[str, int], ...]


class _Tensor(NamedTuple):
    """A borrowed tensor. `members` is "_parameters" or "_buffers" of the module at `path`."""

    keyword: str
    path: tuple[str, ...]
    members: str
    name: str


class Plan(NamedTuple):
    """What a compiled call checks and runs. The compiler takes only plain tuples as constants.

    Attributes:
        key: The runner's key.
        modules: The fields of each `_Module`.
        experts_forward: The function with which we replaced the experts' `forward`.
        tensors: The fields of each `_Tensor`.
        layout: The last arguments of `as_part`.
        shared: The name of the shared expert, which runs its own code, or None.
        returns_pair: Whether the block returns a second value, which is None.
    """

    key: str
    dtype: str
    modules: tuple[Any, ...]
    experts_forward: int
    tensors: tuple[Any, ...]
    layout: tuple[int, bool]
    shared: str | None
    returns_pair: bool


def signature_of(stock: StockModules, weights: BlockWeights) -> str:
    """Return text that is equal for two blocks only if the same guards would give them the same plan."""
    layer, records = weights.layer, [(each.path, id(each.kind), each.absent, each.values) for each in _records(stock)]
    facts = layer.config, layer.backend.name, layer.parts.ranks.is_alone, weights.borrows
    return repr((records, facts, stock.shared_name, stock.returns, stock.jitter))


def plan_for(stock: StockModules, weights: BlockWeights, verdicts: Verdicts) -> Plan | None:
    """Return a plan if the block is now just the router's logits and one fused call, plus a stock shared expert."""
    layer, records = weights.layer, _records(stock)
    block = None if stock.block is None else stock.block.module.get()
    if block is None or block._modules.get("layer") is not layer or not verdicts.can_run_block(block):
        return None
    runner, lenders = layer.experts.runner, [weights.lenders[part] for part in weights.borrows if part != "shared"]
    has_extras = stock.jitter or "logits" in stock.returns or layer.config.num_zero_experts or layer.experts.offloaded
    if has_extras or not (layer.parts.ranks.is_alone and runner.can_fuse and "router" in weights.borrows):
        return None
    if stock.shared_name and "shared" not in weights.borrows:
        return None
    if any(each.role.half is not None for lender in lenders for each in lender.stock.values()):
        return None
    if any("_hf_hook" in vars(module) or "parametrizations" in module._modules for module in block.modules()):
        return None
    if any(inspect.ismethod(function) for each in records for function in each.functions.values()):
        return None  # `_OBJECTS` would keep its module alive
    modules = tuple(
        (each.path, _index(each.kind), each.absent, each.values, _indices(each.functions), _indices(each.methods))
        for each in records
    )
    tensors = tuple(
        (each.role.keyword, tuple(path.split(".")[:-1]), each.kind, each.name)
        for lender in lenders
        for path, each in lender.stock.items()
    )
    layout = weights.lenders["experts"].experts, weights.lenders["experts"].is_transposed
    forward = _index(block._modules["experts"].forward.__func__)
    return Plan(
        runner.key, str(layer.config.dtype), modules, forward, tensors, layout, stock.shared_name, bool(stock.returns)
    )


def run_plan(plan: Plan, block: Any, accelerated: Any, x: torch.Tensor) -> torch.Tensor | None:
    """Return the routed experts' output, or None if the general path must run. Only the compiler calls this."""
    layer = block._modules["layer"]
    if layer.routing_override is not None or layer.unloaded.names or layer._forward_hooks or layer._forward_pre_hooks:
        return None
    if str(x.dtype) != plan.dtype or not all([_is_unchanged(block, _Module(*module)) for module in plan.modules]):  # noqa: C419
        return None
    forward = block._modules["experts"].forward
    if getattr(forward, "__func__", forward) is not _OBJECTS[plan.experts_forward]:  # torch 2.11 takes the default
        return None
    if forward.__self__ is not accelerated:
        return None
    named = {}
    for fields in plan.tensors:
        each = _Tensor(*fields)
        named[each.keyword] = as_part(
            each.keyword, getattr(_at(block, each.path), each.members)[each.name], *plan.layout
        )
    weights = {name: tensor for name, tensor in named.items() if name.startswith(("gate_up", "down"))}
    if not weights:
        if block._modules["experts"]._parameters:  # a user has given the module new weights
            return None
        weights = dict(layer._modules["experts"].weights)
    if x.shape[-1] != named["router"].shape[1] or x.device != named["router"].device:
        return None
    rows, bias = x.reshape(-1, x.shape[-1]), named.get("selection_bias")
    logits = operators.logits(plan.key, rows, named["router"], named.get("router_bias"))
    routing = layer._modules["slot_map"].routing(logits, None if bias is None else bias.float())
    return operators.route_and_run(plan.key, *flatten(weights, Batch(rows)), *routing).view(x.shape)


def _is_unchanged(block: Any, recorded: _Module) -> bool:
    path, kind, absent, values, functions, methods = recorded
    module = _at(block, path)
    if path and (module._forward_hooks or module._forward_pre_hooks):
        return False
    for name in absent:
        if getattr(module, name, None) is not None:
            return False
    for name, value in values:
        if getattr(module, name, ...) != value:
            return False
    for name, index in functions:
        if getattr(module, name, None) is not _OBJECTS[index]:
            return False
    for name, index in methods:
        is_ours = name == "forward" and path in ((), ("experts",))
        if getattr(_OBJECTS[kind], name, None) is not _OBJECTS[index] or (not is_ours and is_overridden(module, name)):
            return False
    return True


def _records(stock: StockModules) -> list[Recorded]:
    return [*(stock.block.modules(()) if stock.block else ()), *stock.experts.modules(("experts",))]


def _at(module: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        module = module._modules[name]
    return module


def _index(value: Any) -> int:
    if not any(each is value for each in _OBJECTS):
        _OBJECTS.append(value)
    return next(index for index, each in enumerate(_OBJECTS) if each is value)


def _indices(named: dict[str, Any]) -> tuple[tuple[str, int], ...]:
    return tuple((name, _index(value)) for name, value in named.items())
