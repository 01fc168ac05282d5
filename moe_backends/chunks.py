"""Splitting a long batch so that scratch memory stays bounded."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import torch

from moe_backends.backend import Batch
from moe_backends.routes import LocalRoutes

MAX_TOKENS = 16384  # the experts are compute-bound by this size, so a longer chunk gains little
MAX_SCRATCH_BYTES = 2**30

_fills_chunks = ContextVar("fills_chunks", default=False)


@contextlib.contextmanager
def full_chunks() -> Iterator[None]:
    """Make all chunks but the last as long as possible, so that a batch needs as much scratch as any shorter one."""
    token = _fills_chunks.set(True)
    try:
        yield
    finally:
        _fills_chunks.reset(token)


def max_chunk_tokens(bytes_per_token: int) -> int:
    return max(1, min(MAX_TOKENS, MAX_SCRATCH_BYTES // bytes_per_token))


def token_chunks(tokens: int, bytes_per_token: int) -> list[slice]:
    """Return the fewest slices that keep within both limits, with sizes as equal as possible.

    Each chunk reads the weights again, so a short last chunk would be inefficient.
    """
    longest = max_chunk_tokens(bytes_per_token)
    if _fills_chunks.get():
        return [slice(start, min(start + longest, tokens)) for start in range(0, tokens, longest)]
    count = -(-tokens // longest)
    return [slice(tokens * index // count, tokens * (index + 1) // count) for index in range(count)]


def in_chunks(
    run: Callable[[Batch, LocalRoutes], torch.Tensor], batch: Batch, routes: LocalRoutes, bytes_per_token: int
) -> torch.Tensor:
    """Call `run` on each chunk and concatenate the outputs. `bytes_per_token` is the scratch memory that it needs."""
    x = batch.x
    if x.shape[0] <= max_chunk_tokens(bytes_per_token):
        return run(batch, routes)
    chunks = token_chunks(x.shape[0], bytes_per_token)
    return torch.cat([run(batch.rows(c), LocalRoutes(routes.ids[c], routes.weights[c])) for c in chunks])


def in_row_chunks(product: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    """Bound the float32 copy of a long batch. A compiled graph takes it whole, to keep its token count dynamic."""
    if torch.compiler.is_compiling() or x.shape[0] <= MAX_TOKENS:
        return product(x)
    return torch.cat([product(chunk) for chunk in x.split(MAX_TOKENS)])
