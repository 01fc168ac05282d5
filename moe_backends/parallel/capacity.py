"""Exchanges of a fixed size: every rank sends `capacity` rows, however many tokens it has."""

import torch
import torch.nn.functional as F

from moe_backends.base.modes import is_free_to_read
from moe_backends.parallel.ranks import Ranks
from moe_backends.routes import OVERFLOW, SKIP, PhysicalRoutes


def pad_to_capacity(
    x: torch.Tensor, routes: PhysicalRoutes, addend: torch.Tensor | None, capacity: int
) -> tuple[torch.Tensor, PhysicalRoutes, torch.Tensor | None]:
    """Pad to `capacity` rows. A rank with more tokens sends only `OVERFLOW` rows, so that the others do not hang."""
    kept, spare_id = (len(x), SKIP) if len(x) <= capacity else (0, OVERFLOW)

    def padded(rows: torch.Tensor, value: int = 0) -> torch.Tensor:
        return rows if len(rows) == capacity else F.pad(rows[:kept], (0, 0, 0, capacity - kept), value=value)

    adapters = None if routes.adapters is None else padded(routes.adapters[:, None], -1)[:, 0]
    routes = PhysicalRoutes(padded(routes.ids, spare_id), padded(routes.weights), adapters)
    return padded(x), routes, None if addend is None else padded(addend)


def check_overflow(tokens: int, capacity: int, received: PhysicalRoutes, ranks: Ranks) -> None:
    """Raise if this rank had too many tokens.

    Another rank's overflow does not affect this rank's output, so it is reported only where that needs no host sync.
    """
    remedy = "increase it, split the batch on all ranks, or leave capacity out"
    if tokens > capacity:
        raise ValueError(f"this rank has {tokens} tokens, more than capacity={capacity}; {remedy}")
    is_free = is_free_to_read(received.ids) or ranks.expert.goes_through_host or ranks.tensor.goes_through_host
    if is_free and (received.ids == OVERFLOW).any():
        raise ValueError(f"another rank has more tokens than capacity={capacity}; {remedy}")
