"""The factors of modules other than routed experts, which a conversion must keep."""

from collections.abc import Mapping

import torch

from moe_backends.lora.algebra import multiplied
from moe_backends.lora.formats.names import other_factor


def rank_axis(side: str) -> int:
    return 0 if side == "A" else 1


def ranks(others: Mapping[str, torch.Tensor]) -> dict[str, int]:
    """Return the rank of each module."""
    factors = ((factor, tensor) for name, tensor in others.items() if (factor := other_factor(name)))
    return {module: tensor.shape[rank_axis(side)] for (module, side), tensor in factors}


def adjusted(tensor: torch.Tensor, side: str, rank: int, ratio: float) -> torch.Tensor:
    """Pad a factor with zeros to `rank`. If it is a B, also multiply it by `ratio`."""
    axis, shape = rank_axis(side), list(tensor.shape)
    shape[axis] = rank - shape[axis]
    tensor = torch.cat([tensor, tensor.new_zeros(shape)], axis)
    return multiplied(tensor, ratio) if side == "B" else tensor
