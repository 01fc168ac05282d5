"""State-dict values that tell `torch.distributed.checkpoint` (DCP) which part of a whole tensor they are.

DCP takes a plain tensor to be the same on all ranks, and keeps one rank's. A DTensor cannot describe our parts, and
other code expects a state dict to hold plain tensors. So these values are plain for everything but DCP: they have their
local shape, their operations return plain tensors, and they are pickled as plain tensors.
"""

import importlib
import itertools
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple, Self

import torch

# These modules of torch bypass DCP's protocol for tensor subclasses, so a marked tensor treats their calls specially.
_PLANNER = "torch.distributed.checkpoint.default_planner"  # it compares size() with the size of the whole
_STAGER = "torch.distributed.checkpoint._state_dict_stager"  # async_save copies with new_empty()
_BLOCKING_STAGER = "torch.distributed._state_dict_utils"  # or, given a storage writer, into a plain tensor
_COPIES = ("to", "cpu", "cuda", "detach", "clone", "contiguous", "pin_memory", "data")
_CASTS = ("bfloat16", "half", "float", "double", "type", "type_as")


class Span(NamedTuple):
    """Along one dimension, `length` entries that start at `local` in a part and at `whole` in the whole tensor."""

    local: int
    whole: int
    length: int


Spans = tuple[tuple[Span, ...], ...]
"""The spans along each dimension. Each choice of one for every dimension is a box of the tensor."""


@dataclass(frozen=True)
class Geometry:
    """Where a part lies in the whole tensor.

    Attributes:
        reads: What the part loads. It may load one box of the whole several times. With none, it is zero.
        writes: What the part saves.
        refusal: Why it has no place in a whole, if it has none.
        layer: A number that all parts of one layer have in this process.
        place: This rank's number among those that hold different parts of the layer. It is None if there are no
            others, or if FSDP has sharded the layer further. See `own_checkpoints`.
    """

    size: tuple[int, ...]
    reads: Spans
    writes: Spans
    refusal: str = ""
    layer: int = 0
    place: int | None = None

    def within(self, offsets: tuple[int, ...], shape: tuple[int, ...]) -> Self:
        """Return the geometry of one box of the part."""

        def cut(spans: tuple[Span, ...], start: int, length: int) -> tuple[Span, ...]:
            edges = [(max(s.local, start), min(s.local + s.length, start + length), s.whole - s.local) for s in spans]
            return tuple(Span(low - start, low + shift, high - low) for low, high, shift in edges if low < high)

        reads, writes = (tuple(map(cut, spans, offsets, shape)) for spans in (self.reads, self.writes))
        return replace(self, reads=reads, writes=writes)

    def __deepcopy__(self, memo: object) -> Self:
        return self


class _Marked(torch.Tensor):
    """A plain tensor whose copies and casts keep its class and its `geometry`."""

    geometry: Any = None

    @classmethod
    def of(cls, tensor: torch.Tensor, geometry: Geometry | None = None) -> Self:
        importlib.import_module("moe_backends.parallel.own_checkpoints")  # it imports DCP, which is slow
        marked: Any = plain(tensor).as_subclass(cls)
        marked.geometry = geometry
        return marked

    @classmethod
    def __torch_function__(cls, function: Any, types: object, arguments: Any = (), keywords: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*arguments, **keywords or {})
        name, caller = getattr(function, "__name__", ""), sys._getframe(1).f_globals.get("__name__")
        if name == "__get__":  # a property
            name = getattr(function.__self__, "__name__", "")
        is_copy = name in _COPIES or name in _CASTS or (name == "new_empty" and caller == _STAGER)
        if name == "copy_" and caller == _BLOCKING_STAGER and isinstance(arguments[1], _Marked):
            result.__class__, result.geometry = type(arguments[1]), arguments[1].geometry
        elif is_copy and arguments and isinstance(arguments[0], _Marked) and isinstance(result, torch.Tensor):
            return arguments[0].of(result, arguments[0].geometry)
        return result

    def __deepcopy__(self, memo: object) -> Self:
        return self.of(self.clone(), self.geometry)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain(self).__reduce_ex__(protocol)


class TensorPart(_Marked):
    """One rank's part of a tensor. It implements the three methods of DCP's `_Checkpointable`."""

    def size(self, *arguments: Any, **keywords: Any) -> Any:
        if sys._getframe(1).f_globals.get("__name__") == _PLANNER:
            return torch.Size(self._checked_geometry().size)
        return super().size(*arguments, **keywords)

    def __create_write_items__(self, fqn: str, value: object) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties  # slow to import
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        geometry, properties = self._checked_geometry(), TensorProperties.create_from_tensor(plain(self))
        return [
            WriteItem(
                MetadataIndex(fqn, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, torch.Size(geometry.size)),
            )
            for chunk in self._chunks(geometry.writes)
        ]

    def __create_chunk_list__(self) -> list[Any]:
        if not (chunks := self._chunks(self._checked_geometry().reads)):
            self.zero_()
        return chunks

    def __get_tensor_shard__(self, index: Any) -> torch.Tensor:
        """Return a box of the last plan. A load gives its number, because its offsets may occur twice."""
        boxes, number = self._boxes, index.index
        candidates = boxes if number is None else [*boxes[number : number + 1], *boxes]
        box = next(box for box in candidates if tuple(span.whole for span in box) == tuple(index.offset))
        return self[tuple(slice(span.local, span.local + span.length) for span in box)]

    def _chunks(self, spans: Spans) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        self._boxes = list(itertools.product(*spans))
        return [
            ChunkStorageMetadata(torch.Size([span.whole for span in box]), torch.Size([span.length for span in box]))
            for box in self._boxes
        ]

    def _checked_geometry(self) -> Geometry:
        if self.geometry.refusal:
            raise ValueError(f"{self.geometry.refusal}; save each rank's own state dict with torch.save instead")
        return self.geometry


class RankRecord(_Marked):
    """A tensor that only one rank's own file needs. DCP sees an empty mapping, so it neither saves nor requires it."""

    def keys(self) -> tuple[()]:
        return ()

    items = values = keys  # type: ignore[assignment]


def plain(tensor: Any) -> Any:
    """Return a plain view of one of the values above, and anything else as it is."""
    return tensor.as_subclass(torch.Tensor) if isinstance(tensor, _Marked) else tensor


def _rebuilt(kind: type[_Marked], tensor: torch.Tensor, geometry: Geometry | None) -> _Marked:
    return kind.of(tensor, geometry)


Mapping.register(RankRecord)
for _kind in (TensorPart, RankRecord):  # async_save can hand the values to another process
    ForkingPickler.register(_kind, lambda value: (_rebuilt, (type(value), plain(value), value.geometry)))
