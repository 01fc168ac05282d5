"""Reading an adapter, whatever its layout."""

import os
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch.nn.functional import pad

from moe_backends.base.checks import check_choice
from moe_backends.checkpoints.files import find_file, find_optional_file
from moe_backends.lora.adapter import Adapter
from moe_backends.lora.algebra import fused, once, repeated, split, trimmed, zeros
from moe_backends.lora.factors import Factors, LayerAdapter
from moe_backends.lora.formats.base_model import BaseModel, find_base, given_base
from moe_backends.lora.formats.block_reader import Block, Found, Stored
from moe_backends.lora.formats.config_reader import CONFIG_FILE, TENSOR_FILE, Settings, targets
from moe_backends.lora.formats.names import expert_name, other_factor, seems_routed
from moe_backends.lora.formats.non_experts import rank_axis


def load(
    adapter: str | os.PathLike[str], *, base: str | os.PathLike[str] | None = None, interleaved: bool | None = None
) -> Adapter:
    """Read an adapter from a folder or a hub id, onto the CPU. Its layout is found from the names and shapes.

    Args:
        base: The folder or hub id of the model that it is for, in place of the one that its config names.
        interleaved: Whether gate and up take turns in the base's fused rows, as in gpt-oss. By default it is what
            is known of the base; failing that they are taken not to, and `order_is_guessed`.
    """
    check_choice("interleaved", interleaved, (True, False, None))
    if base is None:
        return read(adapter, None, interleaved)
    loaded = read(adapter, given_base(base), interleaved)
    return replace(loaded, source_config={**loaded.source_config, "base_model_name_or_path": os.fspath(base)})


def check_order(name: object, recorded: bool | None, base: BaseModel) -> None:
    if None not in (recorded, base.interleaved) and recorded != base.interleaved:
        raise ValueError(
            f"{name} was read with interleaved={recorded}, and {base.family} needs {base.interleaved}, so its gate "
            "and up may be mixed up; load or convert the original again with base= (--base)"
        )


def read(adapter: str | os.PathLike[str], given: BaseModel | None, interleaved: bool | None = None) -> Adapter:
    """What is `given` of the base is certain, and beats what the adapter's config suggests."""
    config = find_file(adapter, CONFIG_FILE)
    if Path(adapter).expanduser().is_file():
        raise ValueError(f"{adapter} is a file; name the folder that holds {CONFIG_FILE} and {TENSOR_FILE}")
    settings, path = Settings(config), find_optional_file(adapter, TENSOR_FILE)
    if path is None:
        raise FileNotFoundError(f"{adapter} has no {TENSOR_FILE}; only safetensors files are read, never pickles")
    base, notes = given or find_base(settings.content), settings.notes
    if given and interleaved is None:
        check_order(adapter, notes.interleaved, given)
    interleaved = _first_known(interleaved, notes.interleaved, base.interleaved)

    blocks: dict[int, Block] = {}
    others = {}
    for name, tensor in _read_tensors(path).items():
        if parsed := expert_name(name):
            block = blocks.setdefault(parsed.layer, Block(parsed.block, settings, base))
            block.add(Stored(f"{path}: {name}", parsed, tensor))
        elif seems_routed(name):
            raise ValueError(
                f"{path}: {name} seems to be for routed experts, but no layout has a place for it; "
                "a name must be like model.layers.0.mlp.experts.3.down_proj.lora_A.weight"
            )
        else:
            others[name] = tensor

    layers, layouts, roles = {}, [], set[str]()
    for number in sorted(blocks):
        block = blocks.pop(number)
        found = block.read()
        layouts.append(found.layout)
        roles |= found.factors.keys()
        layers[number] = _layer(block, _completed(block, found), interleaved)
    others, scales = _restore_others(others, settings)
    gated = _first_known(notes.gated, True if roles & {"gate", "gate_up"} else base.gated)
    layout = max(layouts, key=layouts.count, default=None)
    return Adapter(layers, others, interleaved, gated, scales, settings.content, layout)


def _first_known(*facts: bool | None) -> bool | None:
    return next((fact for fact in facts if fact is not None), None)


def _read_tensors(path: Path) -> dict[str, torch.Tensor]:
    try:
        with safe_open(path, "pt", "cpu") as file:
            names = file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names}  # or they would follow the file
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from error
    if not tensors:
        raise ValueError(f"{path} holds no tensors")
    return tensors


def _completed(block: Block, found: Found) -> Found:
    """A file that skips experts is filled up to the base's number, if that is known."""
    count, (role, first) = block.base.num_logical_experts or 0, next(iter(found.factors.items()))
    hidden_size = first.b.shape[1] if role == "down" else first.a.shape[2]
    if count in (0, found.count) or hidden_size != block.base.hidden_size:
        return replace(found, skips_experts=False) if count == found.count else found
    if count < found.count or not found.skips_experts:
        last = max(block.modules, key=lambda key: key[1] or 0)
        next(iter(block.modules[last].values())).refuse(
            f"is for a layer of {found.count} experts, and the base has {count}"
        )
    widths = (0, 0, 0, 0, 0, count - found.count)
    factors = {
        role: replace(each, a=pad(each.a, widths), b=pad(each.b, widths)) for role, each in found.factors.items()
    }
    return Found(found.layout, count, factors)


def _layer(block: Block, found: Found, interleaved: bool | None) -> LayerAdapter:
    notes, read = block.settings.notes, dict[str, Factors | None](found.factors)
    gate, up, pair = read.get("gate"), read.get("up"), read.pop("gate_up", None)
    was_guessed = notes.order_is_guessed and bool(gate or up)
    if was_guessed and interleaved and (either := gate or up):  # a wrong guess is undone
        pair = fused(gate or zeros(either, False), up or zeros(either, False), False)
    if pair:
        read["gate"], read["up"] = split(pair, bool(interleaved) and not notes.is_concatenated)
    present = {role: factors for role, factors in read.items() if factors}
    # Zeros stand in for the ranks and projections that a layout needs and the adapter has not.
    present = {role: kept for role, factors in present.items() if (kept := trimmed(factors))} or present
    for role, factors in present.items():
        if original := notes.originals.get(f"{block.name}.experts.{role}"):
            factors = Factors(factors.a, original.restore(factors.b, factors.scale), original.scale)
        present[role] = replace(factors, a=once(factors.a).contiguous(), b=once(factors.b).contiguous())
    gate, up = present.get("gate"), present.get("up")
    if gate and up and torch.equal(repeated(gate.a, found.count), repeated(up.a, found.count)):
        up = replace(up, a=gate.a)
    is_guessed = interleaved is None and (was_guessed or (pair is not None and not notes.is_concatenated))
    return LayerAdapter(found.count, gate, up, present.get("down"), block.name, found.skips_experts, is_guessed)


def _restore_others(
    others: dict[str, torch.Tensor], settings: Settings
) -> tuple[dict[str, torch.Tensor], dict[str, float]]:
    """The tensors as they were before any conversion, and each module's scale."""
    restored, scales = dict(others), {}
    for name, tensor in others.items():
        if not (factor := other_factor(name)):
            continue
        module, side = factor
        is_parameter = targets(settings.content, "target_parameters", f"{module}.weight")
        scales[module] = scale = settings.scale(f"{module}.weight" if is_parameter else module)
        if tensor.dim() < 2 or not tensor.numel() or not tensor.is_floating_point():
            raise ValueError(f"{settings.path.with_name(TENSOR_FILE)}: {name} must be a matrix of floats")
        if original := settings.notes.originals.get(module):
            tensor = tensor.split(original.rank, rank_axis(side))[0].contiguous()
            restored[name] = original.restore(tensor, scale) if side == "B" else tensor
            scales[module] = original.scale
    return restored, scales
