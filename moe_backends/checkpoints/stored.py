"""One matrix as it lies in a checkpoint, for a decoder to take apart."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from moe_backends.base.checks import FLOATS
from moe_backends.checkpoints.names import Module
from moe_backends.checkpoints.tensors import TensorFiles


class Window(NamedTuple):
    """Spans of a matrix's rows (axis 0) or columns (axis 1)."""

    axis: int
    spans: Sequence[tuple[int, int]]


@dataclass
class Stored:
    """It notes which tensors were read, so that none is dropped unseen.

    Attributes:
        stack: Its index and their number, if the module's tensors hold all the experts.
        transposed: Its two-dimensional tensors lie as [depth, rows].
        window: The part of its values that is wanted.
    """

    files: TensorFiles
    module: Module
    rows: int
    depth: int
    stack: tuple[int, int] | None = None
    transposed: bool = False
    window: Window | None = None
    used: set[str] = field(default_factory=set)

    def __contains__(self, key: str) -> bool:
        return key in self.module.tensors

    def spelling(self, *keys: str) -> str | None:
        return next((key for key in keys if key in self), None)

    def where(self, key: str | None = None) -> str:
        return self.files.where(self.module.tensor(key or next(iter(self.module.tensors))))

    def dtype(self, key: str) -> torch.dtype:
        return self.files.dtype(self.module.tensor(key))

    def shape(self, key: str) -> tuple[int, ...]:
        return self.files.shape(self.module.tensor(key))[1 if self.stack else 0 :]

    def read(
        self, key: str, dtypes: Sequence[torch.dtype], *shapes: tuple[int, ...], part: tuple[slice, ...] = ()
    ) -> torch.Tensor:
        self.used.add(key)
        index, count = (self.stack[:1], self.stack[1:]) if self.stack else ((), ())
        if () in shapes and not self.files.shape(self.module.tensor(key)):  # one number for the whole stack
            index, count = (), ()
        order = -1 if self.transposed else 1
        on_disk = [(*count, *shape[::order]) for shape in shapes]
        tensor = self.files.read(self.module.tensor(key), on_disk, dtypes, (*index, *part[::order]))
        return tensor.T if self.transposed and tensor.dim() == 2 else tensor

    def values(
        self,
        key: str,
        dtypes: Sequence[torch.dtype],
        shape: tuple[int, ...],
        entry: tuple[int, int] = (1, 1),
        flipped: bool = False,
    ) -> torch.Tensor:
        """As `read`, for the tensor of the weights themselves: its `window`, or all if that would split an entry.

        An `entry` holds that many rows and columns of the matrix. A `flipped` tensor has the columns first.
        """
        if self.window is None or any(edge % entry[self.window.axis] for span in self.window.spans for edge in span):
            return self.read(key, dtypes, shape)
        size, axis = entry[self.window.axis], self.window.axis ^ flipped
        spans = [slice(start // size, end // size) for start, end in self.window.spans]
        parts = [(slice(None), span) if axis else (span, slice(None)) for span in spans]
        return torch.cat([self.read(key, dtypes, shape, part=part) for part in parts], axis)

    def scales(self, key: str, *shapes: tuple[int, ...], dtypes: Sequence[torch.dtype] = FLOATS) -> torch.Tensor:
        scales = self.read(key, dtypes, *shapes)
        if not (scales != 255 if scales.dtype == torch.uint8 else scales.float().isfinite()).all():
            raise ValueError(f"{self.where(key)} holds a scale that is not finite")
        return scales

    def scalar(self, key: str) -> torch.Tensor:
        """float32 [1], positive."""
        value = self.scales(key, (1,), (), (1, 1)).float().reshape(1)
        if value <= 0:
            raise ValueError(f"{self.where(key)} is {value.item()}; it must be positive")
        return value

    def finish(self) -> None:
        if "bias" in self and "bias" not in self.used and self.read("bias", FLOATS, (self.rows,)).any():
            self.used.remove("bias")  # zeros will do: GPTQ tools write them for a model that has none
        if unused := self.module.tensors.keys() - self.used:
            raise ValueError(f"{self.where(min(unused))} has no place in a layer of this config and format")
