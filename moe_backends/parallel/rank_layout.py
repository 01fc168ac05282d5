"""Which experts and shards one rank holds. This is plain arithmetic, and needs no process group."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from moe_backends.config import MoEConfig
from moe_backends.parallel.options import Parallel
from moe_backends.parallel.placement import divide
from moe_backends.parallel.sharding import Shard, shard_for
from moe_backends.specs import ExpertsSpec, experts_specs


class Position(NamedTuple):
    """A rank within a group."""

    rank: int
    size: int


@dataclass(frozen=True)
class RankLayout:
    """One rank's part of a layer.

    Attributes:
        slots_by_rank: The physical slots of each expert-parallel rank. If the experts cannot be sharded, the
            tensor-parallel ranks divide whole experts among them, and each of those has an entry of its own.
        rank: This rank's index in `slots_by_rank`.
        shards: This rank's shard of the routed experts, and then of the shared expert if there is one.
        shared_offset, shared_stride: This rank runs the shared expert on `tokens[shared_offset::shared_stride]`.
        local_route_fraction: As in `ExpertsSpec`.
    """

    slots_by_rank: tuple[range, ...]
    rank: int
    shards: tuple[Shard, ...]
    shared_offset: int
    shared_stride: int
    local_route_fraction: float

    @classmethod
    def at(
        cls, config: MoEConfig, options: Parallel, experts: Position, tensor: Position, replicated: Sequence[Position]
    ) -> Self:
        """Return the layout of a rank. `replicated` are the groups, besides `tensor`, whose ranks share its tokens."""
        routed, *shared = experts_specs(config)
        slots_by_rank, rank = slots_of_ranks(config, experts.size), experts.rank
        shard = shard_for(routed, tensor.size, tensor.rank, options.round_per_shard)
        if shard is None:
            if len(slots_by_rank[-1]) < tensor.size:
                raise ValueError(
                    f"experts of width {routed.intermediate_size} in {config.quantization or config.dtype} cannot be "
                    f"sharded {tensor.size} ways without changing the output, and {len(slots_by_rank[-1])} slots are "
                    "too few to give each rank a whole expert; use a smaller tensor_group, or add num_redundant_experts"
                )
            slots_by_rank = tuple(part for slots in slots_by_rank for part in divide(slots, tensor.size))
            rank = rank * tensor.size + tensor.rank

        # All the ranks that see a token must together add its shared expert's output once. They shard that expert if
        # they can, and otherwise divide the tokens.
        offset, stride = tensor.rank, tensor.size
        for group in replicated:
            offset, stride = offset * group.size + group.rank, stride * group.size
        # Only the latent tokens are gathered, so each rank runs the shared expert on its own tokens.
        if config.latent_size and options.sequence_parallel:
            offset, stride = 0, 1
        shards = [shard or Shard.whole(routed)]
        for spec in shared:
            shards.append(shard_for(spec, stride, offset, options.round_per_shard) or Shard.whole(spec))
            if not shards[-1].is_whole:
                offset, stride = 0, 1

        fraction = len(slots_by_rank[rank]) / config.num_physical_experts
        if options.dispatch == "all-to-all" and options.capacity is None:  # only tokens with a local route arrive
            fraction /= 1 - math.pow(1 - 1 / experts.size, config.top_k)
        return cls(slots_by_rank, rank, tuple(shards), offset, stride, fraction)

    @property
    def slots(self) -> range:
        """This rank's physical slots."""
        return self.slots_by_rank[self.rank]

    def specs(self, config: MoEConfig) -> list[ExpertsSpec]:
        """Return `experts_specs(config)`, narrowed to this rank's slots and shards."""
        routed, *shared = (shard.of(spec) for shard, spec in zip(self.shards, experts_specs(config), strict=True))
        fraction = self.local_route_fraction
        return [dataclasses.replace(routed, num_local_experts=len(self.slots), local_route_fraction=fraction), *shared]


def slots_of_ranks(config: MoEConfig, ranks: int) -> tuple[range, ...]:
    """Return the physical slots of each of `ranks` expert-parallel ranks."""
    if ranks > config.num_physical_experts:
        raise ValueError(
            f"expert_group has {ranks} ranks for {config.num_physical_experts} slots, and each needs one; "
            "use a smaller group, or add num_redundant_experts"
        )
    return divide(range(config.num_physical_experts), ranks)
