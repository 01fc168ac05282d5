"""The modules that take the place of a family's own."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from moe_backends.integrations.transformers.graphs import Graphs
from moe_backends.layer import MoELayer
from moe_backends.routes import SKIP, LogicalRoutes


class Block(nn.Module):
    """Router, routed experts and shared experts as one layer.

    Attributes:
        returns: As in `Family`.
        jitter: In training, inputs are scaled by random factors this far from 1.
        router: The family's module whose output transformers records as `router_logits`, emptied to pass them on.
    """

    def __init__(self, layer: MoELayer, returns: str, jitter: float, router: nn.Module | None) -> None:
        super().__init__()
        self.layer, self.returns, self.jitter, self.router = layer, returns, jitter, router
        self.graphs = Graphs()
        if router is not None:
            for members in (router._parameters, router._buffers, router._modules):
                members.update(dict.fromkeys(members))
            vars(router).update(forward=_unchanged, _is_hf_initialized=True)

    def forward(self, hidden_states: torch.Tensor) -> Any:
        layer, router, x = self.layer, self.router, hidden_states
        if self.training and self.jitter:
            x = x * torch.empty_like(x).uniform_(1 - self.jitter, 1 + self.jitter)
        if self.returns == "flat logits":
            x = x.view(-1, layer.config.hidden_size)
        logits = layer.gates.logits(x.reshape(-1, x.shape[-1]))
        if router is not None and router._forward_hooks:
            router(logits)
        y = self.graphs.run(layer, x, logits)
        if self.returns == "flat logits":
            return y.flatten(), logits.flatten()
        return (y, logits if self.returns == "logits" else None) if self.returns else y


class Experts(nn.Module):
    """The routed experts alone, for a block that goes on routing by its own code."""

    def __init__(self, layer: MoELayer) -> None:
        super().__init__()
        self.layer, self.graphs, self.num_experts = layer, Graphs(), layer.config.num_logical_experts
        layer.gates.register_parameter("router", None)  # it would stay NaN

    def forward(self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
        """Only the block's code says how many routes a token has, so any number will do."""
        top_k, x = self.layer.config.top_k, hidden_states.to(self.layer.config.dtype)
        if top_k_index.shape[-1] == top_k:
            return self.graphs.run(self.layer, x, top_k_index, top_k_weights).to(hidden_states.dtype)
        short = 0, -top_k_index.shape[-1] % top_k
        parts = F.pad(top_k_index, short, value=SKIP).split(top_k, -1), F.pad(top_k_weights, short).split(top_k, -1)
        terms = [self.layer(x, routes=routes) for routes in map(LogicalRoutes, *parts)]
        return torch.stack(terms).sum(0, dtype=torch.float32).to(hidden_states.dtype)


class Absorbed(nn.Module):
    """A shared expert that stood beside its block, and is now part of the layer."""

    def forward(self, hidden_states: torch.Tensor) -> int:
        return 0


def _unchanged(logits: torch.Tensor) -> torch.Tensor:
    return logits
