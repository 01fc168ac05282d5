"""Which part of a layer one rank holds. This is arithmetic, and needs no process group."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from moe_backends.config import MoEConfig
from moe_backends.parallel.options import Parallel
from moe_backends.parallel.placement import divide
from moe_backends.parallel.sharding import Shard, cut
from moe_backends.specs import ExpertsSpec, experts_specs


class Position(NamedTuple):
    """In a group."""

    rank: int
    size: int


@dataclass(frozen=True)
class Holding:
    """Attributes:
    holders: The physical slots of each expert rank. Where the width cannot be cut, those of each tensor rank in it.
    holder: This rank's index there.
    shards: Of the routed experts, then of the shared one if there is one.
    turn, turns: This rank runs the shared expert on every `turns`-th token, from number `turn`.
    live_share: As in `ExpertsSpec`.
    """

    holders: tuple[range, ...]
    holder: int
    shards: tuple[Shard, ...]
    turn: int
    turns: int
    live_share: float

    @staticmethod
    def at(
        config: MoEConfig, options: Parallel, experts: Position, tensor: Position, sharers: Sequence[Position]
    ) -> "Holding":
        """`sharers` are the groups beside the tensor one whose ranks all see the same tokens."""
        routed, *shared = experts_specs(config)
        holders, holder = slots_of_ranks(config, experts.size), experts.rank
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
        for group in sharers:
            turn, turns = turn * group.size + group.rank, turns * group.size
        shards = [shard or Shard.whole(routed)]
        for spec in shared:
            shards.append(cut(spec, turns, turn, options.round_per_shard) or Shard.whole(spec))
            if not shards[-1].is_whole:
                turn, turns = 0, 1

        live_share = len(holders[holder]) / config.num_physical_experts
        if options.dispatch == "all-to-all" and options.capacity is None:  # only tokens with a route here arrive
            live_share /= 1 - math.pow(1 - 1 / experts.size, config.top_k)
        return Holding(holders, holder, tuple(shards), turn, turns, live_share)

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
