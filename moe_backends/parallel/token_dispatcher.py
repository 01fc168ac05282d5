"""A rank's part of a layer, with the dispatchers that bring it tokens."""

import functools
from dataclasses import dataclass
from typing import Self

import torch.distributed as dist

from moe_backends.config import MoEConfig
from moe_backends.parallel.all_gather import AllGather
from moe_backends.parallel.group import Group
from moe_backends.parallel.options import DISPATCHERS
from moe_backends.parallel.protocol import Dispatcher, DispatchSpec
from moe_backends.parallel.rank_layout import Holding, Position, slots_of_ranks
from moe_backends.parallel.ranks import Ranks
from moe_backends.parallel.replicated import Replicated
from moe_backends.specs import ExpertsSpec, experts_specs


@dataclass(frozen=True)
class Share(Holding):
    """Tokens pass `over_tensor` and then `over_experts`, and outputs return the other way.

    Attributes:
        exchanges: Whether either of them moves any.
        owed: The groups over which the output must then be summed.
        apart: The groups whose ranks are given different tokens.
        first_replica: Where this rank's tokens start in taking turns among replicas.
    """

    over_tensor: Dispatcher
    over_experts: Dispatcher
    exchanges: bool
    owed: tuple[dist.ProcessGroup, ...]
    apart: tuple[Group, ...]
    first_replica: int

    @classmethod
    def of(cls, config: MoEConfig, ranks: Ranks) -> "Share":
        options, experts, tensor = ranks.options, ranks.expert, ranks.tensor
        over_tensor, over_experts = _dispatchers(experts_specs(config)[0], slots_of_ranks(config, experts.size), ranks)
        sharers = [Position(group.rank(), group.size()) for group in over_experts.owed]
        holding = Holding.at(
            config, options, Position(experts.rank, experts.size), Position(tensor.rank, tensor.size), sharers
        )
        owed = (*over_experts.owed, *over_tensor.owed)
        apart = tuple(group for group in (experts, tensor) if group.size > 1 and group.process_group not in owed)
        first = functools.reduce(lambda index, group: index * group.size + group.rank, apart, 0)
        return cls(
            over_tensor=over_tensor,
            over_experts=over_experts,
            exchanges=not (isinstance(over_tensor, Replicated) and isinstance(over_experts, Replicated)),
            owed=owed,
            apart=apart,
            first_replica=first,
            **vars(holding),
        )

    def __deepcopy__(self, memo: object) -> Self:
        return self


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
