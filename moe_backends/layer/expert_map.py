"""The only conversions between the three id spaces, and the load counts."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import torch
from torch import nn

from moe_backends.backend import Routing
from moe_backends.base.checks import check_type
from moe_backends.base.modes import keeping_dtype
from moe_backends.config import ExpertCounts
from moe_backends.parallel.gradients import Replicas
from moe_backends.parallel.group import Group
from moe_backends.parallel.placement import Placement, default_placement
from moe_backends.routes import SKIP, STRAY, LocalRoutes, LogicalRoutes, PhysicalRoutes


class ExpertMap(nn.Module):
    """A placement as lookup tables. They are rewritten in place, so captured graphs follow a rebalance.

    The tables that are indexed by router column have two more entries, for the ids -2 (`STRAY`) and -1 (`SKIP`).

    Args:
        num_ranks: The size of the expert group.
        slots_by_rank, rank: As in `RankLayout`.
        dp_rank: As in `TokenDispatcher`. Ranks with different tokens start their round robin at different replicas.
        is_fixed: The experts are borrowed, so they stay in logical order under any placement. That is possible
            because they are all on one rank, where the placement has no effect.
        is_alone: The layer has no process group, so no dispatcher changes its routes.

    Attributes:
        has_remote_replicas: Whether an expert can have replicas on several ranks, which then share its tokens.
        local_slots: This rank's local slots for each logical expert that has any.
        order: The logical expert in each physical slot.
        is_permuted: Whether `order` is not that of the default placement.
        logical_ids: [physical] `order` as a tensor. It is saved in the state dict, since it gives the weights' order.
        load: [columns + 2] The number of routes to each column so far.
        slots: [columns + 2] The local slot for each column, or `SKIP`. It is not used with remote replicas.
        replicas: The physical slots of each column, one column after another.
        first, copies: [columns + 2] Where each column starts in `replicas`, and its number of entries.
        local: [physical + 3] The local id for each physical slot, and then for the ids -3, -2 and -1.
        replica_sources, replica_targets, replica_rows: As in `Replicas`. They exist only with redundant experts.
        is_first: [local slots] 1 for an expert's first slot over all ranks. It too needs redundant experts.
    """

    logical_ids: torch.Tensor
    load: torch.Tensor
    slots: torch.Tensor
    first: torch.Tensor
    copies: torch.Tensor
    replicas: torch.Tensor
    local: torch.Tensor
    is_first: torch.Tensor

    def __init__(
        self,
        counts: ExpertCounts,
        num_ranks: int,
        slots_by_rank: Sequence[range],
        rank: int,
        device: torch.device,
        dp_rank: int = 0,
        is_fixed: bool = False,
        is_alone: bool = False,
    ) -> None:
        super().__init__()
        self.counts, self.columns, self.is_fixed = counts, counts.num_router_columns, is_fixed
        self._slots_by_rank, self._own, self._dp_rank = slots_by_rank, slots_by_rank[rank], dp_rank
        self._is_identity = is_alone  # physical ids are then local ones
        self.has_remote_replicas = len(slots_by_rank) > 1 and counts.num_redundant_experts > 0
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
        """Rewrite the tables. Of an expert's replicas on one rank only the first is used, so it is read once."""
        self.placement = placement
        self.order = ids = (default_placement(self.counts) if self.is_fixed else placement).logical_ids
        self.is_permuted = ids != default_placement(self.counts).logical_ids
        self.local_slots: dict[int, list[int]] = {}
        for index, slot in enumerate(self._own):
            self.local_slots.setdefault(ids[slot], []).append(index)
        replicas: list[list[int]] = [[] for _ in range(self.counts.num_logical_experts)]
        for slots in self._slots_by_rank:
            used: dict[int, int] = {}
            for slot in slots:
                replicas[ids[slot]].append(used.setdefault(ids[slot], slot))
        replicas += [[SKIP]] * self.counts.num_zero_experts + [[STRAY], [SKIP]]
        local = [slot - self._own.start if slot in self._own else SKIP for slot in range(len(ids))]
        local += [SKIP, STRAY, SKIP]
        copies = [len(slots) for slots in replicas]
        tables = {
            "logical_ids": ids,
            "slots": [local[slots[0]] for slots in replicas],
            "first": [0, *itertools.accumulate(copies[:-1])],
            "copies": copies,
            "replicas": [slot for slots in replicas for slot in slots],
            "local": local,
        }
        if self.counts.num_redundant_experts:
            tables |= self._replica_tables()
        for name, values in tables.items():
            if name not in self._buffers:
                is_saved = name == "logical_ids" and not self.is_fixed
                self.register_buffer(name, self.load.new_empty(len(values), dtype=torch.int32), is_saved)
            getattr(self, name).copy_(torch.tensor(values, device="cpu"))

    def _replica_tables(self) -> dict[str, Sequence[int]]:
        redundant, own = self.counts.num_redundant_experts, self.order[self._own.start : self._own.stop]
        rows = {expert: row for row, expert in enumerate(e for e, count in Counter(self.order).items() if count > 1)}
        sources = [self.local_slots.get(expert, [-1])[0] for expert in rows]
        targets = sorted(range(len(own)), key=lambda slot: own[slot] not in rows)[: 2 * redundant]
        return {
            "replica_sources": sources + [-1] * (redundant - len(sources)),
            "replica_targets": targets,
            "replica_rows": [rows.get(own[slot], -1) for slot in targets],
            "is_first": [self.order.index(self.order[slot]) == slot for slot in self._own],
        }

    @property
    def replica_tables(self) -> Replicas:
        tables: Any = self._buffers
        return Replicas(tables["replica_sources"], tables["replica_targets"], tables["replica_rows"])

    def normalize(self, routes: LogicalRoutes) -> LogicalRoutes:
        """Turn a caller's ids into indices of the tables, whatever their values. A router's ids need no such step."""
        return LogicalRoutes(routes.ids.long().clamp(STRAY, self.columns) % (self.columns + 2), routes.weights)

    def to_physical(self, routes: LogicalRoutes, adapter_ids: torch.Tensor | None = None) -> PhysicalRoutes:
        """Pick a physical slot for each route. An expert's tokens go to its replicas in round robin.

        The sum of a token's ids shifts its choice, so that batches of one token do not all go to the first replica.
        """
        if len(self._slots_by_rank) == 1:
            return PhysicalRoutes(self.slots[routes.ids], routes.weights, adapter_ids)
        entries = self.first[routes.ids]
        if self.has_remote_replicas:
            positions = torch.arange(self._dp_rank, self._dp_rank + routes.ids.shape[0], device=entries.device)
            entries = entries + (positions + routes.ids.sum(1))[:, None] % self.copies[routes.ids]
        return PhysicalRoutes(self.replicas[entries], routes.weights, adapter_ids)

    def to_local(self, routes: PhysicalRoutes) -> LocalRoutes:
        """Return the routes by local slot. Those to other ranks' slots become `SKIP`."""
        if self._is_identity:
            return LocalRoutes(routes.ids, routes.weights)
        return LocalRoutes(self.local[routes.ids], routes.weights)

    def routing(self, logits: torch.Tensor, bias: torch.Tensor | None) -> Routing:
        """Return what a backend needs to route, map to local slots and record the load by itself."""
        tables: Any = self._buffers  # faster than attribute lookups
        return Routing(logits, bias, tables["slots"], tables["load"])

    def record_load(self, routes: LogicalRoutes, needs_grad: bool = False) -> None:
        """Count each route, unless its weight is NaN, as it is for a padding row with non-finite logits."""
        counts = (routes.weights == routes.weights).long().flatten()
        # Only when a compiled graph runs can it tell whether it is being recomputed.
        count = _count_when_run if needs_grad and torch.compiler.is_compiling() else _count
        count(self.load, routes.ids.flatten(), counts)

    def total_load(self, groups: Iterable[Group], reset: bool) -> torch.Tensor:
        """Return the load of each logical expert, summed over `groups`."""
        load = self.load[: self.counts.num_logical_experts].clone()
        for group in groups:
            load = group.all_reduce(load)
        if reset:
            self.load.zero_()
        return load

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        return super()._apply(keeping_dtype(fn), recurse)  # Module.type() casts integers too


def is_recomputing() -> bool:
    """Whether this call is made during a backward pass, by activation checkpointing."""
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


def _count(load: torch.Tensor, ids: torch.Tensor, counts: torch.Tensor) -> None:
    if not is_recomputing():
        load.scatter_add_(0, ids, counts)


_count_when_run = torch.library.custom_op("moe_backends::count_load", _count, mutates_args=["load"])
