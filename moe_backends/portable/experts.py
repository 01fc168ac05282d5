"""Experts in plain PyTorch."""

import torch

from moe_backends.backend import Batch, CanonicalExperts, Weights
from moe_backends.base.modes import needs_gradients, without_autocast
from moe_backends.chunks import in_chunks
from moe_backends.portable.blocked import blocked_sum
from moe_backends.portable.looped import looped_sum
from moe_backends.routes import LocalRoutes


class PortableExperts(CanonicalExperts):
    """Implements `backend.Experts`. Autograd can follow all of it."""

    def run(self, weights: Weights, batch: Batch, routes: LocalRoutes) -> torch.Tensor:
        spec, x = self.spec, batch.x
        looped = x.is_cpu or needs_gradients(x, routes.weights, *weights.values())
        # The loop holds about one row per token, and the blocks one or two per route.
        bytes_per_token = 4 * (1 if looped else spec.top_k) * (3 * spec.hidden_size + 4 * spec.intermediate_size)

        def run_chunk(part: Batch, own: LocalRoutes) -> torch.Tensor:
            total = (looped_sum if looped else blocked_sum)(spec, weights, part.x, own, part.adapters)
            return (total if part.addend is None else total + part.addend).to(x.dtype)

        with without_autocast(x.device):
            return in_chunks(run_chunk, batch, routes, bytes_per_token)
