"""Experts in plain PyTorch."""

from collections.abc import Set

import torch

from moe_backends.backend import Batch, CanonicalExperts, Weights
from moe_backends.base.modes import needs_gradients, without_autocast
from moe_backends.chunks import in_chunks
from moe_backends.portable.backward import per_expert_backward
from moe_backends.portable.batched import batched_sum
from moe_backends.portable.per_expert import per_expert_sum
from moe_backends.routes import LocalRoutes


class PortableExperts(CanonicalExperts):
    """Implements `backend.Experts` with differentiable torch operators, and `backend.SavingExperts`."""

    def run(self, weights: Weights, batch: Batch, routes: LocalRoutes) -> torch.Tensor:
        spec, x = self.spec, batch.x
        use_loop = x.is_cpu or needs_gradients(x, routes.weights, *weights.values())
        # The per-expert loop needs scratch for about one row per token, and the batched path one or two per route.
        bytes_per_token = 4 * (1 if use_loop else spec.top_k) * (3 * spec.hidden_size + 4 * spec.intermediate_size)

        def run_chunk(chunk: Batch, chunk_routes: LocalRoutes) -> torch.Tensor:
            total = (per_expert_sum if use_loop else batched_sum)(spec, weights, chunk.x, chunk_routes, chunk.adapters)
            return (total if chunk.addend is None else total + chunk.addend).to(x.dtype)

        with without_autocast(x.device):
            return in_chunks(run_chunk, batch, routes, bytes_per_token)

    def run_for_backward(
        self, weights: Weights, batch: Batch, routes: LocalRoutes
    ) -> tuple[torch.Tensor, torch.Tensor]:
        spec, x = self.spec, batch.x
        saved = x.new_empty((routes.ids.numel(), spec.activation.parts * spec.intermediate_size))
        with without_autocast(x.device):
            total = per_expert_sum(spec, weights, x, routes, batch.adapters, saved)
        return (total if batch.addend is None else total + batch.addend).to(x.dtype), saved

    def backward(
        self,
        weights: Weights,
        batch: Batch,
        routes: LocalRoutes,
        grad_y: torch.Tensor,
        wanted: Set[str],
        saved: list[torch.Tensor],
    ) -> dict[str, torch.Tensor]:
        """`saved` is empty when this stands in for another backend's backward."""
        projected = saved.pop() if saved else self.run_for_backward(weights, batch, routes)[1]
        return per_expert_backward(self.spec, weights, batch, routes, grad_y, wanted, projected)
