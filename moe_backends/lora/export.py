"""Streaming an adapter's tensors to an engine, with the flags of Megatron-Bridge."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import torch

from moe_backends.base.checks import check_type
from moe_backends.lora.adapter import Adapter
from moe_backends.lora.formats.conversion import arrange, unshared_outer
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
    """Names, without PEFT's `base_model.model.`, and tensors, under the one r and alpha of `adapter.config(layout)`.

    The first flag that is set chooses the layout: `STACKED_3D`, `MOE_SHARED_LORAS` or `PER_EXPERT`. With none it is
    SGLang's: `SHARED_OUTER`, or `PER_EXPERT` if the experts do not share their outer factors.
    The call itself does all checking and all communication, so a rank need not read the result.

    Args:
        expert_group: Each of its ranks calls this with factors for just its own slots, and gets them all.
        placement: Which expert is in each slot, for all layers or by layer. By default they follow in rank order.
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
    tensors = named_tensors(arrange(adapter, layout, uniform=True))
    return ((name.removeprefix(PREFIX), tensor) for name, tensor in tensors)
