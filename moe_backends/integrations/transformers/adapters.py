"""The expert part of LoRA adapters in an accelerated model."""

import contextlib
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from moe_backends.base.checks import check_int, check_type
from moe_backends.base.storage import user_path
from moe_backends.checkpoints.files import Location, find_optional_file
from moe_backends.checkpoints.hub import NotCachedError
from moe_backends.checkpoints.names import layer_number
from moe_backends.integrations.transformers.accelerated import AcceleratedBlock, accelerated_blocks
from moe_backends.integrations.transformers.adapter_guard import AdapterGuard, remove_duplicates, samples_of
from moe_backends.integrations.transformers.fingerprints import TRAINED_FOLDER, peft_files, why_stale
from moe_backends.integrations.transformers.model_guard import outermost_models
from moe_backends.lora import Adapter, LayerAdapter
from moe_backends.lora.algebra import broadcast
from moe_backends.lora.factors import factor_names, named_factors, with_factors
from moe_backends.lora.formats.base_model import BaseModel, family_of
from moe_backends.lora.formats.config_reader import CONFIG_FILE
from moe_backends.lora.formats.names import full_block
from moe_backends.lora.loading import check_order, read

# A checkpoint, a bare decoder and a model with a head name the same block with different ones of these.
_INTERCHANGEABLE = frozenset(
    {"model", "language_model", "text_model", "backbone", "transformer"}
    | {"mlp", "moe", "block_sparse_moe", "feed_forward", "mixer", "ffn"}
)


def load_adapter(model: nn.Module, adapter: str | os.PathLike[str] | Adapter, trainable: bool) -> int:
    blocks = blocks_of(model)
    if isinstance(adapter, Adapter):
        check_order("the adapter", adapter.interleaved, _base(model))
    elif (user_path(adapter) / TRAINED_FOLDER).is_dir():
        adapter = _read_checkpoint(model, user_path(adapter))
    else:
        adapter = read_for(model, adapter)
    targets = {_block_for(number, factors, blocks): factors for number, factors in adapter.layers.items()}
    if not targets:
        raise ValueError("the adapter has nothing for routed experts; apply it with PEFT")
    if others := sorted(adapter.others):
        warnings.warn(
            f"{len(others)} tensors of the adapter are not for routed experts and are not applied here, "
            f"such as {others[0]}",
            stacklevel=3,
        )
    if trainable:
        targets = {block: _with_zeros_per_expert(factors) for block, factors in targets.items()}
    return install(model, targets.get, trainable)


def read_for(model: nn.Module, adapter: str | os.PathLike[str]) -> Adapter:
    """Read an adapter's files. The model resolves what they leave ambiguous."""
    base = _base(model)
    return read(adapter, base if base.family else None)


def _read_checkpoint(model: nn.Module, folder: Path) -> Adapter:
    """Read the experts' adapter from a folder that has the subfolder for a trained one."""
    if stale := why_stale(folder):
        if (folder / CONFIG_FILE).is_file() and (own := read_for(model, folder)).layers:
            warnings.warn(f"{stale}, so the folder's own adapter is loaded instead", stacklevel=4)
            return own
        raise ValueError(f"{stale}; to load that adapter anyway, name the subfolder itself")
    if (files := peft_files(folder)) and not any(_has_values_of(model, file) for file in files):
        warnings.warn(
            f"{files[0].parent} also holds PEFT's adapter, which is not applied here; unless it is merged already, "
            "pass that folder to PeftModel.from_pretrained too",
            stacklevel=4,
        )
    return read_for(model, folder / TRAINED_FOLDER)


def _has_values_of(model: nn.Module, path: Path) -> bool:
    """Return whether the model has the adapter in one of PEFT's files, going by one tensor: a B, if there is one."""
    try:
        with safe_open(path, "pt", "cpu") as file:
            saved = file.get_tensor(min(file.keys(), key=lambda name: "lora_B" not in name)).float()
    except (SafetensorError, ValueError):
        return False
    alike = (each for each in model.parameters() if type(each) is nn.Parameter and each.shape == saved.shape)
    return any(not each.is_meta and (each.detach().cpu() - saved).norm() <= 0.01 * saved.norm() for each in alike)


def warn_of_trained(model: Location) -> None:
    """Warn if a model's folder has the adapter that was being trained when it was saved."""
    with contextlib.suppress(NotCachedError):
        if find_optional_file(model, f"{TRAINED_FOLDER}/{CONFIG_FILE}"):
            stale = why_stale(user_path(model)) if isinstance(model, str | os.PathLike) else None
            warnings.warn(
                f"{stale}. It is not applied here"
                if stale
                else f"{model} also holds a trained adapter, in {TRAINED_FOLDER}. It is not applied here; pass that "
                "folder to load_adapter (--adapter)",
                stacklevel=3,
            )


def install(model: nn.Module, adapter_for: Callable[[AcceleratedBlock], LayerAdapter | None], trainable: bool) -> int:
    """Give each block its adapter, if it has one, and select them. Return their number. It is all or nothing."""
    blocks = blocks_of(model)
    for block in blocks.values() if trainable else ():
        if block.layer.adapters and (existing := block.layer.adapters.trainable):
            raise ValueError(
                f"the model has a trainable adapter already, with the number {block.adapter_slots.index(existing.slot)}"
                "; remove that with unload_adapter first"
            )
    number = max(len(block.adapter_slots) for block in blocks.values())
    with contextlib.ExitStack() as undo:
        for name, block in blocks.items():
            if not block.adapter_slots:
                guard = AdapterGuard(block, name, model)
                undo.enter_context(_decoder_layer(model, name).register_forward_pre_hook(guard, with_kwargs=True))
            undo.callback(setattr, block, "adapter_ids", block.adapter_ids)
            slot = -1
            if (adapter := adapter_for(block)) is not None:
                slot = block.layer.add_adapter(adapter, trainable=trainable)
                undo.callback(block.layer.remove_adapter, slot)
                _assign(undo, block, "adapter_samples", block.adapter_samples | {number: samples_of(adapter)})
            padding = [-1] * (number - len(block.adapter_slots))
            _assign(undo, block, "adapter_slots", [*block.adapter_slots, *padding, slot])
            for parameter in _routed_parameters(block) if trainable else ():
                undo.callback(parameter.requires_grad_, parameter.requires_grad)
                parameter.requires_grad_(False)
        select_adapters(model, number)
        if trainable:
            remove_duplicates(model)
        undo.pop_all()
    return number


def _routed_parameters(block: AcceleratedBlock) -> list[nn.Parameter]:
    experts = block.layer.experts
    return [each for _, each in (experts.lender or experts).named_parameters()]


def _with_zeros_per_expert(adapter: LayerAdapter) -> LayerAdapter:
    """Undo the sharing of a B that is still zero, which loading cannot tell from a B that all experts are to share."""
    tensors = named_factors(adapter)
    shares_outer = any(len(each.a) == 1 for each in (adapter.gate, adapter.up) if each)
    for role, (_, b) in factor_names(adapter).items():
        if not (tensors[b].any() or (role == "down" and shares_outer)):
            tensors[b] = broadcast(tensors[b], adapter.num_logical_experts)
    return with_factors(adapter, tensors)


def _base(model: nn.Module) -> BaseModel:
    configs = [block.layer.config for block in blocks_of(model).values()]
    sizes = {(config.hidden_size, config.num_logical_experts) for config in configs}
    config = getattr(next(iter(outermost_models(model)), model), "config", None)
    family = family_of(getattr(config, "model_type", None))
    return BaseModel(family, *sizes.pop()) if len(sizes) == 1 else BaseModel(family)


def unload_adapter(model: nn.Module, number: int) -> None:
    check_int("number", number, 0)
    slots = {block: _slot(block, number) for block in blocks_of(model).values()}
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
    slots = {block: [_slot(block, number) for number in chosen] for block in blocks_of(model).values()}
    used = {block: own for block, own in slots.items() if max(own) >= 0}
    ids = {block: torch.tensor(own, dtype=torch.int32, device=block.layer.device) for block, own in used.items()}
    with contextlib.ExitStack() as undo:
        for block in slots:
            _assign(undo, block, "adapter_ids", ids.get(block))
            if block.layer.adapters and (trainable := block.layer.adapters.trainable):
                _assign(undo, trainable, "suspended_ids", None)
        undo.pop_all()


def _assign(undo: contextlib.ExitStack, owner: object, name: str, value: object) -> None:
    """Set an attribute, and have `undo` put its old value back."""
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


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


def blocks_of(model: nn.Module) -> dict[str, AcceleratedBlock]:
    check_type("model", model, nn.Module)
    if not (blocks := dict(accelerated_blocks(model))):
        raise ValueError(f"this {type(model).__name__} is not accelerated; call moe_backends.accelerate on it first")
    return blocks
