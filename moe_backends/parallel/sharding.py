"""Tensor parallelism: sharding experts along the intermediate size, so that the shards' outputs add up."""

import dataclasses
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from moe_backends.parallel.placement import divide
from moe_backends.quantization.elements import ELEMENTS
from moe_backends.specs import ExpertsSpec


class Cut(NamedTuple):
    """One expert's tensor has `parts` times `width` entries along `dim`. A shard has `start` to `end` of each part."""

    dim: int
    parts: int
    start: int
    end: int
    width: int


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

    def take(self, spec: ExpertsSpec, name: str, tensor: torch.Tensor, parts: int | None = None) -> torch.Tensor:
        """Return this shard of one of an expert's `ExpertsSpec.tensors`. One that is already sharded is unchanged.

        `parts` is 1 for a tensor of gate_up that has only the gate's rows or only up's.
        """
        if name == "down_bias" and self.start:  # only the first shard adds the bias
            return torch.zeros_like(tensor)
        covered = _width_per_entry(spec, name)
        if covered is None:
            return tensor
        span, whole = self._span(covered), -(-self.width // covered)
        if name.startswith("down"):
            return tensor[:, span] if tensor.shape[1] == whole else tensor
        by_part = tensor.unflatten(0, (parts or spec.activation.parts, -1))
        return by_part[:, span].flatten(0, 1) if by_part.shape[1] == whole else tensor

    def put(self, spec: ExpertsSpec, name: str, whole: torch.Tensor, own: torch.Tensor) -> None:
        """Undo `take`: copy `own` to its place in `whole`. Only the first shard writes a tensor that is not sharded."""
        covered, parts = _width_per_entry(spec, name), spec.activation.parts
        if covered is None:
            if not self.start:
                whole.copy_(own)
        elif name.startswith("down"):
            whole[:, self._span(covered)] = own
        else:
            whole.unflatten(0, (parts, -1))[:, self._span(covered)] = own.unflatten(0, (parts, -1))

    def cut(self, spec: ExpertsSpec, name: str) -> Cut | None:
        """Return what `take` keeps of a tensor, or None if every shard has all of it."""
        covered, (dim, parts) = (
            _width_per_entry(spec, name),
            (1, 1) if name.startswith("down") else (0, spec.activation.parts),
        )
        if covered is None or spec.tensors[name].shape[dim] != parts * (width := -(-self.width // covered)):
            return None
        span = self._span(covered)
        return Cut(dim, parts, span.start, span.stop, width)

    def _span(self, width_per_entry: int) -> slice:
        return slice(self.start // width_per_entry, -(-self.end // width_per_entry))


def shard_for(spec: ExpertsSpec, ways: int, index: int, round_per_shard: bool) -> Shard | None:
    """Return shard `index` of `ways`, in whole quantization blocks, or None if sharding would change the output."""
    width, quantization = spec.intermediate_size, spec.quantization
    if ways == 1:
        return Shard.whole(spec)
    block = math.lcm(*(_width_per_entry(spec, name) or 1 for name in spec.tensors))
    if quantization is not None:
        inputs = quantization.format.inputs
        has_per_token_scales = inputs and inputs.group_size == "channel" and not quantization.static_activations
        if quantization.group_index or (has_per_token_scales and not round_per_shard):
            return None
    # Kernels are fastest on multiples of 32, then of 8. Those are used where the shards stay about even.
    block = next((size for size in (32, 8) if size % block == 0 and width >= 4 * ways * size), block)
    blocks = range(-(-width // block))
    if len(blocks) < ways:
        return None
    own = divide(blocks, ways)[index]
    return Shard(own.start * block, min(own.stop * block, width), width)


def _width_per_entry(spec: ExpertsSpec, name: str) -> int | None:
    """Return how many intermediate features one entry of a tensor covers, or None if the tensor is not sharded."""
    quantization = spec.quantization
    if name in ("gate_up", "gate_up_bias", "gate_up_zero") or (name == "down" and quantization is None):
        return 1
    if quantization is None:
        return None
    args, group = quantization.format.weights, quantization.group_size
    by_group = group if isinstance(group, int) else None
    sizes = {"gate_up_scale": args.group_rows, "down": 8 // ELEMENTS[args.element].bits}
    return (sizes | {"down_scale": by_group, "down_zero": by_group}).get(name)
