"""One step of a GEMM along its depth, for each way of holding the weights, and what is left to do after the last.

`matrix` is the weight, its `tables`, the expert and the first output. `source_scales` points at each row's scales.
"""

import triton
import triton.language as tl

from moe_backends.kernels.projection import weight_rows, within
from moe_backends.kernels.rounding import nearest
from moe_backends.kernels.unpacking import load_codes, load_expanded, load_scales, load_zeros


@triton.jit
def start(ROWS: tl.constexpr, P: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    COLUMNS: tl.constexpr = TILE.columns
    if TILE.swapped:
        total = tl.zeros([COLUMNS, ROWS], tl.float32)
    else:
        total = tl.zeros([ROWS, COLUMNS], tl.int32 if P.sums_integers else tl.float32)
    return total


@triton.jit
def step(
    total: tl.tensor,
    rows: tl.tensor,
    source_scales: tl.tensor | None,
    matrix: tl.tuple,
    k: tl.tensor,
    P: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    if P.packing is None:
        total = tl.dot(rows, _load_whole(matrix, k, P, TILE), total, input_precision="ieee")
    elif P.packing.operand is None:
        total = _expanded_step(total, rows, matrix, k, P, TILE)
    else:
        total = _native_step(total, rows, source_scales, matrix, k, P, TILE)
    return total


@triton.jit
def finish(
    total: tl.tensor, source_scales: tl.tensor | None, matrix: tl.tuple, P: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """float32 [rows, columns], with every scale applied."""
    _weight, tables, expert, _first = matrix
    total = (tl.trans(total) if TILE.swapped else total).to(tl.float32)
    if P.packing is not None:
        if P.packing.operand is not None and P.packing.groups == 1:
            row, exists = _rows(matrix, P, TILE)
            total *= load_scales(tables, expert, row, exists, 0, P)[None, :]
        if tables[4] is not None:
            total *= tl.load(tables[4] + expert)
        if source_scales is not None and not P.scales_rows_each_step:
            total *= tl.load(source_scales)
    return total


@triton.jit
def _rows(matrix: tl.tuple, P: tl.constexpr, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    COLUMNS: tl.constexpr = TILE.columns
    return weight_rows(matrix[3], COLUMNS, P)


@triton.jit
def _load_whole(matrix: tl.tuple, k: tl.tensor, P: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """[depth, columns] of weights that need no unpacking."""
    weight, _tables, expert, first = matrix
    COLUMNS: tl.constexpr = TILE.columns
    DEPTH: tl.constexpr = TILE.depth
    if TILE.described:
        block = tl.trans(tl.reshape(weight.load([expert * P.parts, first, k]), [COLUMNS, DEPTH]))
    else:
        row, exists = weight_rows(first, COLUMNS, P)
        depth = k + tl.arange(0, DEPTH)[:, None]
        rows = weight + expert.to(tl.int64) * P.expert_stride + row[None, :].to(tl.int64) * P.row_stride
        mask = exists[None, :] & within(depth, P.depth, DEPTH)
        block = tl.load(rows + depth.to(tl.int64) * P.depth_stride, mask, 0.0)
    return block


@triton.jit
def _round_statically(rows: tl.tensor, matrix: tl.tuple) -> tl.tensor:
    _weight, tables, expert, _first = matrix
    return nearest(tl.div_rn(rows.to(tl.float32), tl.load(tables[4] + expert)), "e4m3")


@triton.jit
def _expanded_step(
    total: tl.tensor, rows: tl.tensor, matrix: tl.tuple, k: tl.tensor, P: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    DEPTH: tl.constexpr = TILE.depth
    weight, tables, expert, _first = matrix
    if tables[4] is not None:
        rows = _round_statically(rows, matrix).to(rows.dtype)
    row, exists = _rows(matrix, P, TILE)
    block = load_expanded(weight, tables, expert, row[:, None], exists[:, None], k, DEPTH, P).to(rows.dtype)
    if TILE.swapped:
        total = tl.dot(block, tl.trans(rows), total, input_precision="ieee")
    else:
        total = tl.dot(rows, tl.trans(block), total, input_precision="ieee")
    return total


@triton.jit
def _native_step(
    total: tl.tensor,
    rows: tl.tensor,
    source_scales: tl.tensor | None,
    matrix: tl.tuple,
    k: tl.tensor,
    P: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """8-bit operands. A step lies within one group, so the scales can wait until after its product."""
    Q: tl.constexpr = P.packing
    tl.static_assert(TILE.depth <= Q.run)
    DEPTH: tl.constexpr = TILE.depth
    weight, tables, expert, _first = matrix
    row, exists = _rows(matrix, P, TILE)
    if Q.element == "int4":
        values = load_codes(weight, expert, row[:, None], exists[:, None], k, DEPTH, P).to(tl.int8) - 8
        if tables[1] is not None:
            values -= load_zeros(tables, expert, row, exists, k // Q.group, P)[:, None]
        block = tl.trans(values)
    else:
        block = _load_whole(matrix, k, P, TILE)
    if tables[4] is not None:
        rows = _round_statically(rows, matrix).to(block.dtype)
    if Q.groups == 1:
        total = tl.dot(rows, block, total, out_dtype=total.dtype)
    else:
        product = tl.dot(rows, block).to(tl.float32)
        if P.scales_rows_each_step:
            product *= tl.load(source_scales + k // Q.group)
        total += product * load_scales(tables, expert, row, exists, k // Q.group, P)[None, :]
    return total
