"""Writing weights into a layer, from tensors or from a checkpoint, and reading them back."""

import functools
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch

from moe_backends.base.checks import FLOATS
from moe_backends.checkpoints.files import Location
from moe_backends.checkpoints.reader import LayerReader
from moe_backends.checkpoints.schema import LATENT, ROUTED, SHARED, check_tensors, expected_tensors
from moe_backends.layer.parts import Parts, keyword_for
from moe_backends.layer.router import Router
from moe_backends.layer.unloaded import is_loaded
from moe_backends.parallel.ranks import Ranks
from moe_backends.specs import experts_specs


@torch.no_grad()
def load_weights(parts: Parts, given: Mapping[str, torch.Tensor]) -> None:
    """Check all of `given`, then copy this rank's part of each tensor into the layer."""
    marked = [name for name, tensor in given.items() if _has_mark(parts, name, tensor)]
    given = {name: tensor for name, tensor in given.items() if name not in marked}
    check_tensors(parts.config, given)
    if parts.device.type == "meta":
        raise ValueError("the layer is on the meta device; call layer.to_empty(device=...) before loading")
    borrowed = parts.borrowed_tensors()
    if offloaded := [key for key, tensor in borrowed.items() if tensor.is_meta and keyword_for(key) in given]:
        raise ValueError(f"{keyword_for(offloaded[0])} is offloaded, so it cannot be written in place")
    # A view of the layer's own memory could be overwritten before it is read.
    own = {tensor.untyped_storage().data_ptr() for tensor in (parts.tensors() | borrowed).values()}
    given = {name: t.clone() if t.untyped_storage().data_ptr() in own else t for name, t in given.items()}
    with parts.writing([*given, *marked]):
        for logical_id, slots in parts.expert_map.local_slots.items():
            parts.experts.load({name: given[name][logical_id] for name in ROUTED if name in given}, slots)
        if parts.shared is not None:
            shared = {part: given[name] for name, part in SHARED.items() if name in given}
            parts.shared.load({part: t[0] if part.endswith("_scale") else t for part, t in shared.items()}, [0])
        for name in given.keys() & Router.NAMES:
            parts.router.load(name, given[name])
        for name in given.keys() & LATENT:
            assert parts.latent is not None
            parts.latent.weights[name].copy_(given[name])
    parts.unloaded.remove(given)
    parts.mark_unloaded(marked)


def _has_mark(parts: Parts, name: str, tensor: object) -> bool:
    """Whether this is a tensor from a state dict that was saved before the tensor was loaded."""
    expected = expected_tensors(parts.config).get(name)
    if not (
        expected and isinstance(tensor, torch.Tensor) and tensor.shape == expected.shape and tensor.dtype in FLOATS
    ):
        return False
    if tensor.is_meta or is_loaded(tensor[None] if name in SHARED else tensor):
        return False
    # A run that diverged gives nothing but NaN. That must be refused rather than replace good weights.
    return not tensor.isnan().all()


@torch.no_grad()
def write_expert_tensor(parts: Parts, name: str, tensor: torch.Tensor, expert: int | None, half: int | None) -> None:
    """Write all or part of a tensor that the caller has checked.

    Args:
        name: Its keyword in `load_weights`.
        expert: The logical id of the one routed expert that `tensor` has, or None if it has all of them.
        half: 0 if `tensor` has only the gate's rows, 1 if it has only up's, and None if it has all rows.
    """
    keyword, experts, local = name, parts.experts, parts.expert_map.local_slots
    if name in SHARED:
        assert parts.shared is not None
        experts, name, values = parts.shared, SHARED[name], [(tensor, [0])]
    elif expert is None:
        values = [(tensor[logical_id], slots) for logical_id, slots in local.items()]
    else:
        values = [(tensor, local[expert])] if expert in local else []
    # Quantizing can run out of memory, so all of it comes before the first write.
    writes = [(experts.pack({name: value}, half is not None), slots) for value, slots in values]
    if half is not None:
        experts.packed(0)  # which raises if the other half cannot be read back
    with parts.writing([keyword]):
        for packed, slots in writes:
            experts.write(packed, slots, half)
    if expert is None and half is None:
        parts.unloaded.remove([keyword])


def gather_expert(parts: Parts, logical_id: int | None) -> dict[str, torch.Tensor]:
    """Return one whole expert in the canonical layout, or with None the shared expert. Every rank must call this."""
    routed, *shared = experts_specs(parts.config)
    if logical_id is None:
        assert parts.shared is not None
        spec, experts, slot, is_first = shared[0], parts.shared, 0, parts.layout.shared_offset == 0
        groups = [
            parts.ranks.tensor,
            *([] if parts.ranks.expert in parts.dispatcher.dp_groups else [parts.ranks.expert]),
        ]
    else:
        first = parts.expert_map.order.index(logical_id)
        spec, experts, slot, is_first = (
            routed,
            parts.experts,
            first - parts.layout.slots.start,
            first in parts.layout.slots,
        )
        groups = [parts.ranks.expert, parts.ranks.tensor]
    groups = [group for group in groups if group.size > 1]
    own = experts.packed(slot if is_first else 0)
    if not groups:
        return own
    # Exactly one rank writes each byte, and the others leave it zero, so a sum of the bytes joins the shards.
    whole = {}
    for name, (shape, dtype) in spec.tensors.items():
        whole[name] = torch.zeros(shape, dtype=dtype, device=parts.device)
        if is_first:
            experts.shard.put(spec, name, whole[name], own[name])
        for group in groups:
            group.all_reduce(whole[name].view(-1).view(torch.uint8))
    return whole


def read_weights(parts: Parts) -> dict[str, torch.Tensor]:
    if parts.ranks.expert.size * parts.ranks.tensor.size > 1:
        raise RuntimeError("no rank of a parallel layer has whole tensors to read; state_dict() gives its part")
    tensors = parts.experts.read([slots[0] for _, slots in sorted(parts.expert_map.local_slots.items())])
    if parts.shared is not None:
        shared = parts.shared.read([0])
        tensors |= {f"shared_{name}": t if name.endswith("_scale") else t[0] for name, t in shared.items()}
    tensors |= {name: tensor.detach().to(torch.float32, copy=True) for name, tensor in parts.router.weights.items()}
    if parts.latent is not None:
        tensors |= {name: tensor.detach().clone() for name, tensor in parts.latent.weights.items()}
    return {name: tensor for name, tensor in tensors.items() if name not in parts.unloaded.names}


def open_checkpoint(
    model: Location, layer: int | str, overrides: Mapping[str, Any], ranks: Ranks, device: torch.device
) -> LayerReader:
    if device.type == "meta":
        raise ValueError("the meta device holds no values; name a real one, or use MoEConfig.from_pretrained")
    return agreed_reader(functools.partial(LayerReader.open, model, layer, overrides), ranks, device, layer)


def agreed_reader(
    open_for: Callable[[int, int], LayerReader], ranks: Ranks, device: torch.device, layer: int | str
) -> LayerReader:
    """Return a reader whose config is the same on every rank. `open_for` takes the expert group's size and a rank."""
    with ranks.together("opening a checkpoint", device) as facts:
        reader = open_for(ranks.expert.size, ranks.expert.rank)
        facts["layer"] = layer
    # Each rank has seen only its own experts. If they found different formats, as when only some experts have a
    # group index, each reopens the checkpoint with all experts.
    if len(set(ranks.gather(str(reader.config.quantizations), device))) > 1:
        with ranks.together("opening a checkpoint", device):
            reader = open_for(1, 0)
    return reader


@torch.no_grad()
def read_checkpoint(parts: Parts, reader: LayerReader, borrowed: bool = False) -> None:
    """Load a layer that was built from `reader.config`, one expert at a time.

    Experts that the layer borrows are written only if `borrowed` is true, and a borrowed router never is.
    """
    with parts.ranks.together("reading a checkpoint", parts.device) as facts:
        gates = reader.gates()
        load_weights(parts, ({} if parts.router.lender else gates) | reader.latent())
        if gates and not parts.ranks.is_alone:
            facts["the checksum of the checkpoint's router"] = zlib.crc32(
                gates["router"].float().cpu().numpy().tobytes()
            )
        if borrowed or parts.experts.lender is None:
            for logical_id, slots in parts.expert_map.local_slots.items():
                parts.experts.load(reader.expert(logical_id, parts.experts.shard), slots)
        if parts.shared is not None and (borrowed or parts.shared.lender is None):
            parts.shared.load(reader.shared_expert(parts.shared.shard), [0])
    parts.unloaded.remove([*ROUTED, *SHARED])
