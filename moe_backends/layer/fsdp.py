"""Finding out how FSDP2 (`fully_shard`) has wrapped a layer, and refusing what would mix its ranks' experts."""

import sys
from typing import Any

import torch
from torch import nn

from moe_backends.layer.parts import Parts, layers_in
from moe_backends.layer.spread import spreads
from moe_backends.parallel.dtensors import is_dtensor
from moe_backends.parallel.group import Group

_followed: set[str] = set()


def reshard(parts: Parts) -> None:
    """Put the sharded parameters back in the layer. After a call, FSDP may leave temporary copies in their place."""
    for module in _wrappers(parts):
        module.reshard()


def peers(parts: Parts) -> list[Group]:
    """Return the groups over which FSDP shards or replicates the layer's slots. Call `reshard` first."""
    tensors: list[Any] = [spread.tensor for spread in spreads(parts).values() if spread.has_slots]
    meshes = dict.fromkeys(tensor.device_mesh for tensor in tensors if is_dtensor(tensor))
    return [Group(group) for mesh in meshes for group in mesh.get_all_groups()]


def data_parallel_groups(parts: Parts) -> list[Group]:
    """Return the axes of the largest mesh over which FSDP has wrapped the layer or a module around it."""
    meshes = [group.mesh_info.mesh for group in _parameter_groups(parts)]
    return [Group(group) for group in max(meshes, key=lambda mesh: mesh.size()).get_all_groups()] if meshes else []


def register_router_logits(layer: nn.Module, parts: Parts) -> bool:
    """Make FSDP gather the parameters for `router_logits`, as it does for a call. Return whether that is new."""
    if hasattr(layer, "_get_fsdp_state") and "router_logits" not in vars(layer):
        sys.modules["torch.distributed.fsdp"].register_fsdp_forward_method(layer, "router_logits")
        return True
    if is_dtensor(parts.router.tensor("router")) and not hasattr(parts.router, "_get_fsdp_state"):
        raise RuntimeError(
            "FSDP has sharded the router; call router_logits inside the forward of the module that fully_shard "
            "wrapped, or name the method that calls it in torch's register_fsdp_forward_method"
        )
    return False


@torch.compiler.assume_constant_result
def follow(layer_id: str) -> None:
    """Check a parallel layer at its first call under FSDP. A compiled function does so while it is traced."""
    if layer_id not in _followed:
        layers = (layer for module in _all_wrappers() for _, layer in layers_in(module) if layer._id.name == layer_id)
        if (layer := next(layers, None)) is None:
            raise RuntimeError(
                "FullyShardedDataParallel would mix the experts of a parallel layer's ranks; "
                "build the model again, and use fully_shard or name the layer in ignored_modules="
            )
        _follow(layer.parts)
        _followed.add(layer_id)


def _follow(parts: Parts) -> None:
    managed = {}
    for each in (each for group in _parameter_groups(parts) for each in group.fsdp_params):
        tensor = getattr(each._module_info.module, each._module_info.param_name)
        managed[id(tensor)] = frozenset(each.sharded_param.device_mesh.mesh.flatten().tolist())
    everyone, members = frozenset().union(*managed.values()), parts.ranks.members
    for key, spread in spreads(parts).items():
        mesh = managed.get(id(spread.tensor))
        if mesh is not None and any(group.overlaps(mesh) for group in spread.groups):
            raise RuntimeError(
                f"fully_shard has sharded {key} over ranks that hold different parts of it, and so mixed those parts. "
                "Build the model again, and pass ignored_params= with this layer's parameters, or first wrap the "
                "layer with a mesh of the ranks that hold the same part"
            )
        if mesh is None and spread.tensor.requires_grad and not everyone <= members:
            raise RuntimeError(
                f"fully_shard ignores {key}, but other ranks of its mesh hold copies of it, which would drift apart; "
                "pass those ranks as Parallel(replica_group=...), or wrap the layer with a mesh of them"
            )
    if parts.experts.sums is not None:
        parts.experts.sums.follow_wrapper(everyone)
        parts.experts.sums.warn_of_own_tokens("FSDP", everyone)


def _parameter_groups(parts: Parts) -> list[Any]:
    found: list[Any] = []
    for state in (module._get_fsdp_state() for module in _wrappers(parts)):
        found += state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in found if group is not None]


def _all_wrappers() -> list[Any]:
    fsdp, states = (sys.modules.get(f"torch.distributed.{name}") for name in ("fsdp", "_composable_state"))
    if fsdp is None or states is None:
        return []
    return [module for module in list(states._module_state_mapping) if isinstance(module, fsdp.FSDPModule)]


def _wrappers(parts: Parts) -> list[Any]:
    """Return the wrapped modules that contain the layer, and its router if that is wrapped by itself."""
    if not any(vars(module).get("_is_fsdp_managed_module") for module in (parts.expert_map, parts.router)):
        return []
    return [module for module in _all_wrappers() if parts.router in module.modules()]
