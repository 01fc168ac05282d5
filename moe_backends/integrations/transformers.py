"""Importing this module lets transformers take `experts_implementation="moe_backends"`.

The experts run on the module's own tensors, read anew on each call: there is no second copy, and weights that
PEFT has just merged are seen.
"""

import functools
import math
import warnings
from dataclasses import astuple
from types import SimpleNamespace
from typing import Any

import torch
from transformers.integrations.moe import ExpertsInterface

from moe_backends.config import ACTIVATIONS, DTYPES, Activation
from moe_backends.functional import fused_experts
from moe_backends.modes import constants
from moe_backends.portable.activations import activate
from moe_backends.routes import SKIP

NAME = "moe_backends"

# Activation modules that compute the same however they were built, so that the class alone tells.
_PLAIN_MODULES = (
    "SiLU", "SiLUActivation", "GELUActivation", "GELUTanh", "NewGELUActivation", "FastGELUActivation",
    "ReLUSquaredActivation",
)  # fmt: skip


def experts_forward(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """The weighted sum over the routed experts of a transformers experts module."""
    first = "gate_up_proj" if module.has_gate else "up_proj"
    gate_up, down = getattr(module, first), module.down_proj
    interleaved = module.has_gate and not module.is_concatenated
    activation = _activation(module, interleaved)
    if activation is None:
        return type(module).forward.__wrapped__(module, hidden_states, top_k_index, top_k_weights)
    if module.is_transposed:
        gate_up, down = gate_up.mT, down.mT
    if getattr(module, "_is_expert_parallel", True):  # ids past the local experts belong to other ranks
        top_k_index = top_k_index.masked_fill(top_k_index >= down.shape[0], SKIP)
    output = fused_experts(
        hidden_states.to(down.dtype),
        gate_up,
        down,
        top_k_index,
        top_k_weights,
        activation=activation,
        gate_up_bias=getattr(module, f"{first}_bias") if module.has_bias else None,
        down_bias=module.down_proj_bias if module.has_bias else None,
        interleaved=interleaved,
    )
    return output.to(hidden_states.dtype)


def _activation(module: Any, interleaved: bool) -> str | Activation | None:
    """Ours that computes what the module's does; None if the module must run itself.

    Only constants reach `_fields`, so `torch.compile` guards on everything that the answer depends on.
    """
    obstacle = None
    if getattr(module, "has_post_expert_norm", False):
        obstacle = "a norm after each expert"
    elif module.down_proj.dtype not in DTYPES:
        obstacle = "weights of this dtype"
    elif "_apply_gate" in module.__dict__:
        obstacle = "a replaced gate"
    act_fn = getattr(module, "act_fn", None)
    act_fn = type(act_fn) if isinstance(act_fn, torch.nn.Module) else act_fn
    limit = getattr(module, "limit", None) or getattr(module, "swiglu_limit", None)
    alpha = getattr(module, "alpha", None) or getattr(module, "swiglu_alpha", None)
    limit = None if limit == math.inf else limit
    fields = _fields(type(module), obstacle, act_fn, module.has_gate, interleaved, *constants(limit, alpha))
    return None if fields is None else fields[0] if fields[1] is None else Activation(*fields)


@torch.compiler.assume_constant_result
def _fields(*description: Any) -> tuple[Any, ...] | None:
    return _fields_once(*description)


@functools.cache
def _fields_once(kind: type, obstacle: str | None, *gate: Any) -> tuple[Any, ...] | None:
    if obstacle is None and (found := _recognize(kind, *gate)) is not None:
        return astuple(found)
    message = f"moe_backends cannot express {obstacle or 'the activation'} in {kind.__name__}"
    warnings.warn(f"{message}, which therefore runs on transformers' eager experts", RuntimeWarning, stacklevel=2)
    return None


def _recognize(
    kind: Any, act_fn: Any, gated: bool, interleaved: bool, limit: float | None, alpha: float | None
) -> Activation | None:
    """A family's gate is arbitrary code, so compare its values with each of ours, far beyond any clamp."""
    if isinstance(act_fn, type):
        act_fn = act_fn() if act_fn.__name__ in _PLAIN_MODULES else None
    stand_in = SimpleNamespace(act_fn=act_fn, limit=limit, swiglu_limit=limit, alpha=alpha, swiglu_alpha=alpha)
    magnitudes = torch.logspace(-2, 4, 49, dtype=torch.float32, device="cpu")
    gate, up = torch.meshgrid([torch.cat([-magnitudes, magnitudes])] * 2, indexing="ij")
    projected = torch.stack([gate, up], 2 if interleaved else 1).flatten(1) if gated else gate
    try:
        theirs = kind._apply_gate(stand_in, projected.clone()) if gated else act_fn(projected.clone())
    except (AttributeError, TypeError):  # it depends on more than the stand-in has
        return None
    tolerance = 1e-5 * (1 + gate.abs()) * (1 + (up if gated else gate).abs())

    for name, parameters in ACTIVATIONS.items():
        if "limit" in parameters and limit is None:
            continue
        ours = Activation(name, limit if "limit" in parameters else None, alpha if "alpha" in parameters else None)
        if (ours.parts == 2) == gated and ((activate(ours, projected, interleaved) - theirs).abs() <= tolerance).all():
            return ours
    return None


ExpertsInterface.register(NAME, experts_forward)
