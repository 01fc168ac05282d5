"""Checked access to the tensors of one matrix in a checkpoint, for the decoders."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from moe_backends.base.checks import FLOATS
from moe_backends.checkpoints.names import Module
from moe_backends.checkpoints.schema import check_scales
from moe_backends.checkpoints.tensors import TensorFiles


class Window(NamedTuple):
    """Spans of a matrix's rows (axis 0) or columns (axis 1)."""

    axis: int
    spans: Sequence[tuple[int, int]]


@dataclass
class StoredMatrix:
    """One [rows, depth] matrix. It records which tensors were read, so that none is silently ignored.

    Attributes:
        stack: This expert's index and the number of experts, if the module's tensors are stacked over experts.
        transposed: Its two-dimensional tensors are stored as [depth, rows].
        window: The part of the weights to read, for a tensor-parallel shard.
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

    def first_present(self, *keys: str) -> str | None:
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
        """Return this expert's tensor `key`, or the slices `part` of it, after checking its dtype and shape."""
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
        packing: tuple[int, int] = (1, 1),
        columns_first: bool = False,
    ) -> torch.Tensor:
        """Read the weight tensor's `window`, or all of it if the window would split a packed element.

        `packing` is how many rows and columns of the matrix one stored element covers. `columns_first` means that
        the tensor's first dimension runs along the matrix's columns.
        """
        if self.window is None or any(edge % packing[self.window.axis] for span in self.window.spans for edge in span):
            return self.read(key, dtypes, shape)
        size, axis = packing[self.window.axis], self.window.axis ^ columns_first
        spans = [slice(start // size, end // size) for start, end in self.window.spans]
        parts = [(slice(None), span) if axis else (span, slice(None)) for span in spans]
        return torch.cat([self.read(key, dtypes, shape, part=part) for part in parts], axis)

    def scales(self, key: str, *shapes: tuple[int, ...], dtypes: Sequence[torch.dtype] = FLOATS) -> torch.Tensor:
        scales = self.read(key, dtypes, *shapes)
        check_scales(self.where(key), scales)
        return scales

    def scalar(self, key: str) -> torch.Tensor:
        """Return a per-tensor scale as float32 [1]. It must be positive."""
        value = self.scales(key, (1,), (), (1, 1)).float().reshape(1)
        if value <= 0:
            raise ValueError(f"{self.where(key)} is {value.item()}; it must be positive")
        return value

    def check_all_read(self) -> None:
        """Raise if the module has a tensor that was not read."""
        if "bias" in self and "bias" not in self.used and self.read("bias", FLOATS, (self.rows,)).any():
            self.used.remove("bias")  # only zeros may be skipped: GPTQ tools write them for a model with no bias
        if unused := self.module.tensors.keys() - self.used:
            raise ValueError(f"{self.where(min(unused))} is unexpected: this config and format do not use it")
