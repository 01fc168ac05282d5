"""Keeping `DistributedDataParallel` (DDP) away from what differs between ranks.

DDP overwrites all parameters and buffers with rank 0's, and averages all gradients. That would destroy a parallel
layer's experts and any layer's load counts. So a hook, which runs when DDP adopts its module and before its first
collective, adds those to the tensors that DDP ignores.
"""

import dataclasses
import functools
import warnings
import weakref
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from moe_backends.layer.parts import Parts, layers_in
from moe_backends.layer.spread import spreads
from moe_backends.parallel.group import Group
from moe_backends.specs import ADAPTER_RANK_STEP

_wrappers: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[Any]]" = weakref.WeakKeyDictionary()


@functools.cache
def watch() -> None:
    register_module_module_registration_hook(_on_registration)


def peers(parts: Parts) -> list[Group]:
    """Return the group over which a DDP averages gradients of the layer's slots, if there is one."""
    wrapper = _wrappers[parts.expert_map]() if parts.expert_map in _wrappers else None
    is_trained = any(spread.has_slots and spread.tensor.requires_grad for spread in spreads(parts).values())
    return [Group(wrapper.process_group)] if wrapper is not None and is_trained else []


def _on_registration(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    if name == "module" and isinstance(parent, DistributedDataParallel) and module is not None:
        layers = {f"{path}." if path else "": layer for path, layer in layers_in(module)}
        if layers and hasattr(parent, "parameters_to_ignore"):
            _adapt(parent, module, layers)


def _adapt(wrapper: Any, model: nn.Module, layers: dict[str, Any]) -> None:
    group, by_hand = Group(wrapper.process_group), frozenset(wrapper.parameters_to_ignore)
    ignored, orders = set(by_hand), {}
    for prefix, layer in layers.items():
        ignored |= {prefix + key for key in _local_buffers(layer)}
        for key, spread in spreads(layer.parts).items():
            if prefix + key in by_hand:
                continue
            if not any(each.overlaps(group.members) for each in spread.groups):
                if spread.has_slots:
                    orders[prefix] = layer.expert_map.order
                continue
            ignored.add(prefix + key)
            if spread.tensor.requires_grad and not group.members <= layer.parts.ranks.members:
                raise ValueError(
                    f"some ranks of DistributedDataParallel hold other parts of {prefix}{key}, and some hold copies; "
                    "build the layer with the group of the latter as Parallel(replica_group=...)"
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
        parts, own = layer.parts, {name for name, _ in nn.Module.named_parameters(layer, prefix[:-1])}
        if prefix in orders:
            _wrappers[parts.expert_map] = weakref.ref(wrapper)
        if parts.experts.sums is not None and not (own and own <= by_hand):
            parts.experts.sums.follow_wrapper(group.members)
        if not parts.dispatcher.data_groups and any(each.overlaps(group.members) for each in parts.ranks.axes):
            warnings.warn(
                'moe_backends: with dispatch="replicated", the ranks of a layer must be given the same tokens. If '
                'DistributedDataParallel gives each its own, use dispatch="all-to-all"',
                RuntimeWarning,
                stacklevel=5,
            )


def _local_buffers(layer: Any) -> list[str]:
    """Return the keys of the buffers that are not weights, with those that adapters would add."""
    pool = dataclasses.replace(layer.experts.runner.spec, adapter_rank=ADAPTER_RANK_STEP).adapter_tensors
    keys = [key for key, _ in layer.named_buffers() if not key.startswith(("gates.", "experts.", "shared."))]
    return [*keys, *(f"adapters.{name}" for name in pool)]
