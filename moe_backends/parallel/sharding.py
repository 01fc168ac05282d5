"""Cutting experts along their width, the intermediate size, so that the parts' outputs add up to the whole's."""

import dataclasses
import math
from dataclasses import dataclass

import torch

from moe_backends.parallel.placement import divide
from moe_backends.quantization.elements import ELEMENTS
from moe_backends.specs import ExpertsSpec


@dataclass(frozen=True)
class Shard:
    """Rows `start` to `end` of gate and of up, out of `width`, and the same columns of down."""

    start: int
    end: int
    width: int

    @classmethod
    def whole(cls, spec: ExpertsSpec) -> "Shard":
        return cls(0, spec.intermediate_size, spec.intermediate_size)

    @property
    def is_whole(self) -> bool:
        return self.end - self.start == self.width

    def of(self, spec: ExpertsSpec) -> ExpertsSpec:
        return dataclasses.replace(spec, intermediate_size=self.end - self.start)

    def take(self, spec: ExpertsSpec, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """This shard of one of an expert's `ExpertsSpec.tensors`. One that was cut already stays as it is."""
        if name == "down_bias" and self.start:  # the first shard adds it
            return torch.zeros_like(tensor)
        covered = _covered(spec, name)
        if covered is None:
            return tensor
        span, whole = slice(self.start // covered, -(-self.end // covered)), -(-self.width // covered)
        if name.startswith("down"):
            return tensor[:, span] if tensor.shape[1] == whole else tensor
        parts = tensor.unflatten(0, (spec.activation.parts, -1))
        return parts[:, span].flatten(0, 1) if parts.shape[1] == whole else tensor


def cut(spec: ExpertsSpec, ways: int, index: int, round_per_shard: bool) -> Shard | None:
    """Shard number `index`, in whole quantization blocks. None if no cut leaves the output as it is."""
    width, quantization = spec.intermediate_size, spec.quantization
    if ways == 1:
        return Shard.whole(spec)
    block = math.lcm(*(_covered(spec, name) or 1 for name in spec.tensors))
    if quantization is not None:
        inputs = quantization.format.inputs
        rounds_whole_rows = inputs and inputs.group_size == "channel" and not quantization.static_activations
        if quantization.group_index or (rounds_whole_rows and not round_per_shard):
            return None
    # Kernels are quickest on multiples of 32, then of 8. Those are used where the shards stay about even.
    block = next((size for size in (32, 8) if size % block == 0 and width >= 4 * ways * size), block)
    blocks = range(-(-width // block))
    if len(blocks) < ways:
        return None
    own = divide(blocks, ways)[index]
    return Shard(own.start * block, min(own.stop * block, width), width)


def _covered(spec: ExpertsSpec, name: str) -> int | None:
    """How much of the width one entry of a tensor stands for. None if every shard needs the whole tensor."""
    quantization = spec.quantization
    if name in ("gate_up", "gate_up_bias", "gate_up_zero") or (name == "down" and quantization is None):
        return 1
    if quantization is None:
        return None
    grid, group = quantization.format.weights, quantization.group_size
    by_group = group if isinstance(group, int) else None
    sizes = {"gate_up_scale": grid.group_rows, "down": 8 // ELEMENTS[grid.element].bits}
    return (sizes | {"down_scale": by_group, "down_zero": by_group}).get(name)
