"""A layer's state dict: the records that it has beside the tensors, and the checks before one is loaded.

The records say what the tensors' shapes do not. "packing" has the group sizes of a quantized layer. "share" has the
slots and shards of one rank, since each rank of a parallel layer has a state dict of its own. Both keys are stored in
users' files, and each record starts with its version.
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from moe_backends.backend import UpgradingExperts, Weights
from moe_backends.base.checks import FLOATS, INTEGERS, check_shape, check_tensor
from moe_backends.checkpoints.schema import check_scales, check_values
from moe_backends.layer.experts import GroupedExperts
from moe_backends.layer.loading import load_weights
from moe_backends.layer.parts import Parts, keyword_for
from moe_backends.layer.router import Router
from moe_backends.layer.unloaded import is_loaded
from moe_backends.layer.whole_state import unmarked
from moe_backends.parallel.dtensors import gathered, is_dtensor, local
from moe_backends.parallel.placement import Placement, default_placement

_PACKING_VERSION = 1
_SHARE_VERSION = 1
_IDS = "slot_map.logical_ids"
_MEANINGS = {"packing": "version and group sizes", "share": "version, slot range and shard ranges"}


def saved_records(parts: Parts) -> dict[str, torch.Tensor]:
    is_needed = {"packing": any(parts.config.quantizations), "share": not parts.ranks.is_alone}
    return {name: torch.tensor(values, device="cpu") for name, values in _records(parts).items() if is_needed[name]}


def save_borrowed(parts: Parts, destination: dict[str, Any]) -> None:
    """Add the borrowed tensors as a layer that owned them would save them."""
    for name, module in parts.modules.items():
        if isinstance(module, Router) and module.lender:
            destination |= {f"{name}.{key}": tensor.detach().float() for key, tensor in module.weights.items()}
        elif isinstance(module, GroupedExperts) and module.lender:
            destination |= {f"{name}.{key}": tensor.contiguous() for key, tensor in module.packed(slice(None)).items()}
    if parts.expert_map.is_fixed:
        destination[_IDS] = parts.expert_map.logical_ids


def checked(parts: Parts, saved: dict[str, Any], prefix: str) -> tuple[dict[str, torch.Tensor], Placement]:
    """Return the layer's tensors in `saved`, without `prefix`, and their placement.

    What no submodule will load is removed from `saved`: the records, and the tensors that the layer borrows.
    """
    _upgrade(parts, saved, prefix)
    owned = parts.stored()
    own = {**parts.borrowed_tensors(), _IDS: parts.expert_map.logical_ids, **owned}
    for key, tensor in (own | parts.adapter_tensors()).items():
        if prefix + key in saved:
            saved[prefix + key] = unmarked(tensor, saved[prefix + key])
    with parts.ranks.together("loading a state dict", parts.device):
        tensors = {key: saved[prefix + key] for key in own if prefix + key in saved}
        # Ignoring another format's tensors would give wrong weights, so they are refused even without `strict`.
        for key in saved if any(parts.config.quantizations) else ():
            if key.startswith((f"{prefix}experts.", f"{prefix}shared.")) and key.removeprefix(prefix) not in own:
                raise ValueError(f"{key} is unexpected: it belongs to another format than this layer's")
        _check_tensors(parts, own, tensors, prefix)
        for key, factor in parts.adapter_tensors().items():  # torch loads these, after the layer's own tensors
            if prefix + key in saved:
                check_tensor(prefix + key, saved[prefix + key], FLOATS)
                check_shape(prefix + key, saved[prefix + key], factor.shape, "as in this layer")
        placement = _checked_placement(parts, tensors, prefix)
        for name, values in _records(parts).items():
            if (record := saved.pop(prefix + name, None)) is not None and record.tolist() != values:
                raise ValueError(f"{prefix}{name} has the {_MEANINGS[name]} {record.tolist()}; this layer has {values}")
    for key in tensors.keys() - owned:
        del saved[prefix + key]
    return tensors, placement


def check_keys(parts: Parts, saved: Mapping[str, Any]) -> None:
    """Raise as a strict `load_state_dict` would, which torch does only after it has copied the other tensors."""
    _upgrade(parts, saved := dict(saved), "")
    own = parts.stored() | parts.borrowed_tensors() | parts.adapter_tensors()
    missing, unexpected = own.keys() - saved.keys(), saved.keys() - own.keys() - {*_MEANINGS, _IDS}
    with parts.ranks.together("loading a state dict", parts.device):
        if missing or unexpected:  # a tensor of another format says more about the cause than a list of keys
            _check_tensors(parts, own, {key: saved[key] for key in own if key in saved and "adapters." not in key}, "")
        check_same_keys("MoELayer", missing, unexpected)


def check_same_keys(module: str, missing: Collection[str], unexpected: Collection[str]) -> None:
    faults = [
        f"{kind} key(s) in state_dict: " + ", ".join(f'"{key}"' for key in sorted(keys)) + ". "
        for kind, keys in (("Missing", missing), ("Unexpected", unexpected))
        if keys
    ]
    if faults:
        raise RuntimeError("\n\t".join([f"Error(s) in loading state_dict for {module}:", *faults]))


@torch.no_grad()
def load(parts: Parts, tensors: Weights, placement: Placement, assign: bool) -> None:
    """Load the result of `checked` into a layer that already has `placement`."""
    has_values = {keyword_for(key): is_loaded(tensors.get(f"{key}_scale", tensor)) for key, tensor in tensors.items()}
    has_values = {name: flag for name, flag in has_values.items() if name in parts.unloaded.expected}
    owned, slots = parts.stored(), list(map(placement.logical_ids.index, range(parts.config.num_logical_experts)))
    with parts.writing(has_values):
        for name, module in parts.modules.items():
            own = {
                key.removeprefix(f"{name}."): tensors[key] for key in owned if key in tensors and key.startswith(name)
            }
            is_experts = isinstance(module, GroupedExperts)
            assigns = assign and not (is_experts and module.offloaded)  # pinned memory is kept
            if assigns and not (is_experts and module.is_repacked):
                own = {key: tensor.to(module.weights[key]) for key, tensor in own.items()}
            module.load_state_dict(own, False, assigns)
        for key in tensors.keys() & parts.borrowed_tensors():
            tensor = tensors[key][0] if key.startswith("shared.") else tensors[key]
            is_permuted = key.startswith("experts.") and _IDS in tensors and slots != sorted(slots)
            load_weights(parts, {keyword_for(key): tensor[slots] if is_permuted else tensor})
    parts.unloaded.remove([name for name, flag in has_values.items() if flag])
    parts.unloaded.add([name for name, flag in has_values.items() if not flag])


def overwritten(parts: Parts, saved: Mapping[str, Any], prefix: str) -> list[str]:
    """Return the `movable` names of the tensors that `saved` aliases, as it does after a load in place."""

    def is_alias(key: str, own: torch.Tensor) -> bool:
        tensor = saved.get(prefix + key)
        if tensor is None or is_dtensor(tensor) != is_dtensor(own) or tensor.is_meta:
            return False
        return len({local(each).data_ptr() for each in (tensor, own)}) == 1

    own = parts.tensors() | parts.adapter_tensors()
    if _IDS not in own or not is_alias(_IDS, own[_IDS]):
        return []
    return [
        key.partition(".")[2] for key in own if key.startswith(("experts.", "adapters.")) and is_alias(key, own[key])
    ]


def skip_loaded(parts: Parts, saved: dict[str, Any], prefix: str) -> None:
    """Put the layer's own tensors into `saved`. torch goes on to load the submodules, which then changes nothing."""
    for name, module in {**parts.modules, "slot_map": parts.expert_map}.items():
        own = module.state_dict(prefix=f"{prefix}{name}.", keep_vars=True)
        saved |= {key: tensor for key, tensor in own.items() if key in saved}


def _upgrade(parts: Parts, saved: dict[str, Any], prefix: str) -> None:
    """Convert the experts' tensors in `saved` to the canonical layout, if an earlier release saved them in another."""
    for name, module in parts.modules.items():
        if isinstance(module, GroupedExperts) and isinstance(experts := module.runner.experts, UpgradingExperts):
            start = f"{prefix}{name}."
            own = {key.removeprefix(start): each for key, each in saved.items() if key.startswith(start)}
            if all(map(torch.is_tensor, own.values())) and (canonical := experts.upgrade(own)) is not None:
                for key in own:
                    del saved[start + key]
                saved |= {start + key: tensor for key, tensor in canonical.items()}


def _records(parts: Parts) -> dict[str, list[int]]:
    sizes = [quantization and quantization.group_size for quantization in parts.config.quantizations]
    slots = parts.layout.slots
    edges = [edge for shard in parts.layout.shards for edge in (shard.start, shard.end)]
    return {
        "packing": [_PACKING_VERSION, *(size if isinstance(size, int) else 0 for size in sizes)],
        "share": [_SHARE_VERSION, slots.start, slots.stop, *edges],
    }


def _check_tensors(parts: Parts, own: Weights, tensors: Weights, prefix: str) -> None:
    groups = {name: experts for name, experts in (("experts.", parts.experts), ("shared.", parts.shared)) if experts}
    packed = {name + key for name, experts in groups.items() for key in experts.stored if experts.is_quantized(key)}
    for key, tensor in tensors.items():
        dtypes = (own[key].dtype,) if key in packed else FLOATS if own[key].is_floating_point() else INTEGERS
        check_tensor(prefix + key, tensor, dtypes)
        check_shape(prefix + key, tensor, own[key].shape, "as in this layer")
    for name, experts in groups.items():
        experts.check_state(tensors, name, prefix)
    for key, tensor in tensors.items():
        matrix = key.removesuffix("_global").removesuffix("_scale") if not key.endswith("_input_scale") else key
        if key == _IDS or not is_loaded(tensors.get(f"{matrix}_scale", tensor)):
            continue
        if key not in packed or key.endswith("_input_scale"):
            check_values(parts.config, keyword_for(key), gathered(tensor), prefix + key)
        elif key.endswith(("_scale", "_global")):
            is_e4m3 = key.endswith("_scale") and f"{matrix}_global" in own
            check_scales(prefix + key, tensor.view(torch.float8_e4m3fn) if is_e4m3 else tensor, key.endswith("_global"))


def _checked_placement(parts: Parts, tensors: Mapping[str, torch.Tensor], prefix: str) -> Placement:
    current, ids = parts.expert_map.placement, tensors.get(_IDS)
    placement = current if ids is None else Placement(ids.long(), current.num_ranks)
    parts.expert_map.check(placement)
    has_experts = any(key.startswith("experts.") for key in tensors)
    if has_experts and ids is None and parts.expert_map.order != default_placement(parts.config.counts).logical_ids:
        raise ValueError(f"the layer was rebalanced, so the experts' order needs {prefix}{_IDS}")
    return placement
