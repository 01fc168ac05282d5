"""One step of a GEMM along its depth, for each way of holding the weights, and what is left to do after the last.

`matrix` is the weight, its `tables`, the expert and the first output. `source_scales` points at each row's scales.
"""

import triton
import triton.language as tl

from moe_backends.kernels.projection import weight_rows, within
from moe_backends.kernels.quant import unpack
from moe_backends.kernels.quant.dequant import (
    load_codes,
    load_expanded,
    load_global,
    load_scales,
    load_words,
    load_zeros,
    spread,
)
from moe_backends.kernels.quant.scales import divide_by_static, nearest, to_operand


@triton.jit
def start(ROWS: tl.constexpr, P: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Zeros for one of a program's sums, which `step` keeps in the type that they come in.

    On Hopper a product runs on while the next step begins, and reads a computed left operand from registers.
    Triton 3.6 lets that next step overwrite them. It does wait for a product whose result is used, so there the
    sum is carried as the bits of another type, which costs nothing else.
    """
    COLUMNS: tl.constexpr = TILE.columns
    WAITS: tl.constexpr = P.unpacks if TILE.swapped else P.rounds_statically
    TYPE: tl.constexpr = tl.int32 if P.sums_integers != WAITS else tl.float32
    return tl.zeros([COLUMNS, ROWS] if TILE.swapped else [ROWS, COLUMNS], TYPE)


@triton.jit
def step(
    carried: tl.tensor,
    rows: tl.tensor,
    source_scales: tl.tensor | None,
    matrix: tl.tuple,
    k: tl.tensor,
    P: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    total = _summed(carried, P)
    if P.rounds_statically:
        _weight, tables, expert, _first = matrix
        scaled = divide_by_static(rows.to(tl.float32), tl.load(tables[4] + expert))
        rows = nearest(scaled, "e4m3").to(rows.dtype) if P.packing.operand is None else scaled
    if P.packing is None:
        total = _dot(rows, _load_whole(matrix, k, P, TILE), total, TILE)
    elif P.block_scaled:
        total = _block_scaled_step(total, rows, source_scales, matrix, k, P, TILE)
    elif P.packing.operand is None:
        total = _dot(rows, tl.trans(_expand(matrix, k, P, TILE)), total, TILE)
    else:
        total = _native_step(total, rows, source_scales, matrix, k, P, TILE)
    return total.to(carried.dtype, bitcast=True)


@triton.jit
def finish(
    carried: tl.tensor, source_scales: tl.tensor | None, matrix: tl.tuple, P: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """float32 [rows, columns], with every scale applied."""
    _weight, tables, expert, _first = matrix
    total = _summed(carried, P).to(tl.float32)
    if TILE.swapped:
        total = tl.trans(total)
    if P.packing is not None and not P.block_scaled:
        row, exists = _rows(matrix, P, TILE)
        if P.packing.operand is not None or P.packing.order is not None:
            if P.packing.groups == 1:
                total *= load_scales(tables, expert, row, exists, 0, P).to(tl.float32)[None, :]
            if tables[2] is not None:
                total *= load_global(tables, expert, row, exists, P)[None, :]
        if P.packing.is_fnuz:
            total *= 4.0
        if P.rounds_statically:
            total *= tl.load(tables[4] + expert)
        if source_scales is not None and not P.scales_rows_each_step:
            total *= tl.load(source_scales)[:, None]
    return total


@triton.jit
def _summed(carried: tl.tensor, P: tl.constexpr) -> tl.tensor:
    return carried.to(tl.int32 if P.sums_integers else tl.float32, bitcast=True)


@triton.jit
def _rows(matrix: tl.tuple, P: tl.constexpr, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    COLUMNS: tl.constexpr = TILE.columns
    return weight_rows(matrix[3], COLUMNS, P, 2 if TILE.paired else 1)


@triton.jit
def _dot(rows: tl.tensor, block: tl.tensor, total: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """`total` plus [rows, depth] times [depth, columns], or the transpose of that if the tile is swapped."""
    if TILE.swapped:
        total = tl.dot(tl.trans(block), tl.trans(rows), total, input_precision="ieee", out_dtype=total.dtype)
    else:
        total = tl.dot(rows, block, total, input_precision="ieee", out_dtype=total.dtype)
    return total


@triton.jit
def _load_whole(matrix: tl.tuple, k: tl.tensor, P: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """[entries, columns] of weights that need no unpacking."""
    weight, _tables, expert, first = matrix
    COLUMNS: tl.constexpr = TILE.columns
    DEPTH: tl.constexpr = TILE.depth // P.inputs_per_entry
    k //= P.inputs_per_entry
    if TILE.described:
        block = tl.trans(tl.reshape(weight.load([expert * P.parts, first, k]), [COLUMNS, DEPTH]))
    else:
        row, exists = _rows(matrix, P, TILE)
        depth = k + tl.arange(0, DEPTH)[:, None]
        rows = weight + expert.to(tl.int64) * P.expert_stride + row[None, :].to(tl.int64) * P.row_stride
        mask = exists[None, :] & within(depth, P.depth // P.inputs_per_entry, DEPTH)
        block = tl.load(rows + depth.to(tl.int64) * P.depth_stride, mask, 0.0)
    return block


@triton.jit
def _load_words(matrix: tl.tuple, k: tl.tensor, P: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """[columns, words]. Load them after their scales: the last load decides which thread gets what."""
    weight, _tables, expert, first = matrix
    COLUMNS: tl.constexpr = TILE.columns
    DEPTH: tl.constexpr = TILE.depth
    WORDS: tl.constexpr = DEPTH // P.packing.per_word
    if TILE.described:
        block = tl.reshape(weight.load([expert * P.parts, first, k // P.packing.per_word]), [COLUMNS, WORDS])
    else:
        row, exists = _rows(matrix, P, TILE)
        block = load_words(weight, expert, row[:, None], exists[:, None], k, DEPTH, P)
    return block


@triton.jit
def _by_word(load: tl.constexpr, matrix: tl.tuple, k: tl.tensor, P: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """[columns, words]: the scale or the zero point of each word."""
    _weight, tables, expert, _first = matrix
    Q: tl.constexpr = P.packing
    # With fewer entries than threads, Triton would send the whole unpacked block through shared memory.
    RUN: tl.constexpr = min(Q.run, TILE.depth, TILE.depth * TILE.columns // (TILE.lanes * TILE.warps))
    WORDS: tl.constexpr = TILE.depth // Q.per_word
    row, exists = _rows(matrix, P, TILE)
    run = k // RUN + tl.arange(0, TILE.depth // RUN)[None, :]
    group = run if Q.group == RUN else run * RUN // Q.group
    return spread(load(tables, expert, row[:, None], exists[:, None], group, P, True), WORDS)


@triton.jit
def _expand(matrix: tl.tuple, k: tl.tensor, P: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """[columns, depth] in the layer's type. Each weight is rounded once."""
    weight, tables, expert, _first = matrix
    Q: tl.constexpr = P.packing
    TYPE: tl.constexpr = P.stored_type
    DEPTH: tl.constexpr = TILE.depth
    row, exists = _rows(matrix, P, TILE)
    if Q.order is None:
        block = _narrow(load_expanded(weight, tables, expert, row[:, None], exists[:, None], k, DEPTH, P), P)
    else:
        ELEMENT: tl.constexpr = Q.element
        ORDER: tl.constexpr = Q.order
        zeros = None
        if tables[1] is not None:
            zeros = _by_word(load_zeros, matrix, k, P, TILE)
        if Q.groups > 1:
            scale = _by_word(load_scales, matrix, k, P, TILE)[:, :, None, None]
        UNPACKED: tl.constexpr = tl.float16 if Q.widens else TYPE
        values = unpack.to_floats(_load_words(matrix, k, P, TILE), zeros, expert >> 31, ELEMENT, UNPACKED)
        values *= tl.full([1], unpack.unit(ELEMENT, UNPACKED), UNPACKED)
        # Scaled after `as_operand`, the block would take a turn through shared memory.
        if Q.groups > 1:
            if Q.scale == "e4m3":
                scale = scale.to(tl.float32).to(UNPACKED)
            if scale.dtype == TYPE and not Q.widens:
                values *= scale
            else:
                values = values.to(tl.float32) * scale.to(tl.float32)
        block = unpack.as_operand(_narrow(values, P), ORDER)
    return block


@triton.jit
def _narrow(values: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """To the layer's type. Where that takes software, a cast would test each value for NaN, with a register apiece."""
    if P.packing.widens:
        bits = values.to(tl.float32).to(tl.int32, bitcast=True)
        if P.packing.scale == "float" or P.packing.order is None:  # others are exact
            bits += 0x7FFF + (bits >> 16 & 1)
        values = (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    return values.to(P.stored_type)


@triton.jit
def _load_int4(matrix: tl.tuple, k: tl.tensor, P: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """int8 [columns, depth], within one group."""
    weight, tables, expert, _first = matrix
    Q: tl.constexpr = P.packing
    if Q.order is None:
        DEPTH: tl.constexpr = TILE.depth
        row, exists = _rows(matrix, P, TILE)
        block = load_codes(weight, expert, row[:, None], exists[:, None], k, DEPTH, P).to(tl.int8) - 8
        if tables[1] is not None:
            block -= load_zeros(tables, expert, row, exists, k // Q.group, P)[:, None]
    else:
        ORDER: tl.constexpr = Q.order
        zeros = None
        if tables[1] is not None:
            zeros = _by_word(load_zeros, matrix, k, P, TILE)
        block = unpack.as_operand(unpack.to_bytes(_load_words(matrix, k, P, TILE), zeros, expert >> 31), ORDER)
    return block


@triton.jit
def _column_scales(matrix: tl.tuple, group: tl.tensor, P: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """float32 [columns]."""
    _weight, tables, expert, first = matrix
    OUTPUTS: tl.constexpr = TILE.columns // P.parts
    if P.packing.block_rows % OUTPUTS == 0:  # one number for each part, which leaves one operation for each sum
        exists = first < P.width
        scale = load_scales(tables, expert, first, exists, group, P)
        last = load_scales(tables, expert, (P.parts - 1) * P.width + first, exists, group, P)
        scale = tl.where(tl.arange(0, TILE.columns) < OUTPUTS, scale, last)
    else:
        row, exists = _rows(matrix, P, TILE)
        scale = load_scales(tables, expert, row, exists, group, P)
    return scale.to(tl.float32)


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
    block = tl.trans(_load_int4(matrix, k, P, TILE)) if Q.element == "int4" else _load_whole(matrix, k, P, TILE)
    if Q.groups == 1:
        total = _dot(to_operand(rows, block.dtype) if P.rounds_statically else rows, block, total, TILE)
    else:  # the scales are loaded first, so that they arrive while the product runs
        scale = tl.expand_dims(_column_scales(matrix, k // Q.group, P, TILE), 1 if TILE.swapped else 0)
        if P.scales_rows_each_step:
            scale *= tl.expand_dims(tl.load(source_scales + k // Q.group), 0 if TILE.swapped else 1)
        nothing = tl.zeros(total.shape, tl.int32 if Q.element == "int4" else tl.float32)
        total += _dot(rows, block, nothing, TILE).to(tl.float32) * scale
    return total


@triton.jit
def _block_scaled_step(
    total: tl.tensor,
    rows: tl.tensor,
    source_scales: tl.tensor,
    matrix: tl.tuple,
    k: tl.tensor,
    P: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """MX on both sides, as it is stored."""
    _weight, tables, expert, _first = matrix
    Q: tl.constexpr = P.packing
    ELEMENT: tl.constexpr = tl.constexpr(Q.element)  # Triton 3.6's interpreter takes no plain string
    BLOCKS: tl.constexpr = TILE.depth // 32
    tl.static_assert(not TILE.swapped)
    row, exists = _rows(matrix, P, TILE)
    group = k // 32 + tl.arange(0, BLOCKS)[None, :]
    is_inside = within(group, Q.groups, BLOCKS)
    table = tables[0] + expert.to(tl.int64) * (P.parts * P.width * Q.groups)
    scales = tl.load(table + row[:, None] * Q.groups + group, exists[:, None] & is_inside, 0)
    row_scales = tl.load(source_scales[:, None] + group, is_inside, 0)
    return tl.dot_scaled(rows, row_scales, ELEMENT, _load_whole(matrix, k, P, TILE), scales, ELEMENT, total)
