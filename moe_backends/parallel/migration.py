"""Moving experts between slots and ranks in a rebalance, in place and through a bounded buffer."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from moe_backends.parallel.dtensors import gathered, write_back
from moe_backends.parallel.group import Group
from moe_backends.parallel.placement import Placement
from moe_backends.parallel.ranks import Ranks
from moe_backends.parallel.recovery import Progress, report_error

PIECE_BYTES = 2**25  # a rank holds up to three pieces at once

_Rank = tuple[int, int]  # in the expert group and in the tensor group


class _Slot(NamedTuple):
    rank: _Rank
    local_slot: int


class _Move(NamedTuple):
    source: _Slot
    target: _Slot

    @property
    def stops(self) -> tuple[_Rank, _Rank, _Rank]:
        """The ranks that the expert visits. It crosses the expert group first, and then the tensor group."""
        return self.source.rank, (self.target.rank[0], self.source.rank[1]), self.target.rank


class _Hop(NamedTuple):
    group: Group
    picks: torch.Tensor
    sent: list[int]
    received: list[int]


class Migration:
    """The transfers that turn one placement into another. Every rank computes the same plan.

    The same piece of every moving expert travels at once, and is read before any is written. So experts can swap
    slots in any cycle, and no spare slot is needed.
    """

    def __init__(
        self, old: Placement, new: Placement, slots_by_rank: Sequence[range], ranks: Ranks, device: torch.device
    ) -> None:
        ways, here = len(slots_by_rank) // ranks.expert.size, (ranks.expert.rank, ranks.tensor.rank)
        slots = [
            _Slot((rank // ways, rank % ways if ways > 1 else here[1]), index)
            for rank, span in enumerate(slots_by_rank)
            for index in range(len(span))
        ]
        moves, self._groups = _plan(old, new, slots), ranks.groups
        self._most = max(Counter(stop for move in moves for stop in enumerate(move.stops)).values(), default=0)
        self._hops: list[_Hop] = []
        rows = {move: move.source.local_slot for move in moves}
        for axis, group in enumerate((ranks.expert, ranks.tensor)[: 1 + (ways > 1)]):
            outgoing = sorted((m for m in moves if m.stops[axis] == here), key=lambda m: m.stops[axis + 1])
            incoming = sorted((m for m in moves if m.stops[axis + 1] == here), key=lambda m: m.stops[axis])
            sent = [sum(m.stops[axis + 1][axis] == peer for m in outgoing) for peer in range(group.size)]
            received = [sum(m.stops[axis][axis] == peer for m in incoming) for peer in range(group.size)]
            picks = torch.tensor([rows[move] for move in outgoing], dtype=torch.int64, device=device)
            self._hops.append(_Hop(group, picks, sent, received))
            rows = {move: row for row, move in enumerate(incoming)}
        self._targets = torch.tensor([move.target.local_slot for move in rows], dtype=torch.int64, device=device)
        if moves:  # Run out of memory now, if at all, while the old placement is still intact.
            torch.empty(3 * PIECE_BYTES, dtype=torch.uint8, device=device)

    def run(self, tensors: Iterable[torch.Tensor]) -> None:
        """Move the rows of `tensors`, each of which has the local slot as its first dimension."""
        progress = Progress()
        try:
            self._move(tensors, progress)
        except BaseException:
            report_error(self._groups, "moving experts", progress)
            raise

    def _move(self, tensors: Iterable[torch.Tensor], progress: Progress) -> None:
        for own in tensors if self._most else ():
            tensor = gathered(own).to(self._targets.device)  # FSDP shards by slot, and an optimizer may offload
            rows = tensor.unsqueeze(1) if tensor.dim() == 1 else tensor
            for piece in rows.split(max(1, PIECE_BYTES // (self._most * rows[0, 0].nbytes)), 1):
                moving = piece
                for hop in self._hops:
                    moving = progress.step(hop.group.all_to_all, moving[hop.picks], hop.sent, hop.received)()
                piece[self._targets] = moving
            if tensor is not own:
                write_back(own, tensor)


def _plan(old: Placement, new: Placement, slots: Sequence[_Slot]) -> list[_Move]:
    """Copy each expert from its new rank if that has a replica, and otherwise from the rank that has sent fewest."""
    copies, sent, moves = defaultdict(list), Counter[_Rank](), []
    for slot, logical_id in zip(slots, old.logical_ids, strict=True):
        copies[logical_id].append(slot)
    for target, before, after in zip(slots, old.logical_ids, new.logical_ids, strict=True):
        if before != after:
            source = min(copies[after], key=lambda slot: (slot.rank != target.rank, sent[slot.rank]))
            sent[source.rank] += source.rank != target.rank
            moves.append(_Move(source, target))
    return moves
