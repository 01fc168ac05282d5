"""Bringing an adapter's factors into the form that a layout can hold, or saying why it cannot."""

import math
import statistics
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from moe_backends.lora.algebra import fused, once, padded, rescaled, zeros
from moe_backends.lora.factors import AdapterData, Factors, LayerAdapter
from moe_backends.lora.formats import non_experts
from moe_backends.lora.formats.base_model import BaseModel, find_base
from moe_backends.lora.formats.config_reader import targets
from moe_backends.lora.formats.metadata import Notes, Original
from moe_backends.lora.formats.names import NUMBERED, WORDED, full_block, other_factor
from moe_backends.lora.layouts import Layout

_NUMBERING_FAMILIES = ("mixtral", "minimax", "minimax_m2", "phimoe", "lfm2_moe")


@dataclass(frozen=True)
class ArrangedLayer:
    """`factors` are by role, and `leaves` gives each role's name in the file."""

    number: int
    block: str
    count: int
    factors: dict[str, Factors]
    leaves: Mapping[str, str]
    is_partial: bool


@dataclass(frozen=True)
class Arranged:
    """`other_modules` gives each one's rank and scale."""

    layout: Layout
    uniform: bool
    layers: list[ArrangedLayer]
    others: dict[str, torch.Tensor]
    other_modules: dict[str, tuple[int, float]]
    notes: Notes
    base: BaseModel
    source_config: Mapping[str, Any]


def unshared_outer(layer: LayerAdapter) -> str | None:
    """The first of gate's A, up's A and down's B that differs between experts."""
    for role, factors in layer.projections.items():
        if len(once(factors.b if role == "down" else factors.a)) > 1:
            return f"lora_{'B' if role == 'down' else 'A'} of {role}"
    return None


def arrange(adapter: AdapterData, layout: Layout, uniform: bool) -> Arranged:
    if not adapter.layers:
        raise ValueError("the adapter has no factors for routed experts, so it has no layout to change")
    uniform = uniform or not layout.is_read_by_peft
    base, given = find_base(adapter.source_config), adapter.layers.values()
    gated = True if any(layer.gate for layer in given) else adapter.gated
    usual = statistics.mode([f.scale for layer in given for f in layer.projections.values() if f.scale] or [1.0])
    layers = []
    for number, layer in adapter.layers.items():
        block = full_block(number, layer.name)
        _check(layer, block, layout, gated)
        factors = _filled(layer, gated, uniform or (layout is Layout.PER_EXPERT and bool(layer.gate or layer.up)))
        if uniform:
            factors = {role: rescaled(each, usual) for role, each in factors.items()}
        if "gate" in factors and layout.fuses_gate_and_up:
            interleaved = bool(adapter.interleaved) and not layer.order_is_guessed
            factors = {"gate_up": fused(factors.pop("gate"), factors.pop("up"), interleaved), **factors}
        elif "gate" in factors:  # PEFT fuses them as it loads, under one alpha
            scale = factors["gate"].scale or usual
            factors |= {role: rescaled(factors[role], scale) for role in ("gate", "up")}
        leaves = _leaves(layout, block, base, adapter.source_config)
        layers.append(ArrangedLayer(number, block, layer.num_logical_experts, factors, leaves, layer.is_partial))

    own = {
        name: (rank, adapter.other_scales.get(name, usual)) for name, rank in non_experts.ranks(adapter.others).items()
    }
    arranged = Arranged(layout, uniform, layers, adapter.others, own, Notes(), base, adapter.source_config)
    if uniform:
        arranged = _with_one_rank(arranged, usual)
    elif len({f.scale for layer in layers for f in layer.factors.values()} | {s for _, s in own.values()}) > 1:
        _warn(
            "the modules differ in scale, which alpha_pattern records; for an engine that reads only r and "
            "lora_alpha, pass uniform=True (--uniform)"
        )
    originals, partial = _originals(adapter, own, arranged), [layer.block for layer in layers if layer.is_partial]
    notes = replace(_order(adapter, arranged), gated=gated, originals=originals, partial_blocks=partial)
    return replace(arranged, notes=notes)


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
            f"{block}: the adapter skips experts, and the {layout} layout needs their number; "
            "load it with base= (--base)"
        )
    if layout is Layout.MOE_SHARED_LORAS and not gated and (layer.up or gated is False):
        raise ValueError(
            f"{block}: the experts are ungated, or have no factors for a gate, so there is no w1/w3 pair for the "
            f"{layout} layout (moe_shared_loras); use {Layout.PER_EXPERT} or {Layout.SHARED_OUTER}"
        )
    if layout.shares_outer and (factor := unshared_outer(layer)):
        raise ValueError(
            f"{block}: {factor} differs between experts, and the {layout} layout holds one shared by all; "
            f"use {Layout.PER_EXPERT}, {Layout.FUSED} or {Layout.STACKED_3D}"
        )


def _filled(layer: LayerAdapter, gated: bool | None, everything: bool) -> dict[str, Factors]:
    """Zeros for the missing: vLLM needs every projection, and PEFT gate and up together, by expert with down too."""
    given = layer.projections
    first, like = next(iter(given.items()))
    inner = ["gate", "up"] if gated or (gated is None and not layer.up) else ["up"]
    roles = inner * (everything or first != "down") + ["down"] * (everything or "down" in given)
    return {role: given.get(role) or zeros(like, (role == "down") != (first == "down")) for role in roles}


def _leaves(layout: Layout, block: str, base: BaseModel, source: Mapping[str, Any]) -> Mapping[str, str]:
    if layout.fuses_gate_and_up:
        return WORDED
    is_numbered = base.family in _NUMBERING_FAMILIES
    if base.family is None:
        named = any(targets(source, "target_modules", leaf) for leaf in NUMBERED.values())
        is_numbered = block.endswith("block_sparse_moe") or named
    return NUMBERED if is_numbered or layout is Layout.MOE_SHARED_LORAS else WORDED


def _with_one_rank(arranged: Arranged, scale: float) -> Arranged:
    own = arranged.other_modules
    rank = max([f.rank for layer in arranged.layers for f in layer.factors.values()] + [r for r, _ in own.values()])
    layers = [
        replace(layer, factors={role: padded(each, rank) for role, each in layer.factors.items()})
        for layer in arranged.layers
    ]
    tensors = dict(arranged.others)
    for name, tensor in tensors.items():
        if (factor := other_factor(name)) and own[factor[0]] != (rank, scale):
            tensors[name] = non_experts.adjusted(tensor, factor[1], rank, own[factor[0]][1] / scale)
    return replace(arranged, layers=layers, others=tensors, other_modules=dict.fromkeys(own, (rank, scale)))


def _order(adapter: AdapterData, arranged: Arranged) -> Notes:
    """What the file will say of the order of gate and up."""
    cure = "name the base with base= (--base), or say interleaved=True for one like gpt-oss and False for others"
    if any(layer.order_is_guessed for layer in adapter.layers.values()):
        if not arranged.layout.fuses_gate_and_up:
            _warn(f"gate and up were split on the guess that their rows are not interleaved; {cure}")
        return Notes(order_is_guessed=not arranged.layout.fuses_gate_and_up)
    if adapter.interleaved is None and any("gate_up" in layer.factors for layer in arranged.layers):
        _warn(f"the adapter's base is unknown, so gate and up are fused without interleaving their rows; {cure}")
        return Notes(is_concatenated=True)
    return Notes(adapter.interleaved)


def _originals(adapter: AdapterData, own: Mapping[str, tuple[int, float]], arranged: Arranged) -> dict[str, Original]:
    originals = {}
    for layer in arranged.layers:
        for role, before in adapter.layers[layer.number].projections.items():
            after = layer.factors.get(role) or layer.factors["gate_up"]
            if (after.scale, after.b.dtype) != (before.scale, before.b.dtype):
                originals[f"{layer.block}.experts.{role}"] = Original.of(before.rank, before.scale, before.b)
    for name, tensor in adapter.others.items():
        module, side = other_factor(name) or ("", "")
        if side == "B" and own[module] != arranged.other_modules[module]:
            originals[module] = Original.of(*own[module], tensor)
    return originals


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=4)
