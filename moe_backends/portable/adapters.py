"""LoRA's updates in plain PyTorch."""

import math

import torch

from moe_backends.backend import Weights


def update(
    weights: Weights, name: str, slot: int | torch.Tensor, rows: torch.Tensor, adapters: torch.Tensor
) -> torch.Tensor:
    """float32, what each row's adapter adds to its product with the matrix `name`.

    rows [n, depth] with adapters [n] are for one slot, and rows [b, n, depth] with [b, n] for b of them.
    """
    a, b, owners, scales = (weights[f"{name}_lora_{suffix}"] for suffix in ("a", "b", "owners", "scales"))
    owned = adapters.unsqueeze(-1) == owners
    shrunk = (rows.float() @ a[slot].float().mT * scales).where(owned, 0)
    if name == "gate_up":  # an id that names no adapter must not pass for none
        shrunk = shrunk.where((owned.any(-1) | (adapters == -1)).unsqueeze(-1), math.nan)
    return shrunk @ b[slot].float().mT
