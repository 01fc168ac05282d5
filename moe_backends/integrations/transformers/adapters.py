"""The expert part of LoRA adapters in an accelerated model."""

import contextlib
import os
import warnings
from collections.abc import Mapping, Sequence

import torch
from torch import nn

from moe_backends.base.checks import check_int, check_type
from moe_backends.checkpoints.names import layer_number
from moe_backends.integrations.transformers.accelerated import AcceleratedBlock, accelerated_blocks
from moe_backends.integrations.transformers.adapter_guard import AdapterGuard, samples_of
from moe_backends.lora import Adapter, LayerAdapter
from moe_backends.lora.formats.base_model import BaseModel, family_of
from moe_backends.lora.formats.names import full_block
from moe_backends.lora.loading import check_order, read

# A checkpoint, a bare decoder and a model with a head name the same block with different ones of these.
_INTERCHANGEABLE = frozenset(
    {"model", "language_model", "text_model", "backbone", "transformer"}
    | {"mlp", "moe", "block_sparse_moe", "feed_forward", "mixer", "ffn"}
)


def load_adapter(model: nn.Module, adapter: str | os.PathLike[str] | Adapter) -> int:
    blocks = _blocks(model)
    sizes = {(each.layer.config.hidden_size, each.layer.config.num_logical_experts) for each in blocks.values()}
    family = family_of(getattr(getattr(model, "config", None), "model_type", None))
    base = BaseModel(family, *sizes.pop()) if len(sizes) == 1 else BaseModel(family)
    if isinstance(adapter, Adapter):
        check_order("the adapter", adapter.interleaved, base)
    else:
        adapter = read(adapter, base if family else None)
    targets = {_block_for(number, factors, blocks): factors for number, factors in adapter.layers.items()}
    if not targets:
        raise ValueError("the adapter has nothing for routed experts; apply it with PEFT")
    if others := sorted(adapter.others):
        warnings.warn(
            f"{len(others)} tensors of the adapter are not for routed experts and are not applied here, "
            f"such as {others[0]}",
            stacklevel=3,
        )

    number = max(len(block.adapter_slots) for block in blocks.values())
    with contextlib.ExitStack() as undo:
        for name, block in blocks.items():
            if not block.adapter_slots:
                guard = AdapterGuard(block, name, model)
                undo.enter_context(_decoder_layer(model, name).register_forward_pre_hook(guard, with_kwargs=True))
            undo.callback(setattr, block, "adapter_ids", block.adapter_ids)
            slot = -1
            if block in targets:
                slot = block.layer.add_adapter(targets[block])
                undo.callback(block.layer.remove_adapter, slot)
                _assign(undo, block, "adapter_samples", block.adapter_samples | {number: samples_of(targets[block])})
            padding = [-1] * (number - len(block.adapter_slots))
            _assign(undo, block, "adapter_slots", [*block.adapter_slots, *padding, slot])
        select_adapters(model, number)
        undo.pop_all()
    return number


def unload_adapter(model: nn.Module, number: int) -> None:
    check_int("number", number, 0)
    slots = {block: _slot(block, number) for block in _blocks(model).values()}
    for block, slot in slots.items():
        if slot >= 0 and block.adapter_ids is not None and slot in block.adapter_ids:
            raise ValueError(f"adapter {number} is selected; call select_adapters with others, or with -1, first")
    for block, slot in slots.items():
        block.adapter_slots[number] = None
        block.adapter_samples.pop(number, None)
        if slot >= 0:
            block.layer.remove_adapter(slot)


def select_adapters(model: nn.Module, numbers: int | Sequence[int] | torch.Tensor) -> None:
    given = numbers.tolist() if isinstance(numbers, torch.Tensor) else numbers
    chosen = given if isinstance(given, Sequence) else [given]
    check_int("the number of sequences", len(chosen), 1)
    slots = {block: [_slot(block, number) for number in chosen] for block in _blocks(model).values()}
    used = {block: own for block, own in slots.items() if max(own) >= 0}
    ids = {block: torch.tensor(own, dtype=torch.int32, device=block.layer.device) for block, own in used.items()}
    with contextlib.ExitStack() as undo:
        for block in slots:
            _assign(undo, block, "adapter_ids", ids.get(block))
        undo.pop_all()


def _assign(undo: contextlib.ExitStack, block: AcceleratedBlock, name: str, value: object) -> None:
    """Set an attribute, and have `undo` put its old value back."""
    undo.callback(setattr, block, name, getattr(block, name))
    setattr(block, name, value)


def _slot(block: AcceleratedBlock, number: int) -> int:
    check_int("an adapter's number", number, -1)
    slots = {-1: -1} | {each: slot for each, slot in enumerate(block.adapter_slots) if slot is not None}
    if number not in slots:
        raise ValueError(f"the model has no adapter {number}; those that are loaded are {list(slots)[1:]}")
    return slots[number]


def _block_for(number: int, factors: LayerAdapter, blocks: Mapping[str, AcceleratedBlock]) -> AcceleratedBlock:
    path = full_block(number, factors.name)
    words = set(path.split(".")) - _INTERCHANGEABLE
    found = [name for name in blocks if layer_number(name) == number and words <= set(name.split("."))]
    if len(found) > 1:
        raise ValueError(f"the adapter's experts in {path} could be those of {' or '.join(found)}")
    if not found:
        raise ValueError(
            f"the adapter has experts in {path}, and the model has no accelerated block there; "
            f"its blocks are named like {next(iter(blocks))}"
        )
    return blocks[found[0]]


def _decoder_layer(model: nn.Module, name: str) -> nn.Module:
    """The nearest module above `name` that is an item of a list."""
    path = name.split(".")
    while path and not path[-1].isdigit():
        path.pop()
    return model.get_submodule(".".join(path))


def _blocks(model: nn.Module) -> dict[str, AcceleratedBlock]:
    check_type("model", model, nn.Module)
    if not (blocks := dict(accelerated_blocks(model))):
        raise ValueError(f"this {type(model).__name__} is not accelerated; call moe_backends.accelerate on it first")
    return blocks
