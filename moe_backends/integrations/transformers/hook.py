"""transformers' hook for experts.

They run on the module's own tensors, read anew on each call: there is no second copy, and weights that PEFT has just
merged are seen.
"""

import warnings
from typing import Any

import torch

from moe_backends.integrations.transformers.activations import activation_of, is_interleaved
from moe_backends.routes import SKIP
from moe_backends.runtime.functional import fused_experts

NAME = "moe_backends"
_said: set[tuple[type, str]] = set()


def experts_forward(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """The weighted sum over the routed experts of a transformers experts module."""
    first = "gate_up_proj" if module.has_gate else "up_proj"
    gate_up, down = getattr(module, first), module.down_proj
    activation, obstacle = activation_of(module)
    if activation is None:
        _say_once(type(module), obstacle)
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
        interleaved=is_interleaved(module),
    )
    return output.to(hidden_states.dtype)


@torch.compiler.assume_constant_result
def _say_once(kind: type, obstacle: str) -> None:
    if (kind, obstacle) not in _said:
        _said.add((kind, obstacle))
        message = f"moe_backends cannot express {obstacle} in {kind.__name__}"
        warnings.warn(f"{message}, which therefore runs on transformers' eager experts", RuntimeWarning, stacklevel=2)
