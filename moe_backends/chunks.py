"""Splitting a long batch so that scratch memory stays bounded."""

from collections.abc import Callable

import torch

from moe_backends.backend import Batch
from moe_backends.routes import LocalRoutes

MAX_TOKENS = 16384  # by this size experts are bound by arithmetic, and a longer chunk gains little
MAX_SCRATCH_BYTES = 2**30


def most_tokens(bytes_per_token: int) -> int:
    return max(1, min(MAX_TOKENS, MAX_SCRATCH_BYTES // bytes_per_token))


def token_chunks(tokens: int, bytes_per_token: int) -> list[slice]:
    """The fewest slices within both limits. They are of even size, since each one reads the weights again."""
    count = -(-tokens // most_tokens(bytes_per_token))
    return [slice(tokens * index // count, tokens * (index + 1) // count) for index in range(count)]


def in_chunks(
    run: Callable[[Batch, LocalRoutes], torch.Tensor], batch: Batch, routes: LocalRoutes, bytes_per_token: int
) -> torch.Tensor:
    x = batch.x
    if x.shape[0] <= most_tokens(bytes_per_token):
        return run(batch, routes)
    chunks = token_chunks(x.shape[0], bytes_per_token)
    return torch.cat([run(batch.rows(c), LocalRoutes(routes.ids[c], routes.weights[c])) for c in chunks])
