"""An accelerated model's `load_state_dict`, which checks everything before it changes anything.

Besides the model's own names, it takes those of a checkpoint, which is how Trainer resumes; dense stock tensors for
experts that are quantized or sharded; and the state dicts of release 0.1.0, which had a whole block under `layer`.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from moe_backends.base.checks import FLOATS, check_type
from moe_backends.checkpoints.schema import check_weight
from moe_backends.integrations.transformers.accelerated import AcceleratedBlock, accelerated_blocks
from moe_backends.integrations.transformers.model_guard import add_guard, guards_of, outermost_models, remove_guard
from moe_backends.integrations.transformers.updating import Names, checked_for_block, write_to_block
from moe_backends.layer import MoELayer
from moe_backends.layer.experts import GroupedExperts
from moe_backends.layer.parts import keyword_for
from moe_backends.layer.state_dict import check_same_keys, checked

_INTERRUPTED = "load_state_dict was interrupted, so the model has a mix of weights; load a whole state dict again"


def attach(model: nn.Module) -> None:
    """Give the outermost transformers models in `model`, which know their checkpoints' names, our hooks and guard."""
    for each in outermost_models(model):
        add_guard(each, _load_state_dict)
        if not _hook_ids(each):
            each.register_load_state_dict_pre_hook(_translate)


def detach(model: nn.Module) -> None:
    for module in model.modules():
        remove_guard(module)
        for key in _hook_ids(module):
            del module._load_state_dict_pre_hooks[key]


def _load_state_dict(model: nn.Module, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
    """Check everything first, since torch raises only after it has copied the tensors that fit."""
    check_type("state_dict", state_dict, Mapping)
    _check(model, dict(state_dict), strict, assign)
    guard = guards_of(model)[0]
    before, guard.interrupted = guard.interrupted, _INTERRUPTED
    result = type(model).load_state_dict(model, state_dict, strict, assign)
    guard.interrupted = None if before == _INTERRUPTED and not result.missing_keys else before
    for _, block in accelerated_blocks(model) if not result.missing_keys else ():
        block.layer.unloaded.remove([keyword_for(key) for key in block.layer.parts.borrowed_tensors()])
    return result


def _check(model: nn.Module, saved: dict[str, Any], strict: bool, assign: bool) -> None:
    _translate(model, saved, "", {}, is_dry_run=True)
    own, names, modules = model.state_dict(keep_vars=True), Names(model), set(model.modules())
    for host, block in accelerated_blocks(model):
        block.weights.check_owners(host, modules)
        checked(block.layer.parts, saved, f"{host}.layer.")
        for record in ("packing", "share"):
            own.pop(f"{host}.layer.{record}", None)
    for key, target in own.items():
        if (tensor := saved.get(key, target)) is not target and key in names.tensors:
            if not torch.overrides.is_tensor_like(tensor):
                raise RuntimeError(f"{key} must be a tensor, not a {type(tensor).__name__}")
            if tensor.is_meta and not (assign or target.is_meta):
                raise RuntimeError(f"{key} is on the meta device, so it has no values to copy")
            if tensor.shape != target.shape and target.dim():
                raise RuntimeError(
                    f"size mismatch for {key}: it has shape {list(tensor.shape)}, not {list(target.shape)}"
                )
            if names.find(key)[1] is not None and not tensor.is_meta and tensor.dtype in FLOATS:
                check_weight(key, tensor, target.dtype)
    # Another module's own hook or method may rename keys, and then only torch can say which are missing.
    if strict and not any(map(_renames_keys, model.modules())):
        check_same_keys(type(model).__name__, own.keys() - saved.keys(), saved.keys() - own.keys())


def _renames_keys(module: nn.Module) -> bool:
    is_custom = type(module)._load_from_state_dict is not nn.Module._load_from_state_dict
    has_hooks = len(module._load_state_dict_pre_hooks) + len(module._load_state_dict_post_hooks) > len(
        _hook_ids(module)
    )
    return has_hooks or (is_custom and not isinstance(module, MoELayer | GroupedExperts))


def _hook_ids(module: nn.Module) -> list[int]:
    return [key for key, hook in module._load_state_dict_pre_hooks.items() if getattr(hook, "hook", None) is _translate]


def _translate(
    model: nn.Module,
    saved: dict[str, Any],
    prefix: str,
    metadata: dict[str, Any],
    *others: Any,
    is_dry_run: bool = False,
) -> None:
    """Rename or consume the tensors of `saved` that torch would not find a place for."""
    names, written = Names(model), Counter[tuple[AcceleratedBlock, str]]()
    for name in [name for name in saved if name.startswith(prefix) and name[len(prefix) :] not in names.tensors]:
        key, found = names.find(name[len(prefix) :])
        if key is not None:
            saved.setdefault(prefix + key, saved.pop(name))
        elif found is not None and saved[name].dtype in FLOATS:
            tensor = checked_for_block(name, found, saved.pop(name))
            if not is_dry_run:
                write_to_block(found, tensor)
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
        for key, tensor in parts.state().items() if complete else ():
            if any(keyword_for(key) == k or keyword_for(key) in _companions(k) for k in complete):
                saved.setdefault(own + key, tensor)
        if complete and not parts.expert_map.is_fixed:
            saved.setdefault(own + "slot_map.logical_ids", parts.expert_map.logical_ids)
        in_layer = {keyword_for(key): saved[own + key] for key in parts.borrowed_tensors() if own + key in saved}
        for stock in (each for part in block.weights.borrows for each in block.weights.lenders[part].stock.values()):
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
