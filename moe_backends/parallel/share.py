"""Which part of a layer one rank holds, and which dispatchers bring it tokens."""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Self

import torch.distributed as dist

from moe_backends.config import MoEConfig
from moe_backends.parallel.all_gather import AllGather
from moe_backends.parallel.group import Group
from moe_backends.parallel.options import DISPATCHERS
from moe_backends.parallel.protocol import Dispatcher, DispatchSpec
from moe_backends.parallel.ranks import Ranks
from moe_backends.parallel.replicated import Replicated
from moe_backends.placement import divide
from moe_backends.sharding import Shard, cut
from moe_backends.specs import ExpertsSpec, experts_specs


@dataclass(frozen=True)
class Share:
    """Tokens pass `over_tensor` and then `over_experts`, and outputs return the other way.

    Attributes:
        owed: The groups over which the output must then be summed.
        apart: The groups whose ranks are given different tokens.
        first_replica: Where this rank's tokens start in taking turns among replicas.
        holders: The physical slots of each expert rank. Where the width cannot be cut, those of each tensor rank in it.
        holder: This rank's index there.
        shards: Of the routed experts, then of the shared one if there is one.
        turn, turns: This rank runs the shared expert on every `turns`-th token, from number `turn`.
        live_share: As in `ExpertsSpec`.
    """

    over_tensor: Dispatcher
    over_experts: Dispatcher
    owed: tuple[dist.ProcessGroup, ...]
    apart: tuple[Group, ...]
    first_replica: int
    holders: tuple[range, ...]
    holder: int
    shards: tuple[Shard, ...]
    turn: int
    turns: int
    live_share: float

    @classmethod
    def of(cls, config: MoEConfig, ranks: Ranks) -> "Share":
        options, experts, tensor = ranks.options, ranks.expert, ranks.tensor
        routed, *shared = experts_specs(config)
        holders, holder = slots_of_ranks(config, experts.size), experts.rank
        over_tensor, over_experts = _dispatchers(routed, holders, ranks)
        shard = cut(routed, tensor.size, tensor.rank, options.round_per_shard)
        if shard is None:
            if len(holders[-1]) < tensor.size:
                raise ValueError(
                    f"experts of width {routed.intermediate_size} in {config.quantization or config.dtype} cannot be "
                    f"cut {tensor.size} ways without changing the output, and a rank's {len(holders[-1])} slots are "
                    "too few to deal out whole; use a smaller tensor_group, or add num_redundant_experts"
                )
            holders = tuple(part for slots in holders for part in divide(slots, tensor.size))
            holder = holder * tensor.size + tensor.rank

        # These ranks all see a token, so between them they must add its shared output once.
        turn, turns = tensor.rank, tensor.size
        for group in over_experts.owed:
            turn, turns = turn * group.size() + group.rank(), turns * group.size()
        shards = [shard or Shard.whole(routed)]
        for spec in shared:
            shards.append(cut(spec, turns, turn, options.round_per_shard) or Shard.whole(spec))
            if not shards[-1].is_whole:
                turn, turns = 0, 1

        live_share = len(holders[holder]) / config.num_physical_experts
        if options.dispatch == "all-to-all" and options.capacity is None:  # only tokens with a route here arrive
            live_share /= 1 - math.pow(1 - 1 / experts.size, config.top_k)
        owed = (*over_experts.owed, *over_tensor.owed)
        apart = tuple(group for group in (experts, tensor) if group.size > 1 and group.process_group not in owed)
        first = functools.reduce(lambda index, group: index * group.size + group.rank, apart, 0)
        return cls(
            over_tensor, over_experts, owed, apart, first, holders, holder, tuple(shards), turn, turns, live_share
        )

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @property
    def exchanges(self) -> bool:
        return not (isinstance(self.over_tensor, Replicated) and isinstance(self.over_experts, Replicated))

    def specs(self, config: MoEConfig) -> list[ExpertsSpec]:
        """`experts_specs`, cut down to this rank."""
        routed, *shared = (shard.of(spec) for shard, spec in zip(self.shards, experts_specs(config), strict=True))
        slots = len(self.holders[self.holder])
        return [dataclasses.replace(routed, num_local_experts=slots, live_share=self.live_share), *shared]


def slots_of_ranks(config: MoEConfig, ranks: int) -> tuple[range, ...]:
    if ranks > config.num_physical_experts:
        raise ValueError(
            f"expert_group has {ranks} ranks for {config.num_physical_experts} slots, and each needs one; "
            "use a smaller group, or add num_redundant_experts"
        )
    return divide(range(config.num_physical_experts), ranks)


def _dispatchers(spec: ExpertsSpec, slots: tuple[range, ...], ranks: Ranks) -> tuple[Dispatcher, Dispatcher]:
    options, experts, tensor = ranks.options, ranks.expert.process_group, ranks.tensor.process_group
    build = DISPATCHERS[options.dispatch] if isinstance(options.dispatch, str) else options.dispatch
    quantization = spec.quantization
    inputs = quantization.format.inputs if quantization and not quantization.static_activations else None
    over_experts = (Replicated if experts is None else build)(DispatchSpec(experts, slots, inputs, spec))
    if options.sequence_parallel and over_experts.owed:
        raise ValueError("sequence_parallel needs a dispatcher that leaves no sum owing")
    gathers = options.sequence_parallel and tensor is not None
    return (AllGather if gathers else Replicated)(DispatchSpec(tensor)), over_experts
