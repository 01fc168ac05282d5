"""The activations in plain PyTorch."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F

from moe_backends.config import Activation

_UNCLAMPED: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}


def activate(activation: Activation, projected: torch.Tensor, interleaved: bool) -> torch.Tensor:
    """Return the activation [rows, I] of `projected`, which is [rows, parts * I]."""
    name, limit = activation.name, activation.limit
    if name == "relu2":
        return projected.relu().square()
    gate, up = (projected[:, 0::2], projected[:, 1::2]) if interleaved else projected.chunk(2, 1)
    if limit is None:
        return _UNCLAMPED[name](gate) * up
    up = up.clamp(-limit, limit)
    if name == "swiglu_clamp_output":
        return F.silu(gate).clamp(max=limit) * up
    gate = gate.clamp(max=limit)
    if name == "swiglu_clamp_input":
        return F.silu(gate) * up
    assert activation.alpha is not None
    return (up + 1) * gate * (gate * activation.alpha).sigmoid()
