"""The `device_map` of `load_model`: working one out, and looking a block up in it."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from transformers.integrations.accelerate import _get_device_map, check_and_set_device_map

from moe_backends.base.devices import resolve_device
from moe_backends.integrations.transformers.blocks import MoEBlock
from moe_backends.integrations.transformers.installing import borrowable, build_layer, install
from moe_backends.integrations.transformers.planning import ModelPlan

_META = torch.device("meta")


class Place(NamedTuple):
    """Where a block runs, and where its weights wait between calls: "cpu", "disk", or None if they stay there."""

    device: torch.device
    offload: str | None = None


def resolve_device_map(plan: ModelPlan, device_map: Any, max_memory: Mapping[Any, Any] | None) -> dict[str, Any]:
    """Return the map that transformers would, counting quantized experts at their packed size."""
    device_map = check_and_set_device_map(device_map)
    if not isinstance(device_map, str):
        return dict(device_map)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Current model requires .* buffer")  # `offload_layer` offloads ours
        return dict(_get_device_map(packed_skeleton(plan), device_map, max_memory and dict(max_memory), None))


def packed_skeleton(plan: ModelPlan) -> Any:
    """Return the model on the meta device, with quantized experts in their packed shapes."""
    model = copy.deepcopy(plan.skeleton)
    for name, (reader, reason, _) in plan.blocks.items():
        block = MoEBlock(model, name)
        borrows = borrowable(block, reader.config, _META, "portable", None)
        install(build_layer(block, reader.config, not reason, _META, "portable", None, borrows))
    return model


def place_of(name: str, device_map: Mapping[str, Any]) -> Place:
    """Return the place of the experts of the block `name`, by Accelerate's rules."""
    keys = [key for key in device_map if not key or f"{name}.experts.".startswith(f"{key}.")]
    if not keys:
        raise ValueError(f"device_map gives no device for {name}.experts")
    target, accelerators = device_map[max(keys, key=len)], [d for d in device_map.values() if not _is_host(d)]
    if not _is_host(target):
        return Place(resolve_device(target))
    if accelerators:
        return Place(resolve_device(accelerators[0]), str(target))
    return Place(torch.device("cpu"), "disk" if target == "disk" else None)


def _is_host(device: Any) -> bool:
    return str(device) in ("cpu", "disk")
