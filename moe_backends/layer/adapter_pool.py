"""The tensors of all the adapters that one layer serves, concatenated along the LoRA rank.

A column is one unit of rank: a row of A and a column of B for each local slot, with a scale and an owner, which is the
slot of its adapter. A token is multiplied by all of A, the columns that its adapter does not own are masked, and the
result is multiplied by B. So adapters of different ranks need no padding, and adding or removing one writes in place.

Frozen adapters are stored in that form. The trainable one keeps only its parameters, and each call copies them into
columns after the frozen ones.

An adapter's outline is a `LayerAdapter` with its shapes, scales and name but no values, from `outline_of`.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import nn

from moe_backends.backend import Weights
from moe_backends.base.modes import keeping_dtype, keeping_on_host
from moe_backends.layer.trainable import TrainableAdapter
from moe_backends.lora.factors import LayerAdapter, factor_names
from moe_backends.runtime.runner import Runner, runner_for
from moe_backends.specs import ADAPTER_RANK_STEP

_FREE = -(2**31)


class Columns(NamedTuple):
    """An A of one adapter, with a B for each part of the matrix (gate, up or down) that it feeds, by their names."""

    a: str
    b: Mapping[int, str]
    rank: int
    scale: float


def columns_of(adapter: LayerAdapter, parts: int) -> dict[str, list[Columns]]:
    """Return the adapter's columns for gate_up and for down. Gate and up use the same columns if they share an A."""
    columns: dict[str, list[Columns]] = {"gate_up": [], "down": []}
    for role, (a, b) in factor_names(adapter).items():
        own, factors = columns["down" if role == "down" else "gate_up"], adapter.projections[role]
        fed = {parts - 1 if role == "up" else 0: b}
        if own and (own[0].a, own[0].scale) == (a, factors.scale):
            fed = {**own.pop().b, **fed}
        own.append(Columns(a, fed, factors.rank, factors.scale))
    return columns


def column_counts(columns: Mapping[str, Sequence[Columns]]) -> dict[str, int]:
    """Count the columns needed. Every adapter owns a gate_up column, which is how a call recognizes a valid id."""
    return {name: max(name == "gate_up", sum(each.rank for each in own)) for name, own in columns.items()}


class AdapterPool(nn.Module):
    """Gives a call the tensors of `ExpertsSpec.adapter_tensors`. Only the trainable adapter is in a state dict.

    Attributes:
        reserved_rank: The rank that the buffers of A and B have, for frozen adapters. The rest is the trainable one's.
        is_captured: A CUDA graph holds the tensors' addresses, so they must not be replaced.
    """

    def __init__(
        self,
        runner: Runner,
        reserved_rank: int,
        old: "AdapterPool | None",
        trainable: TrainableAdapter | None,
        is_on_host: bool = False,
    ) -> None:
        """Copy the frozen adapters of `old`, which must fit. `is_on_host` is for a layer with offloaded experts."""
        super().__init__()
        self._is_on_host, device = is_on_host, "cpu" if is_on_host else runner.device
        self.runner, self.reserved_rank, self.is_captured, self.trainable = runner, reserved_rank, False, trainable
        reserved = dataclasses.replace(runner.spec, adapter_rank=self.reserved_rank).adapter_tensors
        for name, (shape, dtype) in runner.spec.adapter_tensors.items():
            size, fill = reserved[name].shape if len(shape) == 3 else shape, _FREE if name.endswith("_owners") else 0
            self.register_buffer(name, torch.full(size, fill, dtype=dtype, device=device), persistent=False)
        # For gate_up and for down, the columns of each frozen adapter, and the free ones in order.
        self._columns: dict[int, dict[str, list[int]]] = dict(old._columns) if old else {}
        self._free: dict[str, list[int]] = {}
        self._outlines: dict[int, LayerAdapter] = dict(old._outlines) if old else {}
        for name in runner.spec.matrices:
            start = old._reserved_columns(name) if old else 0
            self._free[name] = [*(old._free[name] if old else ()), *range(start, self._reserved_columns(name))]
            if old is not None:
                for new, kept in zip(self._tensors(name), old._tensors(name), strict=True):
                    span = tuple(map(slice, kept.shape if kept.dim() == 3 else [start]))
                    new[span] = kept[span]
        # For each matrix that a call has to extend, the trainable adapter's columns and where each A starts.
        self._appended: dict[str, list[tuple[int, Columns]]] = {}
        if reserved_rank < runner.spec.adapter_rank:
            self._appended = {name: [] for name in runner.spec.matrices}
        if trainable is not None:
            self._append(trainable)

    def _append(self, trainable: TrainableAdapter) -> None:
        columns = columns_of(trainable.outline, self.runner.spec.activation.parts)
        for name, count in column_counts(columns).items():
            (_, _, owners, scales), start = self._tensors(name), self._reserved_columns(name)
            owners[start : start + count] = trainable.slot
            for each in columns[name]:
                self._appended[name].append((start, each))
                scales[start : start + each.rank] = each.scale
                start += each.rank

    @property
    def weights(self) -> Weights:
        tensors: Any = self._buffers
        if self._appended:
            tensors = self.weights_with({} if self.trainable is None else self.trainable.factors)
        return tensors

    def weights_with(self, factors: Weights) -> Weights:
        """Return the tensors for a call, with `factors` for the trainable adapter's parameters. It is differentiable.

        One copy for each factor casts it, repeats it for each slot if it is shared, and puts it in its columns.
        """
        weights: Any = dict(self._buffers)
        for name, placed in self._appended.items():
            a, b, owners, _ = self._tensors(name)
            extra = owners.shape[0] - a.shape[1]
            a, b = F.pad(a, (0, 0, 0, extra)), F.pad(b, (0, extra))
            for start, each in placed:
                a[:, start : start + each.rank] = factors[each.a]
                for part, factor in each.b.items():
                    b[:, self._rows(name, part), start : start + each.rank] = factors[factor]
            weights[f"{name}_lora_a"], weights[f"{name}_lora_b"] = a, b
        return weights

    @property
    def slots(self) -> set[int]:
        return {*self._columns, *(() if self.trainable is None else [self.trainable.slot])}

    @property
    def free_slot(self) -> int:
        return next(itertools.filterfalse(self.slots.__contains__, itertools.count()))

    def in_use(self, name: str) -> int:
        """Return the number of columns that frozen adapters have."""
        return self._reserved_columns(name) - len(self._free[name])

    def movable(self) -> Weights:
        """Return the tensors that have a row for each local slot, and so must move in a rebalance."""
        frozen = {name: tensor for name, tensor in self.named_buffers() if tensor.dim() == 3 and tensor.numel()}
        trained = {} if self.trainable is None else self.trainable.movable()
        return frozen | {f"trainable.{name}": tensor for name, tensor in trained.items()}

    def add(self, outline: LayerAdapter, factors: Weights) -> int:
        """Write this rank's part of a frozen adapter to free columns, and return its slot.

        Owners go last, so a failure leaves no column in use.
        """
        slot, columns = self.free_slot, columns_of(outline, self.runner.spec.activation.parts)
        taken = {name: self._free[name][:count] for name, count in column_counts(columns).items()}
        for name, places in taken.items():
            a, b, _, scales = self._tensors(name)
            a[:, places], b[:, :, places], scales[places] = 0, 0, 0
            for each, own in _divided(places, columns[name]):
                a[:, own], scales[own] = factors[each.a].to(a), each.scale
                for part, factor in each.b.items():
                    b[:, self._rows(name, part)][:, :, own] = factors[factor].to(b)
        try:
            self._outlines[slot], self._columns[slot] = outline, taken
            for name, places in taken.items():
                self._free[name] = self._free[name][len(places) :]
                self.get_buffer(f"{name}_lora_owners")[places] = slot
        except BaseException:
            self._release(slot, taken)
            raise
        return slot

    def read(self, slot: int) -> tuple[LayerAdapter, Weights]:
        """Return an adapter's outline, and this rank's part of each factor. They may be views."""
        if self.trainable is not None and slot == self.trainable.slot:
            return self.trainable.outline, self.trainable.values()
        outline, factors = self._outlines[slot], {}
        for name, columns in columns_of(outline, self.runner.spec.activation.parts).items():
            a, b, _, _ = self._tensors(name)
            for each, own in _divided(self._columns[slot][name], columns):
                factors[each.a] = a[:, own]
                factors |= {factor: b[:, self._rows(name, part)][:, :, own] for part, factor in each.b.items()}
        return outline, factors

    def remove(self, slot: int) -> None:
        if self.trainable is not None and slot == self.trainable.slot:
            old = self.runner
            spec = dataclasses.replace(old.spec, adapter_rank=max(self.reserved_rank, ADAPTER_RANK_STEP))
            runner = runner_for(old.backend, spec, old.router_spec, old.device)
            with torch.inference_mode(False):  # one update changes every attribute, so Ctrl-C cannot split it
                vars(self).update(vars(AdapterPool(runner, self.reserved_rank, self, None)))
            return
        columns = self._columns[slot]
        try:
            self._release(slot, columns)
        except BaseException:
            self._release(slot, columns)  # or the slot's next adapter would inherit some of its columns
            raise

    def _release(self, slot: int, columns: Mapping[str, list[int]]) -> None:
        self._columns.pop(slot, None)
        for name, places in columns.items():
            self.get_buffer(f"{name}_lora_owners")[places] = _FREE
            self._free[name] = sorted({*self._free[name], *places})

    def _tensors(self, name: str) -> list[Any]:
        """Return the buffers of A, B, the owners and the scales of "gate_up" or "down"."""
        return [self._buffers[f"{name}_lora_{suffix}"] for suffix in ("a", "b", "owners", "scales")]

    def _reserved_columns(self, name: str) -> int:
        return self.runner.spec.matrices[name].parts * self.reserved_rank

    def _rows(self, name: str, part: int) -> slice:
        """Return the rows of B for the gate or up, or for down. They are in the order of the weights' rows."""
        spec = self.runner.spec
        if name == "down":
            return slice(None)
        if spec.interleaved:
            return slice(part, None, spec.activation.parts)
        return slice(part * spec.intermediate_size, (part + 1) * spec.intermediate_size)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        fn = keeping_on_host(fn) if self._is_on_host else fn
        move, before = keeping_dtype(fn), self.get_buffer("down_lora_a").dtype
        super()._apply(lambda tensor: fn(tensor) if tensor.dim() == 3 else move(tensor), recurse)
        if self.get_buffer("down_lora_a").dtype != before:
            self._confine_overflows()
        return self

    def _confine_overflows(self) -> None:
        """Zero the columns that a cast made infinite, and give them a NaN scale.

        Every token is multiplied by every column, so an infinity would make every token NaN, whatever its adapter.
        """
        for name in self._free:
            a, b, _, scales = self._tensors(name)
            has_overflowed = a.isinf().any((0, 2)) | b.isinf().any((0, 1))
            a.masked_fill_(has_overflowed[:, None], 0)
            b.masked_fill_(has_overflowed, 0)
            scales[: a.shape[1]].masked_fill_(has_overflowed, math.nan)


def check_slots(pool: AdapterPool | None, slots: set[int]) -> None:
    in_use = pool.slots if pool else set()
    if empty := slots - in_use:
        raise ValueError(f"slot {min(empty)} holds no adapter; those in use are {sorted(in_use)}")


def _divided(places: list[int], columns: Sequence[Columns]) -> Iterator[tuple[Columns, list[int]]]:
    remaining = iter(places)
    return ((each, list(itertools.islice(remaining, each.rank))) for each in columns)
