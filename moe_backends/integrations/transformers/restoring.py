"""`restore`: turning an accelerated model back into a stock one."""

import weakref

import torch
from torch import nn

from moe_backends.base.checks import check_type
from moe_backends.checkpoints.schema import EXPERT_TENSORS
from moe_backends.integrations.transformers import state_dicts
from moe_backends.integrations.transformers.accelerated import AcceleratedBlock, accelerated_blocks
from moe_backends.integrations.transformers.adapter_guard import AdapterGuard
from moe_backends.integrations.transformers.installing import uninstall
from moe_backends.integrations.transformers.model_guard import changes_of, guards_of
from moe_backends.integrations.transformers.offloading import offload_hook
from moe_backends.layer.experts import dequantized
from moe_backends.layer.loading import gather_expert
from moe_backends.specs import experts_specs


def restore(model: nn.Module) -> None:
    check_type("model", model, nn.Module)
    blocks = dict(accelerated_blocks(model))
    if not blocks and not guards_of(model):  # an interrupted call may have left only the model's hooks
        raise ValueError(f"this {type(model).__name__} is not accelerated")
    modules = weakref.WeakSet(model.modules())  # so that the layers can be freed below
    for name, block in blocks.items():
        block.weights.check_owners(name, modules)
        if block.layer.adapters and block.layer.adapters.trainable:
            raise ValueError(
                "a stock model cannot keep the trainable adapter; save lora.from_model(model), and then remove the "
                "adapter with select_adapters(model, -1) and unload_adapter"
            )
        if block.adapter_ids is not None:
            raise ValueError("a stock model cannot apply the selected adapter; call select_adapters(model, -1) first")
        if block.layer.experts.offloaded:
            raise ValueError(f"the experts of {name} are in host memory; load the model without offload= instead")
        if block.removed and offload_hook(block.layer.experts):
            raise ValueError(
                f"the experts of {name} are {block.weights.storage} and offloaded; load the model on one device"
            )
        block.layer.unloaded.require(EXPERT_TENSORS)
        if block.removed:
            block.layer.experts.packed(0)  # which raises if the backend's layout cannot be read
    with changes_of(model)():
        while blocks:  # each layer is freed before the next block's tensors are allocated
            _, block = blocks.popitem()
            uninstall(block, stock_values(block))
    for module in model.modules():
        hooks = module._forward_pre_hooks
        for key in [key for key, hook in hooks.items() if isinstance(hook, AdapterGuard)]:
            del hooks[key], module._forward_pre_hooks_with_kwargs[key]
    state_dicts.detach(model)
    vars(model).pop("moe_report", None)


def stock_values(block: AcceleratedBlock) -> dict[str, torch.Tensor]:
    """Return the stock tensors that the layer's own weights replaced, dequantized and gathered from all ranks."""
    parts, values = block.layer.parts, {}
    for key, removed in block.removed.items():
        values[key] = torch.zeros_like(removed, dtype=parts.config.dtype, device=parts.device)
    for part in ("experts", "shared")[: len(experts_specs(parts.config))]:
        if part not in block.weights.borrows:
            gather_stock_values(block, part, values)
    return values


@torch.no_grad()
def gather_stock_values(block: AcceleratedBlock, part: str, values: dict[str, torch.Tensor]) -> None:
    """Fill in the stock tensors of "experts" or of "shared" in `values`. Every rank must call this."""
    parts, lender = block.layer.parts, block.weights.lenders[part]
    spec = experts_specs(parts.config)[part == "shared"]
    for logical_id in [None] if part == "shared" else range(parts.config.num_logical_experts):
        expert = dequantized(spec, gather_expert(parts, logical_id))
        for key, stock in lender.stock.items():
            (keyword, half, _), target = stock.role, lender.view(stock.role, values[key])[logical_id or 0]
            rows = expert[keyword.removeprefix("shared_")]
            if block.is_interleaved and keyword.startswith("gate_up"):
                rows = torch.stack(rows.chunk(2), 1).flatten(0, 1)
            target.copy_(rows if half is None else rows.chunk(2)[half])
