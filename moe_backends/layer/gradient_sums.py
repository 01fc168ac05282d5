"""Which ranks and slots the gradient of each of a layer's parameters is summed over.

After a backward pass, a parameter has the gradient of the sum of the losses of all ranks that have their own tokens.
"""

import math
import warnings
from collections.abc import Sequence

import torch

from moe_backends.backend import Weights
from moe_backends.layer.expert_map import ExpertMap
from moe_backends.layer.trainable import SHARDED_DIMS, TrainableAdapter
from moe_backends.parallel.gradients import sum_gradient, sum_replica_gradients
from moe_backends.parallel.group import Group
from moe_backends.parallel.token_dispatcher import TokenDispatcher


class GradientSums:
    """Each method returns the tensors that it is given, with autograd nodes that will sum their gradients.

    Attributes:
        is_averaged: Whether parameters get the gradient of the mean of the ranks' losses, instead of their sum.
    """

    def __init__(self, dispatcher: TokenDispatcher, expert_map: ExpertMap) -> None:
        self._dispatcher, self._expert_map = dispatcher, expert_map
        self.is_averaged = bool(dispatcher.ranks.options.average_gradients)

    def follow_wrapper(self, members: frozenset[int]) -> None:
        """Average too, unless the user has chosen, if DDP or FSDP averages over ranks of the layer's groups."""
        if self._dispatcher.ranks.options.average_gradients is None:
            self.is_averaged |= any(group.overlaps(members) for group in self._dispatcher.data_groups)

    def warn_of_own_tokens(self, wrapper: str, members: frozenset[int]) -> None:
        """Warn if DDP or FSDP spans ranks that must have the same tokens, since it usually gives each its own."""
        axes, data_groups = self._dispatcher.ranks.axes, self._dispatcher.data_groups
        if any(group.overlaps(members) for group in axes if group not in data_groups):
            warnings.warn(
                'moe_backends: the ranks of a tensor group, and with dispatch="replicated" those of an expert group, '
                f'must be given the same tokens. If {wrapper} gives each its own, use dispatch="all-to-all", and '
                "sequence_parallel=True for a tensor group",
                RuntimeWarning,
                stacklevel=1,
            )

    @property
    def divisor(self) -> int:
        return math.prod([group.size for group in self._dispatcher.data_groups]) if self.is_averaged else 1

    def of_input(self, tensor: torch.Tensor) -> torch.Tensor:
        """Take a tensor from which each of the ranks with the same tokens computes one term of the output."""
        return sum_gradient(tensor, self._dispatcher.term_groups)

    def of_router(self, tensor: torch.Tensor) -> torch.Tensor:
        """Take a parameter that every rank applies to its tokens in full."""
        return sum_gradient(tensor, self._dispatcher.data_groups, 1 / self.divisor)

    def of_experts(self, weights: Weights, is_shared: bool) -> Weights:
        shard = self._dispatcher.layout.shards[int(is_shared)]
        groups = self._dispatcher.shard_groups[int(is_shared)]
        return {
            # Only the first shard adds down's bias. The others have zeros, which must stay zeros.
            name: sum_gradient(tensor, (), 0.0)
            if name == "down_bias" and shard.start
            else self._of_part(tensor, not is_shared, groups)
            for name, tensor in weights.items()
        }

    def of_adapter(self, adapter: TrainableAdapter) -> Weights:
        groups = self._dispatcher.shard_groups[0]
        return {
            name: self._of_part(tensor, name not in adapter.shared, groups if name in SHARDED_DIMS else [])
            for name, tensor in adapter.factors.items()
        }

    def _of_part(self, tensor: torch.Tensor, has_slots: bool, shard_groups: Sequence[Group]) -> torch.Tensor:
        """Take a parameter that is sharded over `shard_groups`. With `has_slots`, it has a row for each local slot."""
        slot_groups = self._dispatcher.slot_groups if has_slots else []
        holders = [g for g in self._dispatcher.ranks.axes if g not in shard_groups and g not in slot_groups]
        tensor = sum_gradient(tensor, holders, 1 / self.divisor)
        if has_slots and self._expert_map.counts.num_redundant_experts:
            return sum_replica_gradients(tensor, self._expert_map.replica_tables, slot_groups)
        return tensor
