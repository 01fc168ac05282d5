"""Marking the values of a state dict, so that a distributed checkpoint holds the whole layer.

The whole is the state dict of a layer on one rank with the default placement. Each layer reads its own slots and shards
from it, so a load moves no expert and works on any ranks.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from moe_backends.layer.parts import Parts
from moe_backends.layer.spread import Spread, spreads
from moe_backends.parallel.dtensors import is_dtensor, local_box, sharded_like
from moe_backends.parallel.placement import default_placement
from moe_backends.parallel.tensor_part import Geometry, RankRecord, Span, TensorPart, plain


def mark(parts: Parts, state: dict[str, Any], prefix: str) -> None:
    """Replace the layer's values in `state` that are not whole."""
    for key, spread in spreads(parts, as_stored=True).items():
        if prefix + key in state:
            state[prefix + key] = marked(parts, spread, state[prefix + key])
    if (key := f"{prefix}slot_map.logical_ids") in state and parts.expert_map.is_permuted:
        count = len(parts.expert_map.order)
        reads, writes = _slot_spans(parts, range(count))
        state[key] = TensorPart.of(state[key], _placed(parts, Geometry((count,), (reads,), (writes,))))
    if (key := f"{prefix}share") in state:
        state[key] = RankRecord.of(state[key], _placed(parts, Geometry((), (), ())))


def marked(parts: Parts, spread: Spread, value: Any) -> Any:
    """Return `value`, which is the tensor of `spread` or an optimizer's state for it, as a part of the whole."""
    if not (spread.groups or (spread.has_slots and parts.expert_map.is_permuted)):
        return value
    geometry = _placed(parts, _geometry(parts, spread, value.shape))
    if is_dtensor(value):
        return TensorPart.of(value.to_local(), geometry.within(*local_box(value)))
    return TensorPart.of(value, geometry)


def unmarked(own: Any, value: Any) -> Any:
    """Undo `marked` for a value that is to be loaded for the tensor `own`, also after a trip through a file."""
    if is_dtensor(own) and isinstance(value, torch.Tensor) and not is_dtensor(value):
        is_shard = value.shape == own.to_local().shape
        return sharded_like(own, plain(value).to(own.device)) if is_shard else plain(value)
    return plain(value)


def _placed(parts: Parts, geometry: Geometry) -> Geometry:
    expert, tensor = parts.ranks.expert, parts.ranks.tensor
    if expert.size * tensor.size == 1 or any(is_dtensor(spread.tensor) for spread in spreads(parts).values()):
        return geometry
    return replace(geometry, layer=id(parts.expert_map), place=expert.rank * tensor.size + tensor.rank)


def _geometry(parts: Parts, spread: Spread, shape: torch.Size) -> Geometry:
    if spread.is_opaque:
        return Geometry((), (), (), f"backend {parts.experts.runner.backend.name} keeps shards in a layout of its own")
    if shape != spread.tensor.shape and (spread.cut or spread.is_zero or not has_rows_for_slots(spread, shape)):
        return Geometry((), (), (), f"an optimizer's state of shape {list(shape)} is not a part of a whole tensor")
    size = list(shape)
    reads: list[tuple[Span, ...]] = [(Span(0, 0, length),) for length in shape]
    if cut := spread.cut:
        length, size[cut.dim + 1] = cut.end - cut.start, cut.parts * cut.width
        reads[cut.dim + 1] = tuple(Span(n * length, n * cut.width + cut.start, length) for n in range(cut.parts))
    writes = list(reads)
    if spread.has_slots:
        size[0] = len(parts.expert_map.order)
        reads[0], writes[0] = _slot_spans(parts, parts.layout.slots)
    if spread.is_zero:
        reads[0] = writes[0] = ()
    return Geometry(tuple(size), tuple(reads), tuple(writes))


def has_rows_for_slots(spread: Spread, shape: torch.Size) -> bool:
    """Whether an optimizer's state has a row for each slot. A vector of that length could be so by chance."""
    own = spread.tensor.shape
    return spread.has_slots and (shape == own or (len(shape) > 1 and shape[0] == own[0]))


def _slot_spans(parts: Parts, slots: range) -> tuple[tuple[Span, ...], tuple[Span, ...]]:
    """Return what a tensor with a row for each of the physical `slots` reads, and what it writes."""
    order, default = parts.expert_map.order, default_placement(parts.config.counts).logical_ids
    if order == default:
        return (span := (Span(0, slots.start, len(slots)),)), span
    firsts = {expert: slot for slot, expert in reversed(list(enumerate(order)))}
    reads = [(slot - slots.start, order[slot]) for slot in slots]
    writes = [(firsts[expert] - slots.start, row) for row, expert in enumerate(default) if firsts[expert] in slots]
    return _joined(reads), _joined(writes)


def _joined(pairs: Iterable[Sequence[int]]) -> tuple[Span, ...]:
    """Return spans for pairs of a local row and a row of the whole."""
    spans: list[Span] = []
    for local, whole in pairs:
        if spans and (local - spans[-1].local, whole - spans[-1].whole) == (spans[-1].length,) * 2:
            spans[-1] = spans[-1]._replace(length=spans[-1].length + 1)
        else:
            spans.append(Span(local, whole, 1))
    return tuple(spans)
