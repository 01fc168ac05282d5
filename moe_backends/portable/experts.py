"""Experts in plain PyTorch."""

import torch

from moe_backends.backend import Batch, CanonicalExperts, Weights
from moe_backends.chunks import most_tokens, token_chunks
from moe_backends.modes import needs_gradients, without_autocast
from moe_backends.portable.blocked import blocked_sum
from moe_backends.portable.looped import looped_sum
from moe_backends.routes import LocalRoutes


class PortableExperts(CanonicalExperts):
    """Implements `backend.Experts`. Autograd can follow all of it."""

    def run(self, weights: Weights, batch: Batch, routes: LocalRoutes) -> torch.Tensor:
        spec, (x, addend) = self.spec, batch
        looped = x.is_cpu or needs_gradients(x, routes.weights, *weights.values())
        # The loop holds about one row per token, and the blocks one or two per route.
        bytes_per_token = 4 * (1 if looped else spec.top_k) * (3 * spec.hidden_size + 4 * spec.intermediate_size)
        if x.shape[0] > most_tokens(bytes_per_token):
            chunks = token_chunks(x.shape[0], bytes_per_token)
            batches = (Batch(x[chunk], None if addend is None else addend[chunk]) for chunk in chunks)
            parts = (LocalRoutes(routes.ids[chunk], routes.weights[chunk]) for chunk in chunks)
            return torch.cat([self.run(weights, *part) for part in zip(batches, parts, strict=True)])
        with without_autocast(x.device):
            total = (looped_sum if looped else blocked_sum)(spec, weights, x, routes)
        return (total if addend is None else total + addend).to(x.dtype)
