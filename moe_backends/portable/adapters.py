"""LoRA in plain PyTorch."""

import math

import torch

from moe_backends.backend import Weights


def lora_delta(
    weights: Weights, name: str, slot: int | torch.Tensor, rows: torch.Tensor, adapters: torch.Tensor
) -> torch.Tensor:
    """Return, in float32, what each row's adapter adds to the output of the projection `name`.

    For one slot, `rows` is [n, depth] and `adapters` is [n]. For a tensor of b slots they are [b, n, depth] and [b, n].
    """
    a, b, owners, scales = (weights[f"{name}_lora_{suffix}"] for suffix in ("a", "b", "owners", "scales"))
    owned = adapters.unsqueeze(-1) == owners
    shrunk = (rows.float() @ a[slot].float().mT * scales).where(owned, 0)
    if name == "gate_up":  # an invalid adapter id must give NaN, and not the base model's output
        shrunk = shrunk.where((owned.any(-1) | (adapters == -1)).unsqueeze(-1), math.nan)
    return shrunk @ b[slot].float().mT
