"""The expert part of LoRA adapters in an accelerated model."""

import os
import warnings
from collections.abc import Sequence

import torch
from torch import nn

from moe_backends import lora
from moe_backends.checkpoints.families import FAMILIES
from moe_backends.checkpoints.names import layer_number
from moe_backends.checks import check_int, check_type
from moe_backends.integrations.transformers.modules import Holder


def load_adapter(model: nn.Module, adapter: "str | os.PathLike[str] | lora.Adapter") -> int:
    holders = _holders(model)
    if not isinstance(adapter, lora.Adapter):
        family = FAMILIES.get(getattr(getattr(model, "config", None), "model_type", "").removesuffix("_text"))
        adapter = lora.load(adapter, interleaved=family.interleaved if family else None)
    targets = {}
    for number, factors in adapter.layers.items():
        found = [holder for name, holder in holders.items() if layer_number(name) == number]
        if len(found) != 1:
            raise ValueError(
                f"the adapter has experts in {factors.name}, where the model has {len(found)} layers of ours"
            )
        targets[found[0]] = factors
    if not targets:
        raise ValueError("the adapter has nothing for routed experts; apply it with PEFT")

    slots: dict[Holder, int] = {}
    try:
        for holder, factors in targets.items():
            slots[holder] = holder.layer.add_adapter(factors)
    except BaseException:
        for holder, slot in slots.items():
            holder.layer.remove_adapter(slot)
        raise
    for name, holder in holders.items():
        if not holder.adapter_slots:
            _decoder_layer(model, name).register_forward_pre_hook(holder.check_batch, with_kwargs=True)
        holder.adapter_slots.append(slots.get(holder, -1))
    if others := sorted(adapter.others):
        message = (
            f"{len(others)} tensors of the adapter are not for routed experts and are not applied, such as {others[0]}"
        )
        warnings.warn(message, stacklevel=3)
    number = len(holder.adapter_slots) - 1
    select_adapters(model, number)
    return number


def select_adapters(model: nn.Module, numbers: int | Sequence[int]) -> None:
    holders, chosen = _holders(model).values(), list(numbers) if isinstance(numbers, Sequence) else [numbers]
    check_int("the number of sequences", len(chosen), 1)
    for number in chosen:
        check_int("an adapter's number", number, -1, min(len(holder.adapter_slots) for holder in holders) - 1)
    for holder in holders:
        slots = [-1 if number < 0 else holder.adapter_slots[number] for number in chosen]
        holder.adapter_ids = (
            torch.tensor(slots, dtype=torch.int32, device=holder.layer.device) if max(slots) >= 0 else None
        )


def _decoder_layer(model: nn.Module, name: str) -> nn.Module:
    """The nearest module above `name` that is an item of a list."""
    path = name.split(".")
    while path and not path[-1].isdigit():
        path.pop()
    return model.get_submodule(".".join(path))


def _holders(model: nn.Module) -> dict[str, Holder]:
    check_type("model", model, nn.Module)
    if not (holders := {name: module for name, module in model.named_modules() if isinstance(module, Holder)}):
        raise ValueError(f"this {type(model).__name__} has no layers of ours; call moe_backends.accelerate on it first")
    return holders
