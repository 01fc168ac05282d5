"""Which logical expert each slot holds, and the only conversions between the three id spaces."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

import torch
from torch import nn

from moe_backends.checks import check_int, check_type
from moe_backends.config import MAX_EXPERTS, ExpertCounts
from moe_backends.modes import keeping_dtype
from moe_backends.routes import SKIP, LocalRoutes, LogicalRoutes, PhysicalRoutes

_STRAY = SKIP - 1  # what any id that names no expert becomes


@dataclass(frozen=True, init=False)
class Placement:
    """The logical expert in each slot, in rank order."""

    logical_ids: tuple[int, ...]
    num_ranks: int

    def __init__(self, logical_ids: Iterable[int] | torch.Tensor, num_ranks: int = 1) -> None:
        ids = tuple(logical_ids.tolist() if isinstance(logical_ids, torch.Tensor) else logical_ids)
        check_int("the number of logical_ids", len(ids), 1, MAX_EXPERTS)
        check_int("num_ranks", num_ranks, 1)
        for logical_id in ids:
            check_int("each of logical_ids", logical_id, 0, MAX_EXPERTS - 1)
        if absent := sorted(set(range(max(ids))) - set(ids)):
            raise ValueError(f"logical_ids gives expert {absent[0]} no slot; every expert needs one")
        object.__setattr__(self, "logical_ids", ids)
        object.__setattr__(self, "num_ranks", num_ranks)


def default_placement(counts: ExpertCounts) -> Placement:
    """Experts 0 to E-1, then replicas of 0, 1 and so on."""
    return Placement(slot % counts.num_logical_experts for slot in range(counts.num_physical_experts))


class SlotMap(nn.Module):
    """A placement as tensors that are rewritten in place, so that captured graphs follow it.

    Attributes:
        logical_ids: [physical] The placement, saved beside the weights whose order it gives.
        slots: [columns + 2] The slot that serves each router column; `SKIP` for a zero expert.
        load: [columns + 2] Routes to each column so far.

    The two last entries of `slots` and `load` are those of ids -2 (any stray id) and -1, modulo their length.
    """

    logical_ids: torch.Tensor
    slots: torch.Tensor
    load: torch.Tensor

    def __init__(self, counts: ExpertCounts, device: torch.device) -> None:
        super().__init__()
        self.counts = counts
        self.columns = counts.num_router_columns
        entries = self.columns + 2
        self.register_buffer("logical_ids", torch.empty(counts.num_physical_experts, device=device).int())
        self.register_buffer("slots", torch.empty(entries, device=device).int(), persistent=False)
        self.register_buffer("load", torch.zeros(entries, device=device).long(), persistent=False)
        self.assign(default_placement(counts))

    def check(self, placement: Placement) -> None:
        check_type("placement", placement, Placement)
        found = len(placement.logical_ids), max(placement.logical_ids) + 1, placement.num_ranks
        wanted = self.counts.num_physical_experts, self.counts.num_logical_experts, 1
        if found != wanted:
            text = "{} slots for {} logical experts on {} rank(s)"
            raise ValueError(f"the placement has {text.format(*found)}; this layer has {text.format(*wanted)}")

    def assign(self, placement: Placement) -> None:
        """Follow `placement`. Within a rank one replica serves all tokens, so its weights are read once."""
        self.slots_of_each: list[list[int]] = [[] for _ in range(self.counts.num_logical_experts)]
        for slot, logical_id in enumerate(placement.logical_ids):
            self.slots_of_each[logical_id].append(slot)
        self.serving_slots = [slots[0] for slots in self.slots_of_each]
        self.placement = placement
        self.logical_ids.copy_(torch.tensor(placement.logical_ids, device="cpu"))
        slots = [*self.serving_slots, *[SKIP] * self.counts.num_zero_experts, _STRAY, SKIP]
        self.slots.copy_(torch.tensor(slots, device="cpu"))

    def admit(self, routes: LogicalRoutes) -> LogicalRoutes:
        """A caller's routes, with each id turned into an entry of the tables, as a router's ids already are."""
        return LogicalRoutes(routes.ids.long().clamp(_STRAY, self.columns) % (self.columns + 2), routes.weights)

    def place(self, routes: LogicalRoutes) -> PhysicalRoutes:
        """Send each route to a slot, and count it unless its weight is NaN, as those of padding rows are."""
        counted = (routes.weights == routes.weights).long()
        self.load.scatter_add_(0, routes.ids.flatten(), counted.flatten())
        return PhysicalRoutes(self.slots[routes.ids], routes.weights)

    def localize(self, routes: PhysicalRoutes) -> LocalRoutes:
        """A single rank holds every slot."""
        return LocalRoutes(routes.ids, routes.weights)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        return super()._apply(keeping_dtype(fn), recurse)  # Module.type() casts integers too
