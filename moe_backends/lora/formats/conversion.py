"""Converting an adapter's factors to the form that a layout needs, or raising with the reason that they cannot be."""

import math
import statistics
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from moe_backends.lora.algebra import deduplicated, fused, padded, rescaled, zeros
from moe_backends.lora.factors import AdapterData, Factors, LayerAdapter
from moe_backends.lora.formats import non_experts
from moe_backends.lora.formats.base_model import BaseModel, find_base
from moe_backends.lora.formats.config_reader import targets
from moe_backends.lora.formats.metadata import Metadata, Original
from moe_backends.lora.formats.names import PROJ_NAMES, W_NAMES, full_block, other_factor
from moe_backends.lora.layouts import Layout

_W_NAME_FAMILIES = ("mixtral", "minimax", "minimax_m2", "phimoe", "lfm2_moe")


@dataclass(frozen=True)
class ConvertedLayer:
    """One layer, ready to write. `factors` and `module_names` are keyed by role, such as "gate_up" or "down"."""

    number: int
    block: str
    count: int
    factors: dict[str, Factors]
    module_names: Mapping[str, str]
    is_partial: bool


@dataclass(frozen=True)
class ConvertedAdapter:
    """An adapter that is ready to write. `other_modules` gives the rank and scale of each non-expert module."""

    layout: Layout
    uniform: bool
    layers: list[ConvertedLayer]
    others: dict[str, torch.Tensor]
    other_modules: dict[str, tuple[int, float]]
    metadata: Metadata
    base: BaseModel
    source_config: Mapping[str, Any]


def unshared_outer(layer: LayerAdapter) -> str | None:
    """Name the first outer factor (gate's A, up's A or down's B) that differs between experts, or return None."""
    for role, factors in layer.projections.items():
        if len(deduplicated(factors.b if role == "down" else factors.a)) > 1:
            return f"lora_{'B' if role == 'down' else 'A'} of {role}"
    return None


def convert(adapter: AdapterData, layout: Layout, uniform: bool) -> ConvertedAdapter:
    if not adapter.layers:
        raise ValueError("the adapter has no factors for routed experts, so it has no layout to change")
    uniform = uniform or not layout.is_read_by_peft
    base, given = find_base(adapter.source_config), adapter.layers.values()
    gated = True if any(layer.gate for layer in given) else adapter.gated
    common_scale = statistics.mode([f.scale for layer in given for f in layer.projections.values() if f.scale] or [1.0])
    layers = []
    for number, layer in adapter.layers.items():
        block = full_block(number, layer.name)
        _check(layer, block, layout, gated)
        need_all = uniform or (layout is Layout.PER_EXPERT and bool(layer.gate or layer.up))
        factors = _with_missing_projections(layer, gated, need_all)
        if uniform:
            factors = {role: rescaled(each, common_scale) for role, each in factors.items()}
        if "gate" in factors and layout.fuses_gate_and_up:
            interleaved = bool(adapter.interleaved) and not layer.order_is_guessed
            factors = {"gate_up": fused(factors.pop("gate"), factors.pop("up"), interleaved), **factors}
        elif "gate" in factors:  # PEFT fuses gate and up on loading, so they need the same alpha
            scale = factors["gate"].scale or common_scale
            factors |= {role: rescaled(factors[role], scale) for role in ("gate", "up")}
        module_names = _module_names(layout, block, base, adapter.source_config)
        layers.append(ConvertedLayer(number, block, layer.num_logical_experts, factors, module_names, layer.is_partial))

    other_modules = {
        name: (rank, adapter.other_scales.get(name, common_scale))
        for name, rank in non_experts.ranks(adapter.others).items()
    }
    converted = ConvertedAdapter(
        layout, uniform, layers, adapter.others, other_modules, Metadata(), base, adapter.source_config
    )
    expert_scales = {each.scale for layer in layers for each in layer.factors.values()}
    if uniform:
        converted = _with_one_rank(converted, common_scale)
    elif len(expert_scales | {scale for _, scale in other_modules.values()}) > 1:
        _warn(
            "the modules differ in scale, which alpha_pattern records; for an engine that reads only r and "
            "lora_alpha, pass uniform=True (--uniform)"
        )
    originals = _originals(adapter, other_modules, converted)
    partial = [layer.block for layer in layers if layer.is_partial]
    metadata = replace(_order_metadata(adapter, converted), gated=gated, originals=originals, partial_blocks=partial)
    return replace(converted, metadata=metadata)


def _check(layer: LayerAdapter, block: str, layout: Layout, gated: bool | None) -> None:
    sizes = {
        (each.b.shape[1], each.a.shape[2]) if role == "down" else (each.a.shape[2], each.b.shape[1])
        for role, each in layer.projections.items()
    }
    if len(sizes) > 1:
        raise ValueError(f"{block}: the projections disagree on the hidden and intermediate sizes: {sorted(sizes)}")
    for role, each in layer.projections.items():
        if not (math.isfinite(each.scale) and each.a.isfinite().all() and each.b.isfinite().all()):
            raise ValueError(f"{block}: the factors of {role} hold NaN or infinite values")
    if layer.is_partial and layout is not Layout.PER_EXPERT:
        raise ValueError(
            f"{block}: the adapter skips experts, and the {layout} layout needs the total number of experts; "
            "load it with base= (--base)"
        )
    if layout is Layout.MOE_SHARED_LORAS and not gated and (layer.up or gated is False):
        raise ValueError(
            f"{block}: the experts are ungated, or have no factors for a gate, so there is no w1/w3 pair for the "
            f"{layout} layout (moe_shared_loras); use {Layout.PER_EXPERT} or {Layout.SHARED_OUTER}"
        )
    if layout.shares_outer and (factor := unshared_outer(layer)):
        raise ValueError(
            f"{block}: {factor} differs between experts, and the {layout} layout needs it to be shared; "
            f"use {Layout.PER_EXPERT}, {Layout.FUSED} or {Layout.STACKED_3D}"
        )


def _with_missing_projections(layer: LayerAdapter, gated: bool | None, need_all: bool) -> dict[str, Factors]:
    """Add zero factors for the projections that a reader requires but the layer lacks.

    vLLM requires every projection. PEFT requires gate and up together, and with them down in the per-expert layout.
    """
    given = layer.projections
    first, like = next(iter(given.items()))
    inner = ["gate", "up"] if gated or (gated is None and not layer.up) else ["up"]
    roles = inner * (need_all or first != "down") + ["down"] * (need_all or "down" in given)
    return {role: given.get(role) or zeros(like, (role == "down") != (first == "down")) for role in roles}


def _module_names(layout: Layout, block: str, base: BaseModel, source: Mapping[str, Any]) -> Mapping[str, str]:
    if layout.fuses_gate_and_up:
        return PROJ_NAMES
    uses_w_names = base.family in _W_NAME_FAMILIES
    if base.family is None:
        named = any(targets(source, "target_modules", leaf) for leaf in W_NAMES.values())
        uses_w_names = block.endswith("block_sparse_moe") or named
    return W_NAMES if uses_w_names or layout is Layout.MOE_SHARED_LORAS else PROJ_NAMES


def _with_one_rank(converted: ConvertedAdapter, scale: float) -> ConvertedAdapter:
    """Pad every module to the largest rank, and rescale the non-expert modules to `scale`."""
    other_modules = converted.other_modules
    rank = max(
        [f.rank for layer in converted.layers for f in layer.factors.values()] + [r for r, _ in other_modules.values()]
    )
    layers = [
        replace(layer, factors={role: padded(each, rank) for role, each in layer.factors.items()})
        for layer in converted.layers
    ]
    tensors = dict(converted.others)
    for name, tensor in tensors.items():
        if (factor := other_factor(name)) and other_modules[factor[0]] != (rank, scale):
            tensors[name] = non_experts.adjusted(tensor, factor[1], rank, other_modules[factor[0]][1] / scale)
    return replace(converted, layers=layers, others=tensors, other_modules=dict.fromkeys(other_modules, (rank, scale)))


def _order_metadata(adapter: AdapterData, converted: ConvertedAdapter) -> Metadata:
    """Return the metadata that records the order of gate and up rows. Warn if that order is uncertain."""
    remedy = "name the base with base= (--base), or pass interleaved=True for gpt-oss's row order, else False"
    if any(layer.order_is_guessed for layer in adapter.layers.values()):
        if not converted.layout.fuses_gate_and_up:
            _warn(f"gate and up were split on the guess that their rows are not interleaved; {remedy}")
        return Metadata(order_is_guessed=not converted.layout.fuses_gate_and_up)
    if adapter.interleaved is None and any("gate_up" in layer.factors for layer in converted.layers):
        _warn(f"the adapter's base is unknown, so gate and up are fused without interleaving their rows; {remedy}")
        return Metadata(is_concatenated=True)
    return Metadata(adapter.interleaved)


def _originals(
    adapter: AdapterData, other_modules: Mapping[str, tuple[int, float]], converted: ConvertedAdapter
) -> dict[str, Original]:
    """Record each module that the conversion changed, so that loading can restore it exactly."""
    originals = {}
    for layer in converted.layers:
        for role, before in adapter.layers[layer.number].projections.items():
            after = layer.factors.get(role) or layer.factors["gate_up"]
            if (after.scale, after.b.dtype) != (before.scale, before.b.dtype):
                originals[f"{layer.block}.experts.{role}"] = Original.of(before.rank, before.scale, before.b)
    for name, tensor in adapter.others.items():
        module, side = other_factor(name) or ("", "")
        if side == "B" and other_modules[module] != converted.other_modules[module]:
            originals[module] = Original.of(*other_modules[module], tensor)
    return originals


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=4)
