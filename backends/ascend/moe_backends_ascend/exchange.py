"""A token dispatcher on MC2, Ascend's fused operators that send tokens to their experts' ranks and sort them there."""

import math
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from moe_backends.backend import Batch
from moe_backends.base.checks import check_type
from moe_backends.parallel.all_gather import sum_terms
from moe_backends.parallel.all_to_all import AllToAll
from moe_backends.parallel.group import Group
from moe_backends.parallel.protocol import Dispatcher, DispatchSpec, Exchange
from moe_backends.routes import SKIP, STRAY, PhysicalRoutes
from moe_backends_ascend import machine
from moe_backends_ascend.chips import Chip, Npu
from moe_backends_ascend.gemm import slot_of_each_row
from moe_backends_ascend.pipeline import SortedBatch


class FusedExchange:
    """Use it as `Parallel(expert_group, dispatch=FusedExchange(group))`. Batches too long for MC2 use all-to-all.

    Args:
        group: A second process group with the same ranks as the expert group, because no other collective may use
            MC2's group. All layers may share it.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        check_type("group", group, dist.ProcessGroup)
        self._group = group

    def __call__(self, spec: DispatchSpec) -> Dispatcher:
        assert spec.group is not None
        if spec.group is self._group or _members(spec.group) != _members(self._group):
            raise ValueError(
                "FusedExchange needs a group of its own with the ranks of expert_group; see dist.new_group"
            )
        npu = machine.find_npu()
        if reasons := _refusals(spec, npu.chip):
            raise ValueError(f'FusedExchange on the {npu.chip.name} {"; ".join(reasons)}. Use dispatch="all-to-all"')
        return _Dispatcher(spec, npu, communicator(self._group))


def communicator(group: dist.ProcessGroup) -> str:
    backend: Any = group._get_backend(torch.device("npu"))
    return backend.get_hccl_comm_name(group.rank())


def _members(group: dist.ProcessGroup) -> list[int]:
    return dist.get_process_group_ranks(group)


def _refusals(spec: DispatchSpec, chip: Chip) -> list[str]:
    limits, experts, ranks, slots = chip.exchange, spec.experts, len(spec.slots), spec.slots[-1].stop
    assert experts is not None
    if limits is None:
        return ["is not supported, as that chip has no MC2 operators"]
    widths = f"{limits.hidden.start} to {limits.hidden[-1]} in steps of {limits.hidden.step}"
    rules = {
        f"cannot span {ranks} ranks": ranks in limits.ranks,
        f"needs equal slots on all ranks, and {ranks} ranks cannot share {slots}": slots % ranks == 0,
        f"supports up to {limits.slots} slots": slots <= limits.slots,
        f"needs top_k <= {limits.top_k} and <= the number of slots": experts.top_k <= min(limits.top_k, slots),
        f"needs a hidden_size of {widths}": experts.hidden_size in limits.hidden,
        "supports only bfloat16 and float16": experts.dtype.itemsize == 2,
        "cannot apply the routing weight on the input": not experts.weight_on_input,
    }
    return [reason for reason, is_met in rules.items() if not is_met]


class _Dispatcher:
    reduce_groups: tuple[dist.ProcessGroup, ...] = ()

    def __init__(self, spec: DispatchSpec, npu: Npu, name: str) -> None:
        assert npu.chip.exchange is not None
        self.ops, self.limits = npu.ops, npu.chip.exchange
        self._group, self._all_to_all = Group(spec.group), AllToAll(spec)
        self.local_slots, self.slots = spec.slots[self._group.rank], spec.slots[-1].stop
        self.group_args = name, self._group.size, self._group.rank, self.slots

    def dispatch(self, x: torch.Tensor, routes: PhysicalRoutes, even: bool) -> Exchange:
        """Pad to the longest rank's batch. MC2 can mask routes only if all ranks have the same, nonzero token count."""
        if routes.adapters is not None:
            raise ValueError('FusedExchange cannot carry adapters. Use dispatch="all-to-all"')
        tokens = len(x) if even else max(self._group.all_gather_counts(len(x), x.device))
        if tokens > self.limits.tokens:
            return self._all_to_all.dispatch(x, routes, even)
        return _Exchange(self, x, routes, max(1, tokens))


class _Exchange:
    def __init__(self, dispatcher: _Dispatcher, x: torch.Tensor, routes: PhysicalRoutes, tokens: int) -> None:
        self._dispatcher, self._count, padding = dispatcher, len(x), (0, 0, 0, tokens - len(x))
        self._has_invalid_id = (routes.ids == STRAY).any(1, keepdim=True)
        self._ids, self._weights, self._mask = _deduplicate(
            F.pad(routes.ids, padding, value=SKIP), F.pad(routes.weights, padding)
        )
        carried = self._weights if dispatcher.limits.carries_weights else None
        self._rows, _, self._assist, self._counts, self._sent, _, self._carried = (
            dispatcher.ops.npu_moe_distribute_dispatch_v2(
                F.pad(x, padding), self._ids, *dispatcher.group_args, x_active_mask=self._mask, expert_scales=carried,
                comm_alg=dispatcher.limits.algorithm,
            )
        )  # fmt: skip

    def receive(self, addend: torch.Tensor | None) -> tuple[Batch, PhysicalRoutes]:
        """Return the sorted rows, with routes that any backend can run. Ascend's uses `SortedBatch.counts` instead."""
        self._addend, local_slots, batch = addend, self._dispatcher.local_slots, SortedBatch(self._rows)
        batch.counts = self._counts
        slots = local_slots.start + slot_of_each_row(self._counts, len(self._rows))
        ids = F.pad(slots.where(slots < local_slots.stop, SKIP)[:, None], (0, self._ids.shape[1] - 1), value=SKIP)
        return batch, PhysicalRoutes(ids, torch.ones_like(ids, dtype=torch.float32))

    def combine(self, rows: torch.Tensor) -> torch.Tensor:
        dispatcher = self._dispatcher
        total = dispatcher.ops.npu_moe_distribute_combine_v2(
            rows, self._ids, self._assist, self._sent, self._weights, *dispatcher.group_args, x_active_mask=self._mask,
            expand_scales=self._carried if dispatcher.limits.carries_weights else None,
            comm_alg=dispatcher.limits.algorithm,
        )  # fmt: skip
        # The operator leaves the output undefined for a token with no route.
        total = total.where(self._mask.any(1, keepdim=True), 0)[: self._count]
        return sum_terms(total.masked_fill(self._has_invalid_id, math.nan)[None], self._addend)


def _deduplicate(ids: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return ids, weights and a mask for MC2, which needs a token's ids to be in range and distinct, even if masked.

    A repeated slot gets the sum of its weights. Masked routes are given slots that the token does not use.
    """
    picks = torch.arange(ids.shape[1], device=ids.device)
    is_same = ids[:, :, None] == ids[:, None, :]
    mask = (ids >= 0) & ~(is_same & (picks < picks[:, None])).any(2)
    weights = weights[:, None, :].where(is_same & mask[:, :, None], 0).sum(2)
    unused = (ids[:, :, None] == picks).any(1).float().argsort(dim=1, stable=True)
    spare = unused.gather(1, ((~mask).cumsum(1) - 1).clamp(min=0))
    return ids.where(mask, spare).int(), weights, mask
