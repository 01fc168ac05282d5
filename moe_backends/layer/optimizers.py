"""Optimizers of a layer's experts: moving their state, saving it whole, and skipping a step on all ranks."""

import functools
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch._compile import _disable_dynamo  # unlike torch.compiler.disable, it does not import the compiler yet
from torch.optim import LBFGS, Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from moe_backends.base.checks import check_type
from moe_backends.base.patching import Method, wrap_method
from moe_backends.layer import fsdp
from moe_backends.layer.parts import Parts
from moe_backends.layer.spread import Spread, spreads
from moe_backends.layer.whole_state import has_rows_for_slots, marked, unmarked
from moe_backends.parallel.group import Group
from moe_backends.parallel.placement import Placement

Optimizers = Optimizer | Iterable[Optimizer] | None

_layers: "weakref.WeakSet[Any]" = weakref.WeakSet()
_optimizers: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


def listed(optimizers: Optimizers) -> list[Optimizer] | None:
    return None if optimizers is None else list(optimizers) if isinstance(optimizers, Iterable) else [optimizers]


def movable_state(parts: Parts, optimizers: list[Optimizer] | None) -> dict[str, torch.Tensor]:
    """Return the state that must move with the experts. Raise if there is state that cannot."""
    if optimizers is None:
        return {}
    own = {key: spread for key, spread in spreads(parts).items() if spread.has_slots}
    found, is_held = {}, False
    for number, optimizer in enumerate(optimizers):
        check_type("optimizer", optimizer, Optimizer)
        held = {id(each) for group in optimizer.param_groups for each in group["params"]}
        for key, spread in own.items():
            if id(spread.tensor) not in held:
                continue
            is_held = True
            # LBFGS keeps one flat state for all parameters, and ZeroRedundancyOptimizer keeps each rank's inside.
            if isinstance(optimizer, LBFGS) or hasattr(optimizer, "consolidate_state_dict"):
                raise ValueError(_UNMOVABLE.format("state", key, type(optimizer).__name__))
            for name, value in optimizer.state.get(spread.tensor, {}).items():
                if isinstance(value, torch.Tensor) and has_rows_for_slots(spread, value.shape):
                    found[f"{key}: {name} of optimizer {number}"] = value
                elif not _is_scalar(value):
                    raise ValueError(_UNMOVABLE.format(repr(name), key, type(optimizer).__name__))
    if not is_held and any(spread.tensor.requires_grad for spread in own.values()):
        raise ValueError("optimizer has none of this layer's experts; pass the one that trains them, or a list of all")
    return found


_UNMOVABLE = (
    "the {} of {} in {} has no row for each slot, so it cannot move with the experts; "
    "rebalance without optimizer=, and then build a new optimizer"
)


def warn_of_state_left_behind(parts: Parts, placement: Placement) -> None:
    """Warn if a rebalance that was given no optimizer would part experts from their state in one."""
    if parts.expert_map.is_fixed or getattr(placement, "logical_ids", None) in (None, parts.expert_map.order):
        return
    tensors = [spread.tensor for spread in spreads(parts).values() if spread.has_slots and spread.tensor.requires_grad]
    for optimizer in list(_optimizers):
        if not all(_is_scalar(value) for each in tensors for value in optimizer.state.get(each, {}).values()):
            warnings.warn(
                f"moe_backends: {type(optimizer).__name__} has state for these experts, which stays in the old slots "
                "and so goes to other experts; pass optimizer= to rebalance, or build a new optimizer after it",
                RuntimeWarning,
                stacklevel=3,
            )


def watch(layer: nn.Module, is_whole: bool) -> None:
    """Keep track of optimizers. Unless the layer `is_whole`, they mark their state for it, as its state dict does."""
    _watch_optimizers()
    if not is_whole and layer not in _layers:
        _layers.add(layer)
        _watch_steps()
        for optimizer in list(_optimizers):
            _add_hooks(optimizer)


def _add_hooks(optimizer: Optimizer, *arguments: object) -> None:
    if _mark not in optimizer._optimizer_state_dict_post_hooks.values():
        optimizer.register_state_dict_post_hook(_mark)
        optimizer.register_load_state_dict_pre_hook(_unmark)


def _call_after(owner: type, name: str, hook: Callable[..., None]) -> None:
    """Make a method of torch's, which has no hook of its own, pass its arguments to `hook` before it returns."""

    def method(stock: Method, /, *arguments: Any, **keywords: Any) -> Any:
        result = stock(*arguments, **keywords)
        hook(*arguments, **keywords)
        return result

    wrap_method(owner, name, method)


@functools.cache
def _watch_optimizers() -> None:
    for name in ("__init__", "__setstate__"):
        _call_after(Optimizer, name, _adopt)


def _adopt(optimizer: Optimizer, /, *arguments: object, **keywords: object) -> None:
    _optimizers.add(optimizer)
    if _layers:
        _add_hooks(optimizer)


def _share_overflow(scaler: Any, optimizer: Optimizer) -> None:
    """Make a GradScaler skip the step on all of a layer's ranks if one of them has a gradient that is not finite."""
    if not scaler.is_enabled():
        return
    owners = {
        id(spread.tensor): layer
        for layer in list(_layers)
        for spread in spreads(layer.parts).values()
        if spread.groups and spread.tensor.requires_grad
    }
    held = [owners[id(each)] for group in optimizer.param_groups for each in group["params"] if id(each) in owners]
    if groups := dict.fromkeys(group for layer in held for group in layer.parts.ranks.groups):
        flags = scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"].values()
        total = sum((flag.sum().to(held[0].device) for flag in flags), torch.zeros((), device=held[0].device))
        for group in groups:
            total = Group(group).all_reduce(total)
        for flag in flags:
            flag.copy_(total.clamp(max=1))


@functools.cache
def _watch_steps() -> None:
    for name in ("unscale_", "_check_inf_per_device"):  # a fused optimizer's step uses the second
        _call_after(torch.amp.GradScaler, name, _share_overflow)
    # This finds an optimizer that was unpickled before any layer was.
    register_optimizer_step_pre_hook(_disable_dynamo(_add_hooks))


def _is_scalar(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.dim() <= 1 and value.numel() == 1
    return value is None or isinstance(value, int | float | str)


def _entries(optimizer: Optimizer, state_dict: dict[str, Any]) -> Iterator[tuple[Parts, Spread, Any]]:
    """Yield the parameters of watched layers that have state, each with its key in `state_dict["state"]`."""
    pairs = zip(optimizer.param_groups, state_dict.get("param_groups", ()), strict=False)
    keys = {id(p): key for own, saved in pairs for p, key in zip(own["params"], saved["params"], strict=False)}
    for layer in list(_layers):
        fsdp.reshard(parts := layer.parts)
        for spread in spreads(parts).values():
            if keys.get(id(spread.tensor)) in state_dict.get("state", ()):
                yield parts, spread, keys[id(spread.tensor)]


def _mark(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    for parts, spread, key in _entries(optimizer, state_dict):
        state_dict["state"][key] = {
            name: marked(parts, spread, value) if isinstance(value, torch.Tensor) and not _is_scalar(value) else value
            for name, value in state_dict["state"][key].items()
        }


def _unmark(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    for _, spread, key in _entries(optimizer, state_dict):
        own = {name: unmarked(spread.tensor, value) for name, value in state_dict["state"][key].items()}
        state_dict["state"] = {**state_dict["state"], key: own}  # the caller's dictionaries stay as they are
