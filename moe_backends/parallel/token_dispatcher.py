"""Dispatch and combine over the tensor-parallel (TP) and expert-parallel (EP) groups."""

import functools
import math
from typing import Any, Self

import torch
import torch.distributed as dist
import torch.nn.functional as F

from moe_backends.backend import Batch
from moe_backends.config import MoEConfig
from moe_backends.parallel.all_gather import AllGather
from moe_backends.parallel.capacity import check_capturable, check_overflow, defer_overflow, pad_to_capacity
from moe_backends.parallel.gradients import DifferentiableExchange
from moe_backends.parallel.group import Group
from moe_backends.parallel.options import DISPATCHERS
from moe_backends.parallel.protocol import Dispatcher, DispatchSpec, Exchange
from moe_backends.parallel.rank_layout import Position, RankLayout, slots_of_ranks
from moe_backends.parallel.ranks import LayerId, Ranks
from moe_backends.parallel.recovery import Progress
from moe_backends.parallel.replicated import Replicated
from moe_backends.routes import PhysicalRoutes
from moe_backends.specs import experts_specs


class TokenDispatcher:
    """Sends tokens to their experts' ranks, through the dispatcher `tp` and then `ep`. Outputs return in reverse.

    Attributes:
        layout: The experts and shards that this rank holds.
        moves_tokens: Whether either dispatcher sends tokens to other ranks.
        reduce_groups: The groups over which the combined output still needs an all-reduce.
        dp_groups: The groups whose ranks are given different tokens, as in data parallelism.
        dp_rank: This rank's index among all the ranks of `dp_groups`.
        data_groups: `dp_groups` and the replica group: all whose ranks have losses of their own.
        term_groups: `reduce_groups`, each as a `Group`.
        slot_groups: The groups whose ranks hold different slots.
        shard_groups: For each of `layout.shards`, the groups whose ranks hold the other shards.
    """

    def __init__(self, config: MoEConfig, ranks: Ranks) -> None:
        options, experts, tensor = ranks.options, ranks.expert, ranks.tensor
        self.ranks, self.tp, self.ep = ranks, _tp_dispatcher(ranks), _ep_dispatcher(config, ranks)
        ep_reduce = _reduce_groups(self.ep)
        if options.sequence_parallel and ep_reduce:
            raise ValueError("sequence_parallel needs a dispatcher whose output needs no all-reduce")
        self.layout = RankLayout.at(
            config,
            options,
            Position(experts.rank, experts.size),
            Position(tensor.rank, tensor.size),
            [Position(group.rank(), group.size()) for group in ep_reduce],
        )
        self.moves_tokens = not (isinstance(self.tp, Replicated) and isinstance(self.ep, Replicated))
        self.reduce_groups = (*ep_reduce, *_reduce_groups(self.tp))
        self.dp_groups = [g for g in (experts, tensor) if g.size > 1 and g.process_group not in self.reduce_groups]
        self.dp_rank = functools.reduce(lambda index, group: index * group.size + group.rank, self.dp_groups, 0)
        self.data_groups = [g for g in ranks.axes if g in self.dp_groups or g is ranks.replica]
        self.term_groups = [Group(group) for group in self.reduce_groups]
        routed, *shared = self.layout.shards
        self.slot_groups = [g for g in ranks.axes if g is experts or (g is tensor and routed.is_whole)]
        sharing = [g for g in ranks.axes if g is tensor or g not in self.data_groups]
        self.shard_groups = [[] if routed.is_whole else [tensor], *([] if s.is_whole else sharing for s in shared)]

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def dispatch(
        self,
        x: torch.Tensor,
        routes: PhysicalRoutes,
        addend: torch.Tensor | None,
        capacity: int | None,
        progress: Progress,
        layer_id: LayerId,
        anchor: torch.Tensor | None = None,
    ) -> "DispatchHandle":
        """Start sending x [T, H] to the ranks of its experts. `addend` [T, H] stays here, and joins the output.

        A call that needs gradients passes as `anchor` a tensor that requires them; see `DifferentiableExchange`.
        """
        capacity = (capacity or self.ranks.options.capacity) if self.moves_tokens else None
        return DispatchHandle(self, x, routes, addend, capacity, progress, layer_id, anchor)


class DispatchHandle:
    """One call's tokens in flight. Call `receive` and then `combine`, once each.

    Attributes:
        x: The tokens after the TP dispatch and before the EP one. The shared expert runs on these.
    """

    def __init__(
        self,
        dispatcher: TokenDispatcher,
        x: torch.Tensor,
        routes: PhysicalRoutes,
        addend: torch.Tensor | None,
        capacity: int | None,
        progress: Progress,
        layer_id: LayerId,
        anchor: torch.Tensor | None,
    ) -> None:
        self._ranks, self._step, self._capacity = dispatcher.ranks, progress.step, capacity
        self._tokens, self._has_adapters = x.shape[0], routes.adapters is not None
        if capacity is not None:
            check_capturable(x, capacity)
            self._layer_id, self._shares_tokens = layer_id, not dispatcher.dp_groups
            x, routes, addend = pad_to_capacity(x, routes, addend, capacity)
        self._tp = progress.step(_start, dispatcher.tp, x, routes, capacity is not None, anchor)
        (self.x, self._addend, _), routes = progress.step(self._tp.receive, addend)
        self._ep = progress.step(_start, dispatcher.ep, self.x, routes, capacity is not None, anchor)

    def receive(self, addend: torch.Tensor | None) -> tuple[Batch, PhysicalRoutes]:
        """Wait for this rank's tokens and their routes. `addend` has a row for each of `x`, and joins the output."""
        if self._addend is not None:
            addend = self._addend if addend is None else self._addend + addend
        batch, self._received = self._step(self._ep.receive, addend)
        if self._has_adapters:
            if self._received.adapters is None:
                raise RuntimeError("this dispatcher does not carry the routes' adapters; use another")
            batch = Batch(batch.x, batch.addend, self._received.adapters)
        return batch, self._received

    def combine(self, rows: torch.Tensor) -> torch.Tensor:
        """Send back the experts' output for each received token. Return the output for the dispatched ones, [T, H]."""
        y = self._step(self._tp.combine, self._step(self._ep.combine, rows))
        if self._capacity is None:
            return y
        check_overflow(self._tokens, self._capacity, self._received, self._ranks, self._shares_tokens)
        if self._tokens > self._capacity:
            defer_overflow(self._tokens, self._capacity, self._ranks, self._layer_id)
            return F.pad(y[:0], (0, 0, 0, self._tokens), value=math.nan)  # which keeps this rank in the backward pass
        return y[: self._tokens]


def _start(
    dispatcher: Dispatcher, x: torch.Tensor, routes: PhysicalRoutes, even: bool, anchor: torch.Tensor | None
) -> Exchange:
    if anchor is None or isinstance(dispatcher, Replicated):
        return dispatcher.dispatch(x, routes, even)
    detached = PhysicalRoutes(routes.ids, routes.weights.detach(), routes.adapters)
    return DifferentiableExchange(dispatcher.dispatch(x.detach(), detached, even), x, routes.weights, anchor)


def _tp_dispatcher(ranks: Ranks) -> Dispatcher:
    group = ranks.tensor.process_group
    return (AllGather if ranks.options.sequence_parallel and group is not None else Replicated)(DispatchSpec(group))


def _ep_dispatcher(config: MoEConfig, ranks: Ranks) -> Dispatcher:
    choice, group, spec = ranks.options.dispatch, ranks.expert.process_group, experts_specs(config)[0]
    build = Replicated if group is None else DISPATCHERS[choice] if isinstance(choice, str) else choice
    quantization = spec.quantization
    inputs = quantization.format.inputs if quantization and not quantization.static_activations else None
    if inputs and inputs.scale == "e4m3":  # the experts would round such tokens differently the second time
        inputs = None
    return build(DispatchSpec(group, slots_of_ranks(config, ranks.expert.size), inputs, spec))


def _reduce_groups(dispatcher: Any) -> tuple[dist.ProcessGroup, ...]:
    """Read the attribute under either of its names. Dispatchers that were written for release 0.1.0 call it `owed`."""
    return tuple(dispatcher.owed if hasattr(dispatcher, "owed") else dispatcher.reduce_groups)
