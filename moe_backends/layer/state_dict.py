"""A layer's state dict: the records that it has beside the tensors, and the checks before one is loaded.

The records say what the tensors' shapes do not. "packing" has the group sizes of a quantized layer. "share" has the
slots and shards of one rank, since each rank of a parallel layer has a state dict of its own. Both keys are stored in
users' files, and each record starts with its version.
"""

from collections.abc import Mapping
from typing import Any

import torch

from moe_backends.backend import Weights
from moe_backends.base.checks import FLOATS, INTEGERS, check_shape, check_tensor
from moe_backends.checkpoints.schema import check_tensors
from moe_backends.layer.experts import GroupedExperts
from moe_backends.layer.loading import load_weights
from moe_backends.layer.parts import Parts, keyword_for
from moe_backends.layer.router import Router
from moe_backends.layer.unloaded import Unloaded, is_loaded
from moe_backends.parallel.placement import Placement, default_placement

_PACKING_VERSION = 1
_SHARE_VERSION = 1
_IDS = "slot_map.logical_ids"
_MEANINGS = {"packing": "version and group sizes", "share": "version, slot range and shard ranges"}


def save_records(parts: Parts, destination: dict[str, Any], prefix: str) -> None:
    is_needed = {"packing": any(parts.config.quantizations), "share": not parts.ranks.is_alone}
    for name, values in _records(parts).items():
        if is_needed[name]:
            destination[prefix + name] = torch.tensor(values, device="cpu")


def save_borrowed(parts: Parts, destination: dict[str, Any]) -> None:
    """Add the borrowed tensors as a layer that owned them would save them."""
    for name, module in parts.modules.items():
        if isinstance(module, Router) and module.lender:
            destination |= {f"{name}.{key}": tensor.detach().float() for key, tensor in module.weights.items()}
        elif isinstance(module, GroupedExperts) and module.lender:
            destination |= {f"{name}.{key}": tensor.contiguous() for key, tensor in module.packed(slice(None)).items()}
    if parts.expert_map.is_fixed:
        destination[_IDS] = parts.expert_map.logical_ids


def load_borrowed(parts: Parts, tensors: Mapping[str, torch.Tensor], placement: Placement) -> None:
    """Write those of `tensors` that the layer borrows to their owners."""
    slots = [placement.logical_ids.index(expert) for expert in range(parts.config.num_logical_experts)]
    for key in tensors.keys() & parts.borrowed_tensors():
        tensor = tensors[key][0] if key.startswith("shared.") else tensors[key]
        is_permuted = key.startswith("experts.") and _IDS in tensors and slots != sorted(slots)
        load_weights(parts, {keyword_for(key): tensor[slots] if is_permuted else tensor})


def checked(parts: Parts, saved: dict[str, Any], prefix: str) -> tuple[dict[str, torch.Tensor], Placement]:
    """Return the layer's tensors in `saved`, without `prefix`, and their placement.

    What no submodule will load is removed from `saved`: the records, and the tensors that the layer borrows.
    """
    owned = parts.tensors()
    own = {**parts.borrowed_tensors(), _IDS: parts.expert_map.logical_ids, **owned}
    with parts.ranks.together("loading a state dict", parts.device):
        tensors = {key: saved[prefix + key] for key in own if prefix + key in saved}
        _check_tensors(parts, own, tensors, prefix)
        placement = _checked_placement(parts, tensors, prefix)
        for name, values in _records(parts).items():
            if (record := saved.pop(prefix + name, None)) is not None and record.tolist() != values:
                raise ValueError(f"{prefix}{name} has the {_MEANINGS[name]} {record.tolist()}; this layer has {values}")
    for key in tensors.keys() - owned:
        del saved[prefix + key]
    return tensors, placement


def note_loaded(unloaded: Unloaded, tensors: Mapping[str, torch.Tensor]) -> None:
    """Update `unloaded` for tensors from a state dict, which may have been saved before they were loaded."""
    has_values = {keyword_for(key): is_loaded(tensors.get(f"{key}_scale", tensor)) for key, tensor in tensors.items()}
    unloaded.remove(has_values)
    unloaded.add([name for name, loaded in has_values.items() if not loaded])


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
    packed = {name + key for name, experts in groups.items() for key, _ in experts.named_buffers()}
    for key, tensor in tensors.items():
        dtypes = (own[key].dtype,) if key in packed else FLOATS if own[key].is_floating_point() else INTEGERS
        check_tensor(prefix + key, tensor, dtypes)
        check_shape(prefix + key, tensor, own[key].shape, "as in this layer")
    for name, experts in groups.items():
        experts.check_state(tensors, name)
    if (bias := tensors.get("gates.selection_bias")) is not None and is_loaded(bias):
        check_tensors(parts.config, {"selection_bias": bias})


def _checked_placement(parts: Parts, tensors: Mapping[str, torch.Tensor], prefix: str) -> Placement:
    current, ids = parts.expert_map.placement, tensors.get(_IDS)
    placement = current if ids is None else Placement(ids.long(), current.num_ranks)
    parts.expert_map.check(placement)
    has_experts = any(key.startswith("experts.") for key in tensors)
    if has_experts and ids is None and parts.expert_map.order != default_placement(parts.config.counts).logical_ids:
        raise ValueError(f"the layer was rebalanced, so the experts' order needs {prefix}{_IDS}")
    return placement
