"""Storing rows as a quantized GEMM reads them: rounded, reordered or both. Other kernels do it as a step."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from moe_backends.kernels.launch.launcher import Launcher, ceil_div, padded
from moe_backends.kernels.launch.platform import Platform
from moe_backends.kernels.quant.scales import Rounding, nearest, pack_e2m1, scale_groups, to_operand
from moe_backends.kernels.quant.unpack import Order, reorder

Rows = tuple[torch.Tensor, torch.Tensor | None]  # values, and their scales if those are kept apart


@dataclass(frozen=True)
class Staging:
    """What is done to rows of `depth` values."""

    depth: int
    rounding: Rounding | None
    order: Order | None

    @property
    def least_columns(self) -> int:
        """The fewest that one program can stage."""
        group = (self.rounding.group or padded(self.depth)) if self.rounding else 1
        return max(group, self.order.period if self.order else 1)

    @property
    def stored_depth(self) -> int:
        return self.depth // (self.rounding.per_byte if self.rounding else 1)

    def allocate(self, like: torch.Tensor, rows: int, dtype: torch.dtype) -> Rows:
        rounding = self.rounding
        if rounding is None or rounding.storage is None:
            return like.new_empty((rows, self.depth), dtype=dtype), None
        scales = like.new_empty((rows, rounding.groups), dtype=torch.uint8 if rounding.power_of_two else torch.float32)
        return like.new_empty((rows, self.stored_depth), dtype=rounding.storage), scales


@dataclass(frozen=True)
class Pass:
    """Staging rows that are in memory, with a program for each `rows` by `columns`."""

    staging: Staging
    rows: int
    columns: int
    across: int

    @classmethod
    def of(cls, staging: Staging, values: int) -> "Pass":
        """With about this many `values` to a program."""
        columns = max(staging.least_columns, min(padded(staging.depth), 256))
        return cls(staging, max(1, values // columns), columns, ceil_div(staging.depth, columns))

    def programs(self, count: int) -> int:
        return ceil_div(count, self.rows) * self.across


@triton.jit
def store_staged(
    values: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor | None,
    row: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    S: tl.constexpr,
) -> None:
    """[rows, columns] in the layer's type, from column `first` on. `row` and `live` are [rows, 1]."""
    R: tl.constexpr = S.rounding
    COLUMNS: tl.constexpr = values.shape[1]
    column = first + tl.arange(0, COLUMNS)[None, :]
    if R is not None:
        ELEMENT: tl.constexpr = R.element
        if tl.constexpr(S.depth) % COLUMNS != 0:
            values = tl.where(column < S.depth, values, 0.0)
        rounded, scale = scale_groups(values.to(tl.float32), R)
        if scales is None:
            rounded = nearest(rounded, ELEMENT) * scale
        else:
            GROUPS: tl.constexpr = scale.shape[1]
            group = first // COLUMNS * GROUPS + tl.arange(0, GROUPS)[None, :]
            scale = tl.reshape(scale, [scale.shape[0], GROUPS])
            if R.power_of_two:
                scale = (scale.to(tl.int32, bitcast=True) >> 23).to(tl.uint8)
            tl.store(scales + row.to(tl.int64) * R.groups + group, scale, live & (group < R.groups))
            if ELEMENT != "e4m3" or R.power_of_two:  # the cast to FP8 rounds by itself, but need not saturate
                rounded = nearest(rounded, ELEMENT)
        values = tl.reshape(rounded, values.shape)
        if R.per_byte == 2:
            values, column = pack_e2m1(values), first // 2 + tl.arange(0, COLUMNS // 2)[None, :]
        else:
            values = to_operand(values, out.dtype.element_ty)
    if S.order is not None:
        ORDER: tl.constexpr = S.order
        values = reorder(values, ORDER)
    tl.store(out + row.to(tl.int64) * S.stored_depth + column, values, live & (column < S.stored_depth))


@triton.jit
def stage(
    source: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor | None,
    count: tl.tensor,
    program: tl.tensor,
    PASS: tl.constexpr,
) -> None:
    """One program's share of source [count, depth], to out and scales."""
    S: tl.constexpr = PASS.staging
    row = program // PASS.across * PASS.rows + tl.arange(0, PASS.rows)[:, None]
    first = program % PASS.across * PASS.columns
    column = first + tl.arange(0, PASS.columns)[None, :]
    values = tl.load(source + row.to(tl.int64) * S.depth + column, (row < count) & (column < S.depth), 0.0)
    store_staged(values, out, scales, row, row < count, first, S)


@triton.jit(do_not_specialize=["count"])
def _stage(
    source: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor | None,
    count: tl.tensor,
    PASS: tl.constexpr,
    FENCE: tl.constexpr,
) -> None:
    FENCE()
    stage(source, out, scales, count, tl.program_id(0), PASS)


class Stager:
    """A launch of its own, for rows whose groups no program of the kernel before holds whole."""

    def __init__(self, staging: Staging, platform: Platform) -> None:
        self._pass = Pass.of(staging, 2048)
        self._launch = Launcher(_stage, platform, self._pass, num_warps=min(16, max(4, self._pass.columns // 1024)))

    def __call__(self, rows: torch.Tensor) -> Rows:
        count = rows.shape[0]
        staged = self._pass.staging.allocate(rows, count, rows.dtype)
        self._launch(self._pass.programs(count), rows, *staged, count)
        return staged
