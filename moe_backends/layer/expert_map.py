"""The only conversions between the three id spaces, and the load counts."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import nn

from moe_backends.backend import Routing
from moe_backends.base.checks import check_type
from moe_backends.base.modes import keeping_dtype
from moe_backends.config import ExpertCounts
from moe_backends.parallel.placement import Placement, default_placement
from moe_backends.routes import SKIP, STRAY, LocalRoutes, LogicalRoutes, PhysicalRoutes


class SlotMap(nn.Module):
    """A placement as tensors that are rewritten in place, so that captured graphs follow it.

    `holders` are the physical slots that lie together on a device, and this rank has those of `holders[holder]`.

    Attributes:
        spreads: Whether an expert can have replicas on several holders, among which its tokens take turns.
        logical_ids: [physical] The placement, saved beside the weights whose order it gives.
        load: [columns + 2] Routes to each column so far.
        slots: [columns + 2] Unless it `spreads`, the local slot for each router column, or `SKIP`.
        first, copies: [columns + 2] Where each column's physical slots start in `replicas`, and their number.
        local: [physical + 3] Each physical slot's local id, then those of the negative ids.

    The two last entries of a table by columns are those of ids -2 (any stray id) and -1, modulo its length.
    """

    logical_ids: torch.Tensor
    load: torch.Tensor
    slots: torch.Tensor
    first: torch.Tensor
    copies: torch.Tensor
    replicas: torch.Tensor
    local: torch.Tensor

    def __init__(
        self, counts: ExpertCounts, num_ranks: int, holders: Sequence[range], holder: int, device: torch.device
    ) -> None:
        super().__init__()
        self.counts, self.columns, self._holders, self._own = (
            counts,
            counts.num_router_columns,
            holders,
            holders[holder],
        )
        self.spreads = len(holders) > 1 and counts.num_redundant_experts > 0
        self.register_buffer("load", torch.zeros(self.columns + 2, device=device).long(), persistent=False)
        self.assign(default_placement(counts, num_ranks))

    def check(self, placement: Placement) -> None:
        check_type("placement", placement, Placement)
        found = len(placement.logical_ids), max(placement.logical_ids) + 1, placement.num_ranks
        wanted = self.counts.num_physical_experts, self.counts.num_logical_experts, self.placement.num_ranks
        if found != wanted:
            text = "{} slots for {} logical experts on {} rank(s)"
            raise ValueError(f"the placement has {text.format(*found)}; this layer has {text.format(*wanted)}")

    def assign(self, placement: Placement) -> None:
        """Follow `placement`. Within a holder one replica serves for all, so its weights are read once."""
        self.placement, ids = placement, placement.logical_ids
        self.slots_of_each: dict[int, list[int]] = {}  # the local ones, of each logical expert that has any
        for index, slot in enumerate(self._own):
            self.slots_of_each.setdefault(ids[slot], []).append(index)
        replicas: list[list[int]] = [[] for _ in range(self.counts.num_logical_experts)]
        for slots in self._holders:
            serving: dict[int, int] = {}
            for slot in slots:
                replicas[ids[slot]].append(serving.setdefault(ids[slot], slot))
        replicas += [[SKIP]] * self.counts.num_zero_experts + [[STRAY], [SKIP]]
        local = [slot - self._own.start if slot in self._own else SKIP for slot in range(len(ids))] + [
            SKIP,
            STRAY,
            SKIP,
        ]
        copies = [len(slots) for slots in replicas]
        tables = {
            "logical_ids": ids,
            "slots": [local[slots[0]] for slots in replicas],
            "first": [0, *itertools.accumulate(copies[:-1])],
            "copies": copies,
            "replicas": [slot for slots in replicas for slot in slots],
            "local": local,
        }
        for name, values in tables.items():
            if name not in self._buffers:
                self.register_buffer(name, self.load.new_empty(len(values), dtype=torch.int32), name == "logical_ids")
            getattr(self, name).copy_(torch.tensor(values, device="cpu"))

    def admit(self, routes: LogicalRoutes) -> LogicalRoutes:
        """A caller's routes, with each id turned into an entry of the tables, as a router's ids already are."""
        return LogicalRoutes(routes.ids.long().clamp(STRAY, self.columns) % (self.columns + 2), routes.weights)

    def routing(self, logits: torch.Tensor, bias: torch.Tensor | None) -> Routing:
        """For a backend that routes and runs in one step."""
        tables: Any = self._buffers  # quicker than attributes
        return Routing(logits, bias, tables["slots"], tables["load"])

    def count(self, routes: LogicalRoutes) -> None:
        """Add each route to the load unless its weight is NaN, as those of padding rows are."""
        self.load.scatter_add_(0, routes.ids.flatten(), (routes.weights == routes.weights).long().flatten())

    def place(self, routes: LogicalRoutes, turn: int = 0) -> PhysicalRoutes:
        """Send each route to a slot. Tokens take turns among an expert's replicas, starting from `turn`.

        The sum of a token's ids shifts its turn, so that batches of one token do not all go to the first replica.
        """
        if len(self._holders) == 1:
            return PhysicalRoutes(self.slots[routes.ids], routes.weights)
        entries = self.first[routes.ids]
        if self.spreads:
            turns = torch.arange(turn, turn + routes.ids.shape[0], device=entries.device)
            entries = entries + (turns + routes.ids.sum(1))[:, None] % self.copies[routes.ids]
        return PhysicalRoutes(self.replicas[entries], routes.weights)

    def localize(self, routes: PhysicalRoutes) -> LocalRoutes:
        """Routes to other ranks' slots are skipped."""
        return LocalRoutes(self.local[routes.ids], routes.weights)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        return super()._apply(keeping_dtype(fn), recurse)  # Module.type() casts integers too
