"""Finding which of our activations an experts module has."""

import functools
import math
from dataclasses import astuple
from types import SimpleNamespace
from typing import Any

import torch

from moe_backends.base.modes import constants
from moe_backends.config import ACTIVATIONS, DTYPES, Activation
from moe_backends.portable.activations import activate

# Activation modules that compute the same however they were built, so that the class alone tells.
_PLAIN_MODULES = (
    "SiLU", "SiLUActivation", "GELUActivation", "GELUTanh", "NewGELUActivation", "FastGELUActivation",
    "ReLUSquaredActivation",
)  # fmt: skip


def has_hook(module: object) -> bool:
    """Whether it is an experts module that lets another package run it."""
    return hasattr(module, "has_gate") and hasattr(module, "down_proj")


def is_interleaved(module: Any) -> bool:
    return module.has_gate and not module.is_concatenated


def activation_of(module: Any) -> tuple[str | Activation | None, str]:
    """Ours that computes what the module's does, or None and what stands in the way.

    Only constants reach `_fields`, so `torch.compile` guards on everything that the answer depends on.
    """
    if getattr(module, "has_post_expert_norm", False):
        return None, "a norm after each expert"
    if module.down_proj.dtype not in DTYPES:
        return None, "weights of this dtype"
    if "_apply_gate" in module.__dict__:
        return None, "a replaced gate"
    act_fn = getattr(module, "act_fn", None)
    act_fn = type(act_fn) if isinstance(act_fn, torch.nn.Module) else act_fn
    limit = getattr(module, "limit", None) or getattr(module, "swiglu_limit", None)
    alpha = getattr(module, "alpha", None) or getattr(module, "swiglu_alpha", None)
    limit = None if limit == math.inf else limit
    fields = _fields(type(module), act_fn, module.has_gate, is_interleaved(module), *constants(limit, alpha))
    return None if fields is None else fields[0] if fields[1] is None else Activation(*fields), "the activation"


@torch.compiler.assume_constant_result
def _fields(*description: Any) -> tuple[Any, ...] | None:
    found = _recognize(*description)
    return None if found is None else astuple(found)


@functools.cache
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
