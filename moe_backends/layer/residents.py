"""`update_residents`, for every layer in a model."""

from torch import nn

from moe_backends.base.checks import check_type
from moe_backends.layer import host_experts
from moe_backends.layer.parts import layers_in


def update_residents(model: nn.Module, *, reset: bool = False) -> None:
    """Make the experts with the highest `expert_load()` resident, in each layer of `model` that has offloaded experts.

    `model` may be a single layer. The swap is in place, so captured graphs stay valid. `reset` sets the load counts
    back to zero, so that the next update follows only the tokens after this one.
    """
    check_type("model", model, nn.Module)
    check_type("reset", reset, bool)
    if not (layers := layers_in(model)):
        raise ValueError(f"this {type(model).__name__} holds no MoELayer; load it with load_model(..., offload=...)")
    for _, layer in layers:
        if layer.experts.offloaded is not None:
            with layer.guard.changing([layer.device]):
                host_experts.update_residents(layer.parts, layer.expert_load())
                layer.expert_load(reset=reset)
