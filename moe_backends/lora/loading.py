"""Reading an adapter, whatever its layout."""

import os
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch.nn.functional import pad

from moe_backends.base.checks import check_choice
from moe_backends.base.storage import user_path
from moe_backends.checkpoints.files import find_file, find_optional_file, locate
from moe_backends.lora.adapter import Adapter
from moe_backends.lora.algebra import broadcast, deduplicated, fused, split, trimmed, zeros
from moe_backends.lora.factors import Factors, LayerAdapter
from moe_backends.lora.formats.base_model import BaseModel, find_base, given_base
from moe_backends.lora.formats.block_reader import BlockFactors, BlockReader, StoredFactor
from moe_backends.lora.formats.config_reader import CONFIG_FILE, TENSOR_FILE, AdapterConfig, targets
from moe_backends.lora.formats.names import expert_name, other_factor, seems_routed
from moe_backends.lora.formats.non_experts import rank_axis


def load(
    adapter: str | os.PathLike[str], *, base: str | os.PathLike[str] | None = None, interleaved: bool | None = None
) -> Adapter:
    """Read an adapter from a folder or a hub id, onto the CPU. Its layout is detected from names and shapes.

    Args:
        base: The folder or hub id of the base model. It overrides the one that the adapter's config names.
        interleaved: Whether gate and up rows alternate in the base model's fused weights, as in gpt-oss. By default
            the base model decides. If that is unknown, False is assumed and the layers have `order_is_guessed` set.
    """
    check_choice("interleaved", interleaved, (True, False, None))
    if base is None:
        return read(adapter, None, interleaved)
    loaded = read(adapter, given_base(base), interleaved)
    return replace(loaded, source_config={**loaded.source_config, "base_model_name_or_path": os.fspath(base)})


def check_order(name: object, recorded: bool | None, base: BaseModel) -> None:
    """Raise if the adapter was read with an order of gate and up rows that is wrong for `base`."""
    if None not in (recorded, base.interleaved) and recorded != base.interleaved:
        raise ValueError(
            f"{name} was read with interleaved={recorded}, and {base.family} needs {base.interleaved}, so its gate "
            "and up may be mixed up; load or convert the original again with base= (--base)"
        )


def read(adapter: str | os.PathLike[str], given: BaseModel | None, interleaved: bool | None = None) -> Adapter:
    """Load an adapter. A `given` base model takes priority over the one that the adapter's config suggests."""
    location = locate(adapter)  # once, so that both files come from the same commit
    config = find_file(location, CONFIG_FILE)
    if user_path(adapter).is_file():
        raise ValueError(f"{adapter} is a file; name the folder that holds {CONFIG_FILE} and {TENSOR_FILE}")
    adapter_config, path = AdapterConfig(config), find_optional_file(location, TENSOR_FILE)
    if path is None:
        raise FileNotFoundError(f"{adapter} has no {TENSOR_FILE}; only safetensors files are read, never pickles")
    base, metadata = given or find_base(adapter_config.content), adapter_config.metadata
    if given and interleaved is None:
        check_order(adapter, metadata.interleaved, given)

    blocks: dict[int, BlockReader] = {}
    others, is_gpt_oss = {}, False
    for name, tensor in _read_tensors(path).items():
        if parsed := expert_name(name):
            block = blocks.setdefault(parsed.layer, BlockReader(parsed.block, adapter_config, base))
            block.add(StoredFactor(f"{path}: {name}", parsed, tensor))
            is_gpt_oss |= parsed.is_listed
        elif seems_routed(name):
            raise ValueError(
                f"{path}: {name} seems to be for routed experts, but its name fits no layout; "
                "a name must be like model.layers.0.mlp.experts.3.down_proj.lora_A.weight"
            )
        else:
            others[name] = tensor

    interleaved = _first_known(interleaved, metadata.interleaved, is_gpt_oss or base.interleaved)
    layers, layouts, roles = {}, [], set[str]()
    for number in sorted(blocks):
        block = blocks.pop(number)
        found = block.read()
        layouts.append(found.layout)
        roles |= found.factors.keys()
        layers[number] = _layer_adapter(block, _pad_to_base(block, found), interleaved)
    others, scales = _restore_others(others, adapter_config)
    gated = _first_known(metadata.gated, True if roles & {"gate", "gate_up"} else base.gated)
    layout = max(layouts, key=layouts.count, default=None)
    return Adapter(layers, others, interleaved, gated, scales, adapter_config.content, layout)


def _first_known(*values: bool | None) -> bool | None:
    return next((value for value in values if value is not None), None)


def _read_tensors(path: Path) -> dict[str, torch.Tensor]:
    try:
        with safe_open(path, "pt", "cpu") as file:
            names = file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names}  # copy them out of the memory-mapped file
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from error
    if not tensors:
        raise ValueError(f"{path} holds no tensors")
    return tensors


def _pad_to_base(block: BlockReader, found: BlockFactors) -> BlockFactors:
    """If the file skips experts, pad its factors with zeros to the base model's number of experts, if known."""
    count, (role, first) = block.base.num_logical_experts or 0, next(iter(found.factors.items()))
    hidden_size = first.b.shape[1] if role == "down" else first.a.shape[2]
    if count in (0, found.count) or hidden_size != block.base.hidden_size:
        return replace(found, skips_experts=False) if count == found.count else found
    if count < found.count or not found.skips_experts:
        last = max(block.modules, key=lambda key: key[1] or 0)
        next(iter(block.modules[last].values())).reject(
            f"is for a layer of {found.count} experts, and the base has {count}"
        )
    widths = (0, 0, 0, 0, 0, count - found.count)
    factors = {
        role: replace(each, a=pad(each.a, widths), b=pad(each.b, widths)) for role, each in found.factors.items()
    }
    return BlockFactors(found.layout, count, factors)


def _layer_adapter(block: BlockReader, found: BlockFactors, interleaved: bool | None) -> LayerAdapter:
    metadata, read = block.config.metadata, dict[str, Factors | None](found.factors)
    gate, up, pair = read.get("gate"), read.get("up"), read.pop("gate_up", None)
    was_guessed = metadata.order_is_guessed and bool(gate or up)
    if was_guessed and interleaved and (either := gate or up):  # undo a split that was made on a wrong guess
        pair = fused(gate or zeros(either, False), up or zeros(either, False), False)
    if pair:
        read["gate"], read["up"] = split(pair, bool(interleaved) and not metadata.is_concatenated)
    present = {role: factors for role, factors in read.items() if factors}
    # Drop the zeros that were written for ranks and projections that the layout required but the adapter lacked.
    present = {role: kept for role, factors in present.items() if (kept := trimmed(factors))} or present
    for role, factors in present.items():
        if original := metadata.originals.get(f"{block.name}.experts.{role}"):
            factors = Factors(factors.a, original.restore(factors.b, factors.scale), original.scale)
        present[role] = replace(factors, a=deduplicated(factors.a).contiguous(), b=deduplicated(factors.b).contiguous())
    gate, up = present.get("gate"), present.get("up")
    if gate and up and torch.equal(broadcast(gate.a, found.count), broadcast(up.a, found.count)):
        up = replace(up, a=gate.a)
    is_guessed = interleaved is None and (was_guessed or (pair is not None and not metadata.is_concatenated))
    return LayerAdapter(found.count, gate, up, present.get("down"), block.name, found.skips_experts, is_guessed)


def _restore_others(
    others: dict[str, torch.Tensor], adapter_config: AdapterConfig
) -> tuple[dict[str, torch.Tensor], dict[str, float]]:
    """Return the non-expert tensors as they were before any conversion, and each module's scale."""
    restored, scales = dict(others), {}
    for name, tensor in others.items():
        if not (factor := other_factor(name)):
            continue
        module, side = factor
        is_parameter = targets(adapter_config.content, "target_parameters", f"{module}.weight")
        scales[module] = scale = adapter_config.scale(f"{module}.weight" if is_parameter else module)
        if tensor.dim() < 2 or not tensor.numel() or not tensor.is_floating_point():
            raise ValueError(f"{adapter_config.path.with_name(TENSOR_FILE)}: {name} must be a matrix of floats")
        if original := adapter_config.metadata.originals.get(module):
            tensor = tensor.split(original.rank, rank_axis(side))[0].contiguous()
            restored[name] = original.restore(tensor, scale) if side == "B" else tensor
            scales[module] = original.scale
    return restored, scales
