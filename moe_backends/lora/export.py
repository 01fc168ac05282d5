"""Streaming an adapter's tensors to an engine, with the same flags as Megatron-Bridge."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import torch

from moe_backends.base.checks import check_type
from moe_backends.lora.adapter import Adapter
from moe_backends.lora.formats.conversion import convert, unshared_outer
from moe_backends.lora.formats.names import PREFIX
from moe_backends.lora.formats.writing import named_tensors
from moe_backends.lora.gathering import Placements, gather
from moe_backends.lora.layouts import Layout
from moe_backends.parallel.group import Group
from moe_backends.parallel.placement import Placement

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def export_adapter_weights(
    adapter: Adapter,
    *,
    stack_3d_moe: bool = False,
    moe_shared_loras: bool = False,
    expand_shared_outer: bool = False,
    expert_group: "ProcessGroup | None" = None,
    placement: Placements = None,
) -> Iterator[tuple[str, torch.Tensor]]:
    """Return an iterator of (name, tensor). The names omit PEFT's `base_model.model.` prefix.

    All modules share one rank and alpha, which `adapter.config(layout)` gives. The first flag that is set chooses the
    layout: `STACKED_3D`, `MOE_SHARED_LORAS` or `PER_EXPERT`. With no flag, the layout is SGLang's: `SHARED_OUTER`, or
    `PER_EXPERT` if the experts do not share their outer factors.
    All checks and communication finish before the call returns, so a rank need not consume the iterator.

    Args:
        expert_group: The expert-parallel group. Each rank passes the factors of its own slots, and receives all.
        placement: The expert in each slot, for all layers or by layer. By default, experts are in rank order.
    """
    check_type("adapter", adapter, Adapter)
    if placement is not None:
        for each in placement.values() if isinstance(placement, Mapping) else [placement]:
            check_type("placement", each, Placement)
    if expert_group is not None or placement is not None:
        adapter = gather(adapter, Group(expert_group), placement)
    if stack_3d_moe:
        layout = Layout.STACKED_3D
    elif moe_shared_loras:
        layout = Layout.MOE_SHARED_LORAS
    elif expand_shared_outer or any(layer.is_partial or unshared_outer(layer) for layer in adapter.layers.values()):
        layout = Layout.PER_EXPERT
    else:
        layout = Layout.SHARED_OUTER
    tensors = named_tensors(convert(adapter, layout, uniform=True))
    return ((name.removeprefix(PREFIX), tensor) for name, tensor in tensors)
