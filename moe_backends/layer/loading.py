"""Writing weights into a layer, from tensors or from a checkpoint, and reading them back."""

import os
import zlib
from collections.abc import Mapping
from typing import Any

import torch

from moe_backends.checkpoints.reader import LayerReader
from moe_backends.checkpoints.schema import ROUTED, SHARED, check_tensors
from moe_backends.layer.parts import Parts
from moe_backends.layer.router import Router
from moe_backends.parallel.ranks import Ranks


@torch.no_grad()
def load_weights(parts: Parts, given: Mapping[str, torch.Tensor]) -> None:
    """Check all of `given`, then copy this rank's part of each tensor into the layer."""
    check_tensors(parts.config, given)
    if parts.device.type == "meta":
        raise ValueError("the layer is on the meta device; call layer.to_empty(device=...) before loading")
    # A view of the layer's own memory could be overwritten before it is read.
    own = {tensor.untyped_storage().data_ptr() for tensor in parts.tensors().values()}
    given = {name: t.clone() if t.untyped_storage().data_ptr() in own else t for name, t in given.items()}
    for logical_id, slots in parts.expert_map.local_slots.items():
        parts.experts.load({name: given[name][logical_id] for name in ROUTED if name in given}, slots)
    if parts.shared is not None:
        shared = {part: given[name] for name, part in SHARED.items() if name in given}
        parts.shared.load({part: t[0] if part.endswith("_scale") else t for part, t in shared.items()}, [0])
    for name in given.keys() & Router.NAMES:
        getattr(parts.router, name).copy_(given[name])
    parts.unloaded.remove(given)


def read_weights(parts: Parts) -> dict[str, torch.Tensor]:
    if parts.ranks.expert.size * parts.ranks.tensor.size > 1:
        raise RuntimeError("no rank of a parallel layer has whole tensors to read; state_dict() gives its part")
    tensors = parts.experts.read([slots[0] for _, slots in sorted(parts.expert_map.local_slots.items())])
    if parts.shared is not None:
        shared = parts.shared.read([0])
        tensors |= {f"shared_{name}": t if name.endswith("_scale") else t[0] for name, t in shared.items()}
    tensors |= {name: tensor.clone() for name, tensor in parts.router.state_dict().items()}
    return {name: tensor for name, tensor in tensors.items() if name not in parts.unloaded.names}


def open_checkpoint(
    model: str | os.PathLike[str], layer: int, overrides: Mapping[str, Any], ranks: Ranks, device: torch.device
) -> LayerReader:
    """Return a reader whose config is the same on every rank."""
    if device.type == "meta":
        raise ValueError("the meta device holds no values; name a real one, or use MoEConfig.from_pretrained")
    with ranks.together("opening a checkpoint", device) as facts:
        reader = LayerReader.open(model, layer, overrides, ranks.expert.size, ranks.expert.rank)
        facts["layer"] = layer
    # Each rank has seen only its own experts, and perhaps only some experts have a group index. Then all read all.
    if len(set(ranks.gather(str(reader.config.quantizations), device))) > 1:
        with ranks.together("opening a checkpoint", device):
            reader = LayerReader.open(model, layer, overrides)
    return reader


@torch.no_grad()
def read_checkpoint(parts: Parts, reader: LayerReader) -> None:
    """Load a layer that was built from `reader.config`, one expert at a time."""
    with parts.ranks.together("reading a checkpoint", parts.device) as facts:
        load_weights(parts, gates := reader.gates())
        if gates and not parts.ranks.is_alone:
            facts["the checkpoint, by its router's checksum"] = zlib.crc32(gates["router"].float().numpy().tobytes())
        for logical_id, slots in parts.expert_map.local_slots.items():
            parts.experts.load(reader.expert(logical_id, parts.experts.shard), slots)
        if parts.shared is not None:
            parts.shared.load(reader.shared_expert(parts.shared.shard), [0])
    parts.unloaded.remove([*ROUTED, *SHARED])
