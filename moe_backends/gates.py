"""The small tensors that decide how much of each expert a token gets. They stay float32 under any cast."""

from collections.abc import Callable, Mapping
from typing import Self

import torch
import torch.nn.functional as F
from torch import nn

from moe_backends.modes import without_autocast


class Gates(nn.Module):
    """The router, its biases and the shared expert's gate. One that was never loaded holds NaN."""

    router: nn.Parameter
    router_bias: nn.Parameter | None
    shared_expert_gate: nn.Parameter | None
    selection_bias: torch.Tensor | None

    NAMES = ("router", "router_bias", "shared_expert_gate", "selection_bias")

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], device: torch.device) -> None:
        super().__init__()
        for name in self.NAMES:
            tensor = torch.full(shapes[name], torch.nan, dtype=torch.float32, device=device) if name in shapes else None
            if name == "selection_bias":  # it has no gradient
                self.register_buffer(name, tensor)
            else:
                self.register_parameter(name, None if tensor is None else nn.Parameter(tensor, requires_grad=False))

    def logits(self, x: torch.Tensor) -> torch.Tensor:
        with without_autocast(x.device):
            return F.linear(x.float(), self.router, self.router_bias)

    def shared_weights(self, x: torch.Tensor) -> torch.Tensor:
        """[T, 1] on the shared expert's output."""
        assert self.shared_expert_gate is not None
        with without_autocast(x.device):
            return F.linear(x.float(), self.shared_expert_gate).sigmoid()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        return super()._apply(keeping_dtype(fn), recurse)


def keeping_dtype(convert: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[torch.Tensor], torch.Tensor]:
    """A module conversion, less any change of dtype."""

    def move(tensor: torch.Tensor) -> torch.Tensor:
        converted = convert(tensor)
        return converted if converted.dtype == tensor.dtype else tensor.to(converted.device)

    return move
