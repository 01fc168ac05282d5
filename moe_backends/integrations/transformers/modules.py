"""The modules that take the place of a family's own."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from moe_backends.integrations.transformers.graphs import Graphs, call, is_thin, router_logits
from moe_backends.layer import MoELayer
from moe_backends.routes import SKIP


class LayerModule(nn.Module):
    """Attributes:
    adapter_slots: The layer's slot for each of the model's adapters, or -1 if it has nothing for this layer,
        or None once it is unloaded.
    adapter_ids: The slot for each sequence of a batch, or one for all.
    """

    adapter_ids: torch.Tensor | None

    def __init__(self, layer: MoELayer) -> None:
        super().__init__()
        self.layer, self.graphs = layer, Graphs()
        self.adapter_slots: list[int | None] = []
        self.register_buffer("adapter_ids", None, persistent=False)

    def run(self, x: torch.Tensor, *choice: torch.Tensor) -> torch.Tensor:
        """`choice` is as in `Graphs.run`."""
        ids = self._buffers["adapter_ids"]
        if ids is None:
            return self.graphs.run(self.layer, x, *choice)
        return call(self.layer, x, *choice, adapter_ids=ids.repeat_interleave(x.shape[:-1].numel() // len(ids)))

    def check_batch(self, decoder: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        """A hook for the decoder layer, since by the time that tokens reach `run` they may be one flat list."""
        ids, batch = self._buffers["adapter_ids"], len(arguments[0] if arguments else keywords["hidden_states"])
        if ids is not None and len(ids) not in (1, batch):
            raise ValueError(
                f"adapters were selected for {len(ids)} sequences, and the batch has {batch}; each beam is one"
            )


class Block(LayerModule):
    """Router, routed experts and shared experts as one layer.

    Attributes:
        returns: As in `Family`.
        jitter: In training, inputs are scaled by random factors this far from 1.
        router: The family's module whose output transformers records as `router_logits`, emptied to pass them on.
    """

    def __init__(self, layer: MoELayer, returns: str, jitter: float, router: nn.Module | None) -> None:
        super().__init__(layer)
        self.returns, self.jitter, self.router = returns, jitter, router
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
        dtype, is_recorded = layer.config.dtype, router is not None and router._forward_hooks
        if x.dtype == dtype and not is_recorded and "logits" not in self.returns and is_thin(layer, x):
            return (self.run(x), None) if self.returns else self.run(x)
        logits = router_logits(layer, x)
        if router is not None and is_recorded:
            router(logits)
        # Under autocast a float32 norm may come before.
        y = self.run(x, logits) if x.dtype == dtype else self.run(x.to(dtype), logits).to(x.dtype)
        if self.returns == "flat logits":
            return y.flatten(), logits.flatten()
        return (y, logits if self.returns == "logits" else None) if self.returns else y


class Experts(LayerModule):
    """The routed experts alone, for a block that goes on routing by its own code."""

    def __init__(self, layer: MoELayer) -> None:
        super().__init__(layer)
        self.num_experts = layer.config.num_logical_experts
        layer.router.register_parameter("router", None)  # it would stay NaN

    def forward(self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
        """Only the block's code says how many routes a token has, so any number will do."""
        top_k, x = self.layer.config.top_k, hidden_states.to(self.layer.config.dtype)
        if top_k_index.shape[-1] == top_k:
            return self.run(x, top_k_index, top_k_weights).to(hidden_states.dtype)
        short = 0, -top_k_index.shape[-1] % top_k
        parts = F.pad(top_k_index, short, value=SKIP).split(top_k, -1), F.pad(top_k_weights, short).split(top_k, -1)
        terms = [self.run(x, *routes) for routes in zip(*parts, strict=True)]
        return torch.stack(terms).sum(0, dtype=torch.float32).to(hidden_states.dtype)


class Absorbed(nn.Module):
    """A shared expert that stood beside its block, and is now part of the layer."""

    def forward(self, hidden_states: torch.Tensor) -> int:
        return 0


def _unchanged(logits: torch.Tensor) -> torch.Tensor:
    return logits
