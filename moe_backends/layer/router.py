"""The small tensors that decide how much of each expert a token gets. They stay float32 under any cast."""

from collections.abc import Callable, Mapping
from typing import Self

import torch
import torch.nn.functional as F
from torch import nn

from moe_backends.base.modes import keeping_dtype, without_autocast
from moe_backends.chunks import MAX_TOKENS


class Gates(nn.Module):
    """The router, its biases and the shared expert's gate."""

    router: nn.Parameter
    router_bias: nn.Parameter | None
    shared_expert_gate: nn.Parameter | None
    selection_bias: torch.Tensor | None

    NAMES = ("router", "router_bias", "shared_expert_gate", "selection_bias")

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], device: torch.device) -> None:
        super().__init__()
        for name in self.NAMES:
            tensor = torch.empty(shapes[name], dtype=torch.float32, device=device) if name in shapes else None
            if name == "selection_bias":  # it has no gradient
                self.register_buffer(name, tensor)
            else:
                self.register_parameter(name, None if tensor is None else nn.Parameter(tensor, requires_grad=False))

    def logits(self, x: torch.Tensor) -> torch.Tensor:
        with without_autocast(x.device):
            return _in_chunks(lambda rows: F.linear(rows.float(), self.router, self.router_bias), x)

    def shared_weights(self, x: torch.Tensor) -> torch.Tensor:
        """[T, 1] on the shared expert's output. No matrix product, so that a captured call needs no BLAS workspace."""
        gate = self.shared_expert_gate
        assert gate is not None
        return _in_chunks(lambda rows: (rows * gate).sum(1, keepdim=True), x).sigmoid()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        return super()._apply(keeping_dtype(fn), recurse)


def _in_chunks(product: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    """A long batch is widened a chunk at a time, except in a compiled graph, whose token count must stay free."""
    if torch.compiler.is_compiling() or x.shape[0] <= MAX_TOKENS:
        return product(x)
    return torch.cat([product(chunk) for chunk in x.split(MAX_TOKENS)])
