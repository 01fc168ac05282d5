"""What a layer does for its offloaded experts: checking the option, choosing residents, and following changes."""

import torch

from moe_backends.base.checks import check_int, check_type
from moe_backends.config import MoEConfig
from moe_backends.layer.parts import Parts
from moe_backends.offload.experts import OffloadedExperts, Source
from moe_backends.offload.options import Offload
from moe_backends.parallel.options import Parallel


def check_offload(offload: Offload | None, config: MoEConfig, device: torch.device, parallel: Parallel | None) -> None:
    if offload is None:
        return
    check_type("offload", offload, Offload)
    check_int("resident_experts", offload.resident_experts, 0, config.num_logical_experts)
    if parallel is not None:
        raise ValueError("offload= and parallel= cannot be combined; each rank of a parallel layer holds its experts")
    if device.type == "meta":
        raise ValueError("a layer with offloaded experts needs a real device, not meta")


def follow(parts: Parts) -> None:
    """Bring the accelerator's copies up to date after a change, since a captured graph cannot."""
    if (offloaded := parts.experts.offloaded) is not None:
        offloaded.follow(None if parts.adapters is None else Source.of(parts.adapters))


def convert(parts: Parts) -> None:
    """Give the layer's residents the device and dtype that its modules' runners now have."""
    if (old := parts.experts.offloaded) is not None:
        parts.experts.offloaded = OffloadedExperts(old.options, Source.of(parts.experts), None, old.resident_slots, old)
        follow(parts)


def resident_experts(parts: Parts) -> tuple[int, ...]:
    offloaded, order = parts.experts.offloaded, parts.expert_map.order
    if offloaded is None:
        return tuple(sorted(parts.expert_map.local_slots))
    used = {slots[0] for slots in parts.expert_map.local_slots.values()}
    return tuple(sorted(order[slot] for slot in offloaded.resident_slots if slot in used))


def update_residents(parts: Parts, load: torch.Tensor) -> None:
    """Make the experts with the highest `load` resident. Among equals, the present residents stay."""
    if (offloaded := parts.experts.offloaded) is not None:
        counts, present = load.tolist(), set(resident_experts(parts))
        ranked = sorted(range(len(counts)), key=lambda expert: (-counts[expert], expert not in present))
        offloaded.swap([parts.expert_map.local_slots[expert][0] for expert in ranked[: len(offloaded.resident_slots)]])
