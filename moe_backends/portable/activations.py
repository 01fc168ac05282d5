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
    if name == "situ":
        assert activation.alpha is not None
        return activation.alpha * limit * (gate / activation.alpha).tanh() * gate.sigmoid() * (up / limit).tanh()
    up = up.clamp(-limit, limit)
    if name == "swiglu_clamp_output":
        return F.silu(gate).clamp(max=limit) * up
    gate = gate.clamp(max=limit)
    if name == "swiglu_clamp_input":
        return F.silu(gate) * up
    assert activation.alpha is not None
    return (up + 1) * gate * (gate * activation.alpha).sigmoid()


def activate_backward(
    activation: Activation, projected: torch.Tensor, interleaved: bool, grad: torch.Tensor
) -> torch.Tensor:
    """Return the gradient of `projected`, from that of its activation."""
    name, limit, aten = activation.name, activation.limit, torch.ops.aten
    if name == "relu2":
        return 2 * projected.relu() * grad
    gate, up = (projected[:, 0::2], projected[:, 1::2]) if interleaved else projected.chunk(2, 1)
    if name == "situ":
        return torch.stack(_situ_backward(activation, gate, up, grad), 2 if interleaved else 1).flatten(1)
    grad_gate, grad_up = grad, grad
    if limit is not None:
        grad_gate = grad.masked_fill((F.silu(gate) if name == "swiglu_clamp_output" else gate) > limit, 0)
        grad_up, up = grad.masked_fill(up.abs() > limit, 0), up.clamp(-limit, limit)
        gate = gate if name == "swiglu_clamp_output" else gate.clamp(max=limit)
    if name == "swiglu_oai":
        assert activation.alpha is not None
        argument = gate * activation.alpha
        gated, grad_gate = gate * argument.sigmoid(), aten.silu_backward(grad_gate * (up + 1), argument)
    elif name.startswith("gelu"):
        approximate = "tanh" if name == "gelu_tanh" else "none"
        gated, grad_gate = _UNCLAMPED[name](gate), aten.gelu_backward(grad_gate * up, gate, approximate=approximate)
    else:
        gated, grad_gate = F.silu(gate), aten.silu_backward(grad_gate * up, gate)
        gated = gated.clamp(max=limit) if name == "swiglu_clamp_output" else gated
    return torch.stack([grad_gate, grad_up * gated], 2 if interleaved else 1).flatten(1)


def _situ_backward(
    activation: Activation, gate: torch.Tensor, up: torch.Tensor, grad: torch.Tensor
) -> list[torch.Tensor]:
    alpha, limit = activation.alpha, activation.limit
    assert alpha is not None
    assert limit is not None
    capped_gate, capped_up, sigmoid = (gate / alpha).tanh(), (up / limit).tanh(), gate.sigmoid()
    slope = sigmoid * (1 - capped_gate.square() + alpha * capped_gate * (1 - sigmoid))
    return [grad * slope * limit * capped_up, grad * alpha * capped_gate * sigmoid * (1 - capped_up.square())]
