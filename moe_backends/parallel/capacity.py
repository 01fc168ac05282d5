"""Exchanges of a fixed size: every rank sends `capacity` rows, however many tokens it has."""

import warnings

import torch
import torch.nn.functional as F

from moe_backends.base.modes import is_free_to_read
from moe_backends.parallel.ranks import LayerId, Ranks
from moe_backends.parallel.recovery import CaptureError, defer_error
from moe_backends.routes import OVERFLOW, SKIP, PhysicalRoutes

_REMEDY = "increase it, split the batch on all ranks, or leave capacity out"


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


def check_capturable(x: torch.Tensor, capacity: int) -> None:
    """Raise if a batch over capacity is being captured, because a replay could never report the overflow."""
    if len(x) > capacity:
        is_capturing = getattr(getattr(torch, x.device.type, None), "is_current_stream_capturing", None)
        if is_capturing and is_capturing():
            raise CaptureError(f"this rank has {_excess(len(x), capacity)}; {_REMEDY}")


def check_overflow(tokens: int, capacity: int, received: PhysicalRoutes, ranks: Ranks, shares_tokens: bool) -> None:
    """Raise if a rank had too many tokens and all ranks know it, so that all leave the call at the same point.

    They know it if they all have the same tokens, or if they can read the received ids without an extra host sync.
    """
    is_free = is_free_to_read(received.ids) or ranks.expert.goes_through_host or ranks.tensor.goes_through_host
    is_seen = is_free and bool((received.ids == OVERFLOW).any())
    if tokens > capacity and (is_seen or shares_tokens):
        raise ValueError(f"this rank has {_excess(tokens, capacity)}; {_REMEDY}")
    if is_seen:
        raise ValueError(f"another rank has more tokens than capacity={capacity}; {_REMEDY}")


def defer_overflow(tokens: int, capacity: int, ranks: Ranks, layer_id: LayerId) -> None:
    """Warn of this rank's overflow now, and raise later. Raising now would skip layers that the other ranks run."""
    problem = f"returned NaN, because this rank had {_excess(tokens, capacity)}; {_REMEDY}"
    defer_error(ranks.groups, layer_id, f"an earlier call of a layer {problem}")
    warnings.warn(f"moe_backends: a layer {problem}. Its next call will raise an error", RuntimeWarning, stacklevel=1)


def _excess(tokens: int, capacity: int) -> str:
    return f"{tokens} tokens, more than capacity={capacity}"
