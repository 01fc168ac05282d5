"""The router's weights and logits. Top-k selection belongs to the backend; see `backend.TopK`."""

from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import nn

from moe_backends.backend import Weights
from moe_backends.base.modes import keeping_dtype, without_autocast
from moe_backends.checkpoints.schema import expected_tensors
from moe_backends.chunks import MAX_TOKENS
from moe_backends.config import MoEConfig
from moe_backends.layer.borrowed import Lender


class Router(nn.Module):
    """Holds the router's weight and biases, and the shared expert's gate.

    Its own tensors stay float32 under any cast. Borrowed ones keep their owner's dtype, and are cast on each call.
    """

    NAMES = ("router", "router_bias", "shared_expert_gate", "selection_bias")

    def __init__(self, config: MoEConfig, device: torch.device, lender: Lender | None = None) -> None:
        super().__init__()
        self.lender = lender
        self.columns, self.has_shared_gate = config.counts.num_router_columns, config.shared_expert_gate
        shapes = {name: expected.shape for name, expected in expected_tensors(config).items()}
        for name in () if lender else self.NAMES:
            tensor = torch.empty(shapes[name], dtype=torch.float32, device=device) if name in shapes else None
            if name == "selection_bias":  # it has no gradient
                self.register_buffer(name, tensor)
            else:
                self.register_parameter(name, None if tensor is None else nn.Parameter(tensor, requires_grad=False))

    def __getattr__(self, name: str) -> Any:
        if name in Router.NAMES and self.lender is not None:
            return self.lender.tensor(name)
        return super().__getattr__(name)

    @property
    def weights(self) -> Weights:
        """The tensors that the config has a place for."""
        if self.lender is not None:
            return self.lender.tensors()
        return {name: tensor for name, tensor in {**self._parameters, **self._buffers}.items() if tensor is not None}

    def in_float32(self, name: str) -> torch.Tensor | None:
        """Return one of the tensors, or None if the config has no place for it."""
        if self.lender is None:
            return (self._buffers if name == "selection_bias" else self._parameters)[name]
        tensor = self.lender.tensor(name)
        return None if tensor is None else tensor.float()

    def load(self, name: str, tensor: torch.Tensor) -> None:
        if self.lender is None:
            self.weights[name].copy_(tensor)
        else:
            self.lender.write(name, None, tensor)

    def logits(self, x: torch.Tensor) -> torch.Tensor:
        """Return float32 [T, E + zero experts] for x [T, H]."""
        weight, bias = self.in_float32("router"), self.in_float32("router_bias")
        assert weight is not None
        if weight.device != x.device:  # on a CPU, torch would multiply by an offloaded weight without complaint
            raise ValueError(f"the router's weight is on {weight.device}, but x is on {x.device}")
        with without_autocast(x.device):
            return _in_chunks(lambda rows: F.linear(rows.float(), weight, bias), x)

    def shared_weights(self, x: torch.Tensor) -> torch.Tensor:
        """Return the shared expert's gate, [T, 1]. It avoids a matmul so that a CUDA graph needs no BLAS workspace."""
        gate = self.in_float32("shared_expert_gate")
        assert gate is not None
        return _in_chunks(lambda rows: (rows * gate).sum(1, keepdim=True), x).sigmoid()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        if self.lender is not None:
            self.lender.convert(fn)
        return super()._apply(keeping_dtype(fn), recurse)


def _in_chunks(product: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    """Bound the float32 copy of a long batch. A compiled graph takes it whole, to keep its token count dynamic."""
    if torch.compiler.is_compiling() or x.shape[0] <= MAX_TOKENS:
        return product(x)
    return torch.cat([product(chunk) for chunk in x.split(MAX_TOKENS)])
