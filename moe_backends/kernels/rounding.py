"""Rounding activations to a format's grid: as a step of another kernel, or as a pass of its own."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from moe_backends.kernels.launch import Launcher, ceil_div, padded
from moe_backends.kernels.platform import Platform

Rows = tuple[torch.Tensor, torch.Tensor | None]  # values, and their scales if those are kept apart

_TINY = tl.constexpr(2.0**-126)


@dataclass(frozen=True)
class Rounding:
    """How rows of `depth` values are rounded.

    Attributes:
        group: Values that share a scale; None for the whole row.
        static: The scale is the expert's own, so the product that reads the rows rounds them.
        storage: The type that the rounded values are kept in, beside their float32 scales. With None they are
            multiplied out again.
    """

    element: str
    depth: int
    group: int | None
    power_of_two: bool
    static: bool
    storage: torch.dtype | None

    @property
    def groups(self) -> int:
        return ceil_div(self.depth, self.group or self.depth)

    def allocate(self, like: torch.Tensor, rows: int, dtype: torch.dtype) -> Rows:
        scales = like.new_empty((rows, self.groups), dtype=torch.float32) if self.storage else None
        return like.new_empty((rows, self.depth), dtype=self.storage or dtype), scales


@triton.jit
def nearest(scaled: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """float32 to the element's nearest value, ties to even, by adding a number whose last bit is one gap."""
    MOST: tl.constexpr = 127.0 if ELEMENT == "int8" else 448.0 if ELEMENT == "e4m3" else 6.0
    scaled = tl.clamp(scaled, -MOST, MOST, propagate_nan=tl.PropagateNan.ALL)
    if ELEMENT == "int8":
        shift = 1.5 * 2**23
    else:
        power = (scaled.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        shift = (
            tl.maximum(power, 2**-6) * (1.5 * 2**20) if ELEMENT == "e4m3" else tl.maximum(power, 1.0) * (1.5 * 2**22)
        )
    return (scaled + shift) - shift


@triton.jit
def store_rounded(
    values: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor | None,
    row: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    R: tl.constexpr,
) -> None:
    """float32 [rows, columns] from column `first` on, which are whole groups. `row` and `live` are [rows, 1]."""
    ELEMENT: tl.constexpr = R.element
    ROWS: tl.constexpr = values.shape[0]
    COLUMNS: tl.constexpr = values.shape[1]
    GROUP: tl.constexpr = COLUMNS if R.group is None else R.group
    column = first + tl.arange(0, COLUMNS)[None, :]
    groups = tl.reshape(tl.where(column < R.depth, values, 0.0), [ROWS, COLUMNS // GROUP, GROUP])
    # An infinite scale is what carries a NaN through integers.
    largest = tl.max(tl.where(groups == groups, tl.abs(groups), float("inf")), 2)
    if R.power_of_two:
        power = (largest.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        scale = power * (2**-8 if R.element == "e4m3" else 2**-2)
    else:
        scale = tl.div_rn(largest, 127.0 if R.element == "int8" else 448.0)
    scale = tl.maximum(scale, _TINY)
    rounded = nearest(tl.div_rn(groups, scale[:, :, None]), ELEMENT)
    if scales is None:
        rounded *= scale[:, :, None]
    else:
        group = first // GROUP + tl.arange(0, COLUMNS // GROUP)[None, :]
        tl.store(scales + row.to(tl.int64) * R.groups + group, scale, live & (group < R.groups))
    rounded = tl.reshape(rounded, [ROWS, COLUMNS]).to(out.dtype.element_ty)
    tl.store(out + row.to(tl.int64) * R.depth + column, rounded, live & (column < R.depth))


@triton.jit(do_not_specialize=["count"])
def _round(
    source: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor | None,
    count: tl.tensor,
    R: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FENCE: tl.constexpr,
) -> None:
    """source [count, depth] to out and scales. One program per ROWS by COLUMNS, which hold whole groups."""
    FENCE()
    ACROSS: tl.constexpr = (R.depth + COLUMNS - 1) // COLUMNS
    row = tl.program_id(0) // ACROSS * ROWS + tl.arange(0, ROWS)[:, None]
    first = tl.program_id(0) % ACROSS * COLUMNS
    column = first + tl.arange(0, COLUMNS)[None, :]
    values = tl.load(source + row.to(tl.int64) * R.depth + column, (row < count) & (column < R.depth), 0.0)
    store_rounded(values.to(tl.float32), out, scales, row, row < count, first, R)


class Rounder:
    """rows [n, depth] to what a product reads, and their scales if it reads those apart."""

    def __init__(self, rounding: Rounding | None, platform: Platform) -> None:
        self._rounding = None if rounding is None or rounding.static else rounding
        if self._rounding:
            whole, group = padded(self._rounding.depth), self._rounding.group
            columns = max(group, min(whole, 256)) if group else whole
            self._rows, self._across = max(1, 1024 // columns), ceil_div(self._rounding.depth, columns)
            warps = min(16, max(4, columns // 512))
            self._launch = Launcher(_round, platform, rounding, self._rows, columns, num_warps=warps)

    def __call__(self, rows: torch.Tensor, dtype: torch.dtype | None = None) -> Rows:
        """Values that are multiplied out again are kept in `dtype`, by default that of `rows`."""
        if self._rounding is None:
            return rows, None
        count = rows.shape[0]
        out, scales = self._rounding.allocate(rows, count, dtype or rows.dtype)
        self._launch(ceil_div(count, self._rows) * self._across, rows, out, scales, count)
        return out, scales
