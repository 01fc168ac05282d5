"""The logical tensors that a layer loads, and the checks that they pass before anything is written."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from moe_backends.base.checks import FLOATS, check_shape, check_tensor
from moe_backends.config import Activation, MoEConfig
from moe_backends.quantization.formats import Quantization

ROUTED = ("gate_up", "down", "gate_up_bias", "down_bias", "gate_up_input_scale", "down_input_scale")
SHARED = {f"shared_{name}": name for name in ROUTED}  # a keyword of `load_weights` to the tensor's name in the expert
LATENT = ("latent_in", "latent_out", "latent_norm")
EXPERT_TENSORS = (*ROUTED, *SHARED, *LATENT, "shared_expert_gate")  # needed even by a call that is given its routes


class Expected(NamedTuple):
    shape: tuple[int, ...]
    meaning: str


_ENABLED_BY = {
    "gate_up_bias": "expert_bias=True",
    "down_bias": "expert_bias=True",
    "router_bias": "RouterConfig(logit_bias=True)",
    "selection_bias": "RouterConfig(selection_bias=True)",
    "shared_gate_up": "shared_intermediate_size",
    "shared_down": "shared_intermediate_size",
    "shared_expert_gate": "shared_expert_gate=True",
    "latent_in": "latent_size",
    "latent_out": "latent_size",
    "latent_norm": "latent_norm_eps",
    **{
        f"{name}_input_scale": 'Quantization("w8a8-fp8", static_activations=True), or the same for "w4a4-nvfp4"'
        for name in ("gate_up", "down", "shared_gate_up", "shared_down")
    },
}


def expected_tensors(config: MoEConfig) -> dict[str, Expected]:
    """Return the shape of every tensor that a layer of `config` loads, by its keyword in `MoELayer.load_weights`."""
    experts, hidden, inner = config.num_logical_experts, config.hidden_size, config.intermediate_size
    columns, shared = config.counts.num_router_columns, config.shared_intermediate_size
    parts = Activation.of(config.activation).parts
    twice = "2 * " if parts == 2 else ""
    outer, width = config.expert_hidden_size, "latent" if config.latent_size else "hidden"
    tensors = {
        "gate_up": Expected((experts, parts * inner, outer), f"[logical experts, {twice}intermediate, {width}]"),
        "down": Expected((experts, outer, inner), f"[logical experts, {width}, intermediate]"),
        "router": Expected((columns, hidden), "[logical + zero experts, hidden]"),
    }
    if config.expert_bias:
        tensors["gate_up_bias"] = Expected((experts, parts * inner), f"[logical experts, {twice}intermediate]")
        tensors["down_bias"] = Expected((experts, outer), f"[logical experts, {width}]")
    if config.router.logit_bias:
        tensors["router_bias"] = Expected((columns,), "[logical + zero experts]")
    if config.router.selection_bias:
        tensors["selection_bias"] = Expected((columns,), "[logical + zero experts]")
    if shared:
        parts = config.activations[1].parts
        twice = "2 * " if parts == 2 else ""
        tensors["shared_gate_up"] = Expected((parts * shared, hidden), f"[{twice}shared intermediate, hidden]")
        tensors["shared_down"] = Expected((hidden, shared), "[hidden, shared intermediate]")
    if config.shared_expert_gate:
        tensors["shared_expert_gate"] = Expected((1, hidden), "[1, hidden]")
    if config.latent_size:
        tensors["latent_in"] = Expected((outer, hidden), "[latent, hidden]")
        tensors["latent_out"] = Expected((hidden, outer), "[hidden, latent]")
    if config.latent_norm_eps:
        tensors["latent_norm"] = Expected((outer,), "[latent]")
    for prefix, count, quantization in zip(("", "shared_"), (experts, 1), config.quantizations, strict=True):
        if quantization and quantization.static_activations and f"{prefix}down" in tensors:
            tensors |= {f"{prefix}{name}_input_scale": Expected((count,), "[experts]") for name in ("gate_up", "down")}
    return tensors


def check_tensors(config: MoEConfig, tensors: Mapping[str, torch.Tensor]) -> None:
    expected = expected_tensors(config)
    for name, tensor in tensors.items():
        if name not in expected and name not in _ENABLED_BY:
            raise TypeError(f"load_weights has no keyword {name}; this layer takes {', '.join(expected)}")
        if name not in expected:
            raise ValueError(f"{name} was given, but this config does not use it; set {_ENABLED_BY[name]}")
        check_tensor(name, tensor, FLOATS)
        check_shape(name, tensor, *expected[name])
        if tensor.is_meta:
            raise ValueError(f"{name} is on the meta device and has no values")
        check_values(config, name, tensor)


def check_values(config: MoEConfig, keyword: str, tensor: torch.Tensor, name: str | None = None) -> None:
    """Check the values of all or part of a dense tensor. An error calls it `name`, by default its `keyword`."""
    if keyword.endswith("_input_scale"):
        check_scales(name or keyword, tensor, is_positive=True)
    elif keyword.endswith(("gate_up", "down")):
        check_weight(name or keyword, tensor, config.dtype, config.quantizations[keyword.startswith("shared")])
    else:
        check_weight(name or keyword, tensor, config.dtype if keyword in (*ROUTED, *LATENT) else torch.float32)


def check_weight(name: str, weight: torch.Tensor, dtype: torch.dtype, quantization: Quantization | None = None) -> None:
    """Raise unless `weight` is finite, and stays so when it is quantized, or else cast to `dtype`."""
    weight = weight.detach()
    if not weight.is_contiguous():  # `aminmax` would copy it
        low, high = float(weight.amin()), float(weight.amax())
    else:
        low, high = map(float, weight.aminmax())
    if not (math.isfinite(low) and math.isfinite(high)):
        raise ValueError(f"{name} holds NaN or infinity, so it is damaged")
    limit = torch.finfo(quantization.scale_dtype or dtype if quantization else dtype).max
    if not -limit <= low <= high <= limit:
        raise ValueError(
            f"{name} ranges from {low} to {high}, which {quantization.name if quantization else dtype} cannot represent"
        )


def check_scales(name: str, scales: torch.Tensor, is_positive: bool = False) -> None:
    """Check scales in a floating-point dtype, or in uint8 for the bytes of e8m0."""
    if not (scales != 255 if scales.dtype == torch.uint8 else scales.float().isfinite()).all():
        raise ValueError(f"{name} holds a scale that is not finite")
    if is_positive and not (scales.float() > 0).all():
        raise ValueError(f"{name} must be positive")
