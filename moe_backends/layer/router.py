"""The router's weights and logits. Top-k selection belongs to the backend; see `backend.TopK`."""

from collections.abc import Callable
from typing import Self

import torch
import torch.nn.functional as F
from torch import nn

from moe_backends.base.modes import keeping_dtype, without_autocast
from moe_backends.checkpoints.schema import expected_tensors
from moe_backends.chunks import MAX_TOKENS
from moe_backends.config import MoEConfig


class Router(nn.Module):
    """Holds the router's weight and biases, and the shared expert's gate. They stay float32 under any cast."""

    router: nn.Parameter
    router_bias: nn.Parameter | None
    shared_expert_gate: nn.Parameter | None
    selection_bias: torch.Tensor | None

    NAMES = ("router", "router_bias", "shared_expert_gate", "selection_bias")

    def __init__(self, config: MoEConfig, device: torch.device) -> None:
        super().__init__()
        self.columns, self.has_shared_gate = config.counts.num_router_columns, config.shared_expert_gate
        shapes = {name: expected.shape for name, expected in expected_tensors(config).items()}
        for name in self.NAMES:
            tensor = torch.empty(shapes[name], dtype=torch.float32, device=device) if name in shapes else None
            if name == "selection_bias":  # it has no gradient
                self.register_buffer(name, tensor)
            else:
                self.register_parameter(name, None if tensor is None else nn.Parameter(tensor, requires_grad=False))

    def logits(self, x: torch.Tensor) -> torch.Tensor:
        """Return float32 [T, E + zero experts] for x [T, H]."""
        with without_autocast(x.device):
            return _in_chunks(lambda rows: F.linear(rows.float(), self.router, self.router_bias), x)

    def shared_weights(self, x: torch.Tensor) -> torch.Tensor:
        """Return the shared expert's gate, [T, 1]. It avoids a matmul so that a CUDA graph needs no BLAS workspace."""
        gate = self.shared_expert_gate
        assert gate is not None
        return _in_chunks(lambda rows: (rows * gate).sum(1, keepdim=True), x).sigmoid()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        return super()._apply(keeping_dtype(fn), recurse)


def _in_chunks(product: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    """Bound the float32 copy of a long batch. A compiled graph takes it whole, to keep its token count dynamic."""
    if torch.compiler.is_compiling() or x.shape[0] <= MAX_TOKENS:
        return product(x)
    return torch.cat([product(chunk) for chunk in x.split(MAX_TOKENS)])
