"""Keeping `DistributedDataParallel` (DDP) away from what differs between ranks.

DDP overwrites all parameters and buffers with rank 0's, and averages all gradients. That would destroy a parallel
layer's experts and any layer's load counts. So a hook, which runs when DDP adopts its module and before its first
collective, adds those to the tensors that DDP ignores. It also covers the composable `replicate`, which gives DDP
a bare list of parameters.
"""

import dataclasses
import functools
import weakref
from collections import defaultdict
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from moe_backends.layer.parts import Parts, layers_in
from moe_backends.layer.spread import spreads
from moe_backends.parallel.group import Group
from moe_backends.specs import ADAPTER_RANK_STEP

_layers: "weakref.WeakSet[Any]" = weakref.WeakSet()
_wrappers: "weakref.WeakKeyDictionary[nn.Module, tuple[weakref.ref[Any], bool]]" = weakref.WeakKeyDictionary()
"""For a layer's expert map: its DDP, and whether that averages the gradients of its slots."""


def watch(layer: nn.Module) -> None:
    _layers.add(layer)
    _watch_registrations()


def peers(parts: Parts) -> list[Group]:
    """Return the group over which a DDP averages gradients of the layer's slots, if there is one."""
    groups = data_parallel_groups(parts)
    is_trained = any(spread.has_slots and spread.tensor.requires_grad for spread in spreads(parts).values())
    return groups if groups and is_trained and _wrappers[parts.expert_map][1] else []


def data_parallel_groups(parts: Parts) -> list[Group]:
    """Return the group of the DDP around the layer, if there is one."""
    wrapper = _wrappers[parts.expert_map][0]() if parts.expert_map in _wrappers else None
    return [] if wrapper is None else [Group(wrapper.process_group)]


@functools.cache
def _watch_registrations() -> None:
    register_module_module_registration_hook(_on_registration)


def _on_registration(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    if name == "module" and isinstance(parent, DistributedDataParallel) and module is not None:
        layers = {f"{path}." if path else "": layer for path, layer in layers_in(module)}
        if not layers and isinstance(module, nn.ParameterList):
            layers = _owners(module)
        if layers and hasattr(parent, "parameters_to_ignore"):
            _adapt(parent, module, layers)


def _owners(module: nn.Module) -> dict[str, Any]:
    """Return the layers that have parameters in `module`, in the order of those."""
    owners: dict[int, Any] = {}
    for layer in list(_layers):
        lenders = [owner for part in layer.parts.modules.values() if part.lender for owner in part.lender.owners()]
        owners |= {id(each): layer for holder in (layer, *lenders) for _, each in nn.Module.named_parameters(holder)}
    found = dict.fromkeys(owners[id(each)] for each in module.parameters() if id(each) in owners)
    return {f"MoELayer {number}'s ": layer for number, layer in enumerate(found)}


def _spellings(model: nn.Module) -> dict[int, set[str]]:
    """Return the names that DDP uses for each tensor, by its id. They differ if a wrapper hides its own prefix."""
    names = defaultdict(set)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        names[id(tensor)].add(name)
    for path, module in model.named_modules():
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            names[id(tensor)].add(f"{path}.{name}")
    return names


def _adapt(wrapper: Any, model: nn.Module, layers: dict[str, Any]) -> None:
    group, names, ignored = Group(wrapper.process_group), _spellings(model), set(wrapper.parameters_to_ignore)
    by_hand, orders = {key for key, each in names.items() if each & ignored}, {}
    for prefix, layer in layers.items():
        ignored |= {prefix + key for key in _local_buffers(layer)}
        for key, spread in spreads(layer.parts).items():
            if id(spread.tensor) in by_hand:
                continue
            if not any(each.overlaps(group.members) for each in spread.groups):
                if spread.has_slots:
                    orders[prefix] = layer.expert_map.order
                continue
            ignored |= names[id(spread.tensor)]
            if spread.tensor.requires_grad and not group.members <= layer.parts.ranks.members:
                raise ValueError(
                    f"some ranks of DistributedDataParallel hold other parts of {prefix}{key}, and some hold copies; "
                    "build the layer with the group of the ranks that hold copies as Parallel(replica_group=...)"
                )
    kept = [each for name, each in model.named_parameters() if name not in ignored]
    if not any(each.requires_grad for each in kept):
        raise ValueError(
            "the parallel layers sum the gradients of all trainable parameters by themselves, so use this model "
            "without DistributedDataParallel"
        )
    for theirs in group.all_gather_json(str(orders), kept[0].device):
        if theirs != str(orders):
            raise ValueError("the ranks of DistributedDataParallel have different placements; rebalance to one first")

    wrapper.parameters_to_ignore, wrapper._module_parameters = ignored, kept
    for prefix, layer in layers.items():
        parts, own = layer.parts, {id(each) for _, each in nn.Module.named_parameters(layer)}
        _wrappers[parts.expert_map] = weakref.ref(wrapper), prefix in orders
        if parts.experts.sums is not None:
            if not (own and own <= by_hand):
                parts.experts.sums.follow_wrapper(group.members)
            parts.experts.sums.warn_of_own_tokens("DistributedDataParallel", group.members)


def _local_buffers(layer: Any) -> list[str]:
    """Return the keys of the buffers that are not weights, with those that adapters would add."""
    pool = dataclasses.replace(layer.experts.runner.spec, adapter_rank=ADAPTER_RANK_STEP).adapter_tensors
    keys = [key for key, _ in layer.named_buffers() if not key.startswith(("gates.", "experts.", "shared."))]
    return [*keys, *(f"adapters.{name}" for name in pool)]
