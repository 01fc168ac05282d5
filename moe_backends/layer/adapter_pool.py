"""The tensors of all the adapters that one layer serves, concatenated along the LoRA rank.

A column is one unit of rank: a row of A and a column of B for each local slot, with a scale and an owner, which is the
slot of its adapter. A token is multiplied by all of A, the columns that its adapter does not own are masked, and the
result is multiplied by B. So adapters of different ranks need no padding, and adding or removing one writes in place.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from moe_backends.backend import Weights
from moe_backends.base.modes import keeping_dtype
from moe_backends.lora.factors import Factors, LayerAdapter
from moe_backends.parallel.sharding import Shard
from moe_backends.runtime.runner import Runner

_FREE = -(2**31)


class Columns(NamedTuple):
    """An A of one adapter, with a B for each part of the matrix (gate, up or down) that it feeds."""

    a: torch.Tensor
    b: Mapping[int, torch.Tensor]
    scale: float


def columns_of(adapter: LayerAdapter, parts: int) -> dict[str, list[Columns]]:
    """Return the adapter's columns for gate_up and for down. Gate and up use the same columns if they share an A."""

    def single(part: int, factors: Factors | None) -> list[Columns]:
        return [] if factors is None else [Columns(factors.a, {part: factors.b}, factors.scale)]

    gate, up = adapter.gate, adapter.up
    first = single(0, gate) + single(parts - 1, up)
    if gate and up and gate.a is up.a and gate.scale == up.scale:
        first = [Columns(gate.a, {0: gate.b, 1: up.b}, gate.scale)]
    return {"gate_up": first, "down": single(0, adapter.down)}


def column_counts(columns: Mapping[str, Sequence[Columns]]) -> dict[str, int]:
    """Count the columns needed. Every adapter owns a gate_up column, which is how a call recognizes a valid id."""
    return {name: max(name == "gate_up", sum(each.a.shape[1] for each in own)) for name, own in columns.items()}


class AdapterPool(nn.Module):
    """Holds the tensors of `ExpertsSpec.adapter_tensors`. They are not saved in a state dict.

    Attributes:
        is_captured: A CUDA graph holds their addresses, so they must not be replaced.
    """

    def __init__(self, runner: Runner, old: "AdapterPool | None") -> None:
        super().__init__()
        self.runner, self.is_captured = runner, False
        for name, (shape, dtype) in runner.spec.adapter_tensors.items():
            tensor = torch.full(shape, _FREE if name.endswith("_owners") else 0, dtype=dtype, device=runner.device)
            if old is not None:
                tensor[tuple(map(slice, old.weights[name].shape))] = old.weights[name]
            self.register_buffer(name, tensor, persistent=False)
        # The columns of each adapter, and the free ones in order, for gate_up and for down.
        self._columns: dict[int, dict[str, list[int]]] = dict(old._columns) if old else {}
        self._free: dict[str, list[int]] = {}
        for name in runner.spec.matrices:
            start = old.runner.spec.adapter_columns(name) if old else 0
            self._free[name] = [*(old._free[name] if old else ()), *range(start, runner.spec.adapter_columns(name))]

    @property
    def weights(self) -> Weights:
        tensors: Any = self._buffers
        return tensors

    @property
    def slots(self) -> set[int]:
        return set(self._columns)

    def in_use(self, name: str) -> int:
        return self.runner.spec.adapter_columns(name) - len(self._free[name])

    def movable(self) -> Weights:
        return {name: tensor for name, tensor in self.weights.items() if tensor.dim() == 3}

    def add(self, columns: Mapping[str, Sequence[Columns]], logical_ids: Sequence[int], shard: Shard) -> int:
        """Write an adapter to free columns and return its slot. Owners go last, so a failure leaves none in use."""
        slot, taken = next(itertools.filterfalse(self._columns.__contains__, itertools.count())), {}
        for name, count in column_counts(columns).items():
            taken[name] = self._free[name][:count]
            a, b, scales = (self.weights[f"{name}_lora_{suffix}"] for suffix in ("a", "b", "scales"))
            a[:, taken[name]], b[:, :, taken[name]], scales[taken[name]], free = 0, 0, 0, iter(taken[name])
            for each in columns[name]:
                places, span = list(itertools.islice(free, each.a.shape[1])), slice(shard.start, shard.end)
                scales[places] = each.scale
                a[:, places] = _local(each.a[:, :, span] if name == "down" else each.a, logical_ids).to(a)
                parts = self.runner.spec.matrices[name].parts
                by_part = b.unflatten(1, (parts, -1))
                if self.runner.spec.interleaved:  # B's rows are in the order of the weights' rows
                    by_part = b.unflatten(1, (-1, parts)).transpose(1, 2)
                for part, factor in each.b.items():
                    by_part[:, part][:, :, places] = _local(
                        factor if name == "down" else factor[:, span], logical_ids
                    ).to(b)
        try:
            self._columns[slot] = taken
            for name, places in taken.items():
                self._free[name] = self._free[name][len(places) :]
                self.weights[f"{name}_lora_owners"][places] = slot
        except BaseException:
            self._release(slot, taken)
            raise
        return slot

    def remove(self, slot: int) -> None:
        columns = self._columns[slot]
        try:
            self._release(slot, columns)
        except BaseException:
            self._release(slot, columns)  # or the slot's next adapter would inherit some of its columns
            raise

    def _release(self, slot: int, columns: Mapping[str, list[int]]) -> None:
        self._columns.pop(slot, None)
        for name, places in columns.items():
            self.weights[f"{name}_lora_owners"][places] = _FREE
            self._free[name] = sorted({*self._free[name], *places})

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        move, before = keeping_dtype(fn), self.weights["down_lora_a"].dtype
        super()._apply(lambda tensor: fn(tensor) if tensor.dim() == 3 else move(tensor), recurse)
        if self.weights["down_lora_a"].dtype != before:
            self._confine_overflows()
        return self

    def _confine_overflows(self) -> None:
        """Zero the columns that a cast made infinite, and give them a NaN scale.

        Every token is multiplied by every column, so an infinity would make every token NaN, whatever its adapter.
        """
        for name in self._free:
            a, b, scales = (self.weights[f"{name}_lora_{suffix}"] for suffix in ("a", "b", "scales"))
            has_overflowed = a.isinf().any((0, 2)) | b.isinf().any((0, 1))
            a.masked_fill_(has_overflowed[:, None], 0)
            b.masked_fill_(has_overflowed, 0)
            scales.masked_fill_(has_overflowed, math.nan)


def check_slots(pool: AdapterPool | None, slots: set[int]) -> None:
    in_use = pool.slots if pool else set()
    if empty := slots - in_use:
        raise ValueError(f"slot {min(empty)} holds no adapter; those in use are {sorted(in_use)}")


def _local(factor: torch.Tensor, logical_ids: Sequence[int]) -> torch.Tensor:
    return factor.detach() if len(factor) == 1 else factor.detach()[list(logical_ids)]
