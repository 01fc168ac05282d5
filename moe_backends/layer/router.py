"""The router's weights and logits. Top-k selection belongs to the backend; see `backend.TopK`."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn

from moe_backends.backend import Weights
from moe_backends.base.modes import keeping_dtype
from moe_backends.checkpoints.schema import expected_tensors
from moe_backends.chunks import in_row_chunks
from moe_backends.config import MoEConfig
from moe_backends.layer.borrowed import Lender
from moe_backends.layer.gradient_sums import GradientSums
from moe_backends.runtime.runner import Runner


class Router(nn.Module):
    """Holds the router's weight and biases, and the shared expert's gate.

    Its own tensors stay float32 under any cast. Borrowed ones keep their owner's dtype, and are cast on each call.
    Their gradients are summed over data-parallel ranks by whatever sums those of the owner's other parameters.
    """

    NAMES = ("router", "router_bias", "shared_expert_gate", "selection_bias")

    def __init__(
        self, config: MoEConfig, runner: Runner, lender: Lender | None = None, sums: GradientSums | None = None
    ) -> None:
        super().__init__()
        self.sums = sums
        self.runner, self.lender, device = runner, lender, runner.device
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

    def tensor(self, name: str) -> torch.Tensor | None:
        """Return one of the tensors, or None if the config has no place for it."""
        if self.lender is None:
            return (self._buffers if name == "selection_bias" else self._parameters)[name]
        return self.lender.tensor(name)

    def in_float32(self, name: str) -> torch.Tensor | None:
        tensor = self.tensor(name)
        return tensor if tensor is None or tensor.dtype == torch.float32 else tensor.float()

    def load(self, name: str, tensor: torch.Tensor) -> None:
        if self.lender is None:
            self.weights[name].copy_(tensor)
        else:
            self.lender.write(name, None, tensor)

    def logits(self, x: torch.Tensor) -> torch.Tensor:
        """Return float32 [T, E + zero experts] for x [T, H]."""
        return self(x) if self._forward_pre_hooks else self._logits(x)

    def shared_weights(self, x: torch.Tensor, is_term: bool = False) -> torch.Tensor:
        """Return the shared expert's gate, [T, 1]. `is_term` says that it multiplies only this rank's term."""
        return self(x, "gate", is_term) if self._forward_pre_hooks else self._shared_weights(x, is_term)

    def forward(self, x: torch.Tensor, output: str = "logits", is_term: bool = False) -> torch.Tensor:
        """This is called only if there are hooks, such as those by which `fully_shard` gathers the parameters."""
        return self._logits(x) if output == "logits" else self._shared_weights(x, is_term)

    def _summed(self, name: str) -> torch.Tensor | None:
        tensor = self.tensor(name)
        if self.sums is None or tensor is None or self.lender is not None or not torch.is_grad_enabled():
            return tensor
        return self.sums.of_router(tensor)

    def _logits(self, x: torch.Tensor) -> torch.Tensor:
        weight, bias = self._summed("router"), self._summed("router_bias")
        assert weight is not None
        if weight.device != x.device:  # on a CPU, torch would multiply by an offloaded weight without complaint
            raise ValueError(f"the router's weight is on {weight.device}, but x is on {x.device}")
        return self.runner.logits(x, weight, bias)

    def _shared_weights(self, x: torch.Tensor, is_term: bool) -> torch.Tensor:
        """It avoids a matmul so that a CUDA graph needs no BLAS workspace."""
        weight = self._summed("shared_expert_gate")
        assert weight is not None
        gate = self.sums.of_input(weight.float()) if is_term and self.sums is not None else weight.float()
        return in_row_chunks(lambda rows: (rows * gate).sum(1, keepdim=True), x).sigmoid()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        if self.lender is not None:
            self.lender.convert(fn)
        return super()._apply(keeping_dtype(fn), recurse)
