"""Letting an accelerated model's `load_state_dict` take more than its own names.

It also takes the names of a checkpoint, which is how Trainer resumes; dense stock tensors for experts that are
quantized or sharded; and the state dicts of release 0.1.0, which had all of a block's tensors under `layer`.
"""

from collections import Counter
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from moe_backends.base.checks import FLOATS
from moe_backends.integrations.transformers.accelerated import AcceleratedBlock, accelerated_blocks
from moe_backends.integrations.transformers.updating import Names, write_to_block
from moe_backends.layer.parts import keyword_for


def install_hook(model: nn.Module) -> None:
    """Hook the outermost transformers models in `model`, which know their checkpoints' names."""
    if not isinstance(model, PreTrainedModel):
        for child in model.children():
            install_hook(child)
    elif not _hook_ids(model):
        model.register_load_state_dict_pre_hook(_translate)


def remove_hook(model: nn.Module) -> None:
    for module in model.modules():
        for key in _hook_ids(module):
            del module._load_state_dict_pre_hooks[key]


def _hook_ids(module: nn.Module) -> list[int]:
    return [key for key, hook in module._load_state_dict_pre_hooks.items() if getattr(hook, "hook", None) is _translate]


def _translate(model: nn.Module, saved: dict[str, Any], prefix: str, metadata: dict[str, Any], *others: Any) -> None:
    """Rename or consume the tensors of `saved` that torch would not find a place for."""
    names, written = Names(model), Counter[tuple[AcceleratedBlock, str]]()
    for name in [name for name in saved if name.startswith(prefix) and name[len(prefix) :] not in names.tensors]:
        key, found = names.find(name[len(prefix) :])
        if key is not None:
            saved.setdefault(prefix + key, saved.pop(name))
        elif found is not None and saved[name].dtype in FLOATS:
            write_to_block(name, found, saved.pop(name))
            block, _, (keyword, half, expert) = found
            experts = block.layer.config.num_logical_experts if expert is None else 1
            written[block, keyword] += experts * (2 if half is None else 1)

    # What was written above, or will be by a layer, is now given the model's own tensor. So it is not reported as
    # missing, and copying it changes nothing.
    keys = {id(tensor): prefix + key for key, tensor in names.tensors.items()}
    for host, block in accelerated_blocks(model):
        parts, own = block.layer.parts, f"{prefix}{host}.layer."
        complete = {
            k for (each, k), n in written.items() if each is block and n >= 2 * parts.config.num_logical_experts
        }
        for key, tensor in parts.tensors().items():
            if any(keyword_for(key) == k or keyword_for(key) in _companions(k) for k in complete):
                saved.setdefault(own + key, tensor)
        if complete and not parts.expert_map.is_fixed:
            saved.setdefault(own + "slot_map.logical_ids", parts.expert_map.logical_ids)
        in_layer = {keyword_for(key): saved[own + key] for key in parts.borrowed_tensors() if own + key in saved}
        for stock in (each for part in block.borrows for each in block.lenders[part].stock.values()):
            keyword, tensor = stock.role.keyword, stock.get()
            if keyword in in_layer and metadata.get("assign_to_params_buffers"):
                dtype = tensor.dtype if stock.role.part == "router" else in_layer[keyword].dtype
                saved.setdefault(
                    keys[id(tensor)], torch.zeros_like(tensor, dtype=dtype, device=in_layer[keyword].device)
                )
            elif keyword in in_layer or keyword in complete:
                saved.setdefault(keys[id(tensor)], tensor)


def _companions(keyword: str) -> list[str]:
    """Return the names of the tensors that quantizing a matrix writes along with it."""
    return [keyword + suffix for suffix in ("_scale", "_zero", "_global", "_group_index", "_input_scale")]
