"""The weights of a set of experts, in a backend's layout."""

from collections.abc import Mapping, Sequence

import torch
from torch import nn

from moe_backends.backend import Weights
from moe_backends.runner import Runner


class ExpertBank(nn.Module):
    """One parameter per tensor of the layout, with the slot first. Every write is in place."""

    def __init__(self, runner: Runner) -> None:
        super().__init__()
        self.runner = runner
        for name, tensor in runner.experts.allocate().items():
            self.register_parameter(name, nn.Parameter(tensor, requires_grad=False))

    @property
    def weights(self) -> Weights:
        return self._parameters  # type: ignore[return-value]  # none of them is None

    def load(self, tensors: Mapping[str, torch.Tensor], logical_ids: Sequence[int]) -> None:
        """Fill each slot from `tensors`, which are indexed by logical expert."""
        for slot, logical_id in enumerate(logical_ids):
            expert = {name: tensor[logical_id] for name, tensor in tensors.items()}
            self.runner.experts.load(self.weights, slot, expert)

    def move(self, sources: Sequence[int]) -> None:
        """Give each slot what slot `sources[slot]` holds now, gradients too. All is read before any write."""
        targets = [slot for slot, source in enumerate(sources) if slot != source]
        tensors = [t for weight in self.weights.values() for t in (weight, weight.grad) if t is not None]
        moving = [(tensor, tensor[[sources[slot] for slot in targets]]) for tensor in tensors]
        for tensor, rows in moving:
            tensor[targets] = rows

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={list(tensor.shape)}" for name, tensor in self.weights.items())
