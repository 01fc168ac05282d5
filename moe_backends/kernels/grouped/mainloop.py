"""The grouped GEMM's mainloop: one step along K for each `QuantStrategy`, and the scales that are applied afterwards.

`matrix` is a tuple of the weight, its `qparams`, the expert and the first output column. `a_scales` points at each
activation row's scales. `Q` is a `WeightQuant`.
"""

import triton
import triton.language as tl

from moe_backends.kernels.projection import in_bounds, weight_rows
from moe_backends.kernels.quant import unpack
from moe_backends.kernels.quant.dequant import (
    load_codes,
    load_dequantized,
    load_global,
    load_int4_pairs,
    load_scales,
    load_words,
    load_zeros,
    repeat_columns,
)
from moe_backends.kernels.quant.scales import divide_by_static, round_to_element, to_operand


@triton.jit
def init(BLOCK_M: tl.constexpr, P: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Return a zeroed accumulator. `step` returns it in the same dtype.

    On Hopper a wgmma is still running when the next step begins, and it reads a computed left operand from registers.
    Triton 3.6 lets the next step overwrite those registers. Triton does wait for a wgmma whose result is used, so in
    that case the accumulator is bitcast to another dtype between steps. That forces the wait and costs nothing else.
    """
    BLOCK_N: tl.constexpr = TILE.block_n
    FORCES_WAIT: tl.constexpr = (P.unpacks_weights or P.dequantizes_transpose) if TILE.swap_ab else P.static_act_quant
    TYPE: tl.constexpr = tl.int32 if P.has_int_acc != FORCES_WAIT else tl.float32
    return tl.zeros([BLOCK_N, BLOCK_M] if TILE.swap_ab else [BLOCK_M, BLOCK_N], TYPE)


@triton.jit
def step(
    carried: tl.tensor,
    rows: tl.tensor,
    a_scales: tl.tensor | None,
    matrix: tl.tuple,
    k: tl.tensor,
    P: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Return the accumulator plus the product of `rows` and the weights' `block_k` columns from `k` on."""
    acc = _as_acc(carried, P)
    if P.static_act_quant:
        _weight, qparams, expert, _n_start = matrix
        scaled = divide_by_static(rows.to(tl.float32), tl.load(qparams[4] + expert))
        rows = round_to_element(scaled, "e4m3").to(rows.dtype) if P.weight_quant.operand is None else scaled
    if P.dequantizes_transpose:
        acc = _dot(rows, _dequantize_transpose(matrix, k, P, TILE), acc, TILE)
    elif P.weight_quant is None:
        acc = _dot(rows, _load_direct(matrix, k, P, TILE), acc, TILE)
    elif P.block_scaled:
        acc = _block_scaled_step(acc, rows, a_scales, matrix, k, P, TILE)
    elif P.weight_quant.operand is None:
        acc = _dot(rows, tl.trans(_dequantize(matrix, k, P, TILE)), acc, TILE)
    else:
        acc = _step_8bit(acc, rows, a_scales, matrix, k, P, TILE)
    return acc.to(carried.dtype, bitcast=True)


@triton.jit
def finish(
    carried: tl.tensor, a_scales: tl.tensor | None, matrix: tl.tuple, P: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """Return the accumulator as float32 [M, N], with every remaining scale applied."""
    _weight, qparams, expert, _n_start = matrix
    acc = _as_acc(carried, P).to(tl.float32)
    if TILE.swap_ab:
        acc = tl.trans(acc)
    if P.weight_quant is not None and not P.block_scaled:
        row, exists = _weight_rows(matrix, P, TILE)
        if P.weight_quant.operand is not None or P.weight_quant.permutation is not None:
            if P.weight_quant.num_groups == 1:
                acc *= load_scales(qparams, expert, row, exists, 0, P).to(tl.float32)[None, :]
            if qparams[2] is not None:
                acc *= load_global(qparams, expert, row, exists, P)[None, :]
        if P.weight_quant.is_fnuz:
            acc *= 4.0
        if P.static_act_quant:
            acc *= tl.load(qparams[4] + expert)
        if a_scales is not None and not P.has_act_groups:
            acc *= tl.load(a_scales)[:, None]
    elif P.block_scaled and qparams[2] is not None:
        row, exists = _weight_rows(matrix, P, TILE)
        acc *= load_global(qparams, expert, row, exists, P)[None, :]
    if P.quantizes_by_route:
        acc *= tl.load(qparams[4] + expert)
    return acc


@triton.jit
def _as_acc(carried: tl.tensor, P: tl.constexpr) -> tl.tensor:
    return carried.to(tl.int32 if P.has_int_acc else tl.float32, bitcast=True)


@triton.jit
def _weight_rows(matrix: tl.tuple, P: tl.constexpr, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    BLOCK_N: tl.constexpr = TILE.block_n
    return weight_rows(matrix[3], BLOCK_N, P, 2 if TILE.paired_n else 1)


@triton.jit
def _dot(rows: tl.tensor, block: tl.tensor, acc: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Return `acc + rows @ block` for [M, K] and [K, N]. With `swap_ab`, `acc` and the result are transposed."""
    if TILE.swap_ab:
        acc = tl.dot(tl.trans(block), tl.trans(rows), acc, input_precision="ieee", out_dtype=acc.dtype)
    else:
        acc = tl.dot(rows, block, acc, input_precision="ieee", out_dtype=acc.dtype)
    return acc


@triton.jit
def _load_direct(matrix: tl.tuple, k: tl.tensor, P: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Return a [K, N] block of weights that need no unpacking. K counts stored elements."""
    weight, _qparams, expert, n_start = matrix
    BLOCK_N: tl.constexpr = TILE.block_n
    BLOCK_K: tl.constexpr = TILE.block_k // P.act_pack_factor
    k //= P.act_pack_factor
    if TILE.use_tma and P.is_n_major:
        block = tl.reshape(weight.load([expert, k, n_start]), [BLOCK_K, BLOCK_N])
    elif TILE.use_tma:
        block = tl.trans(tl.reshape(weight.load([expert * P.parts, n_start, k]), [BLOCK_N, BLOCK_K]))
    else:
        row, exists = _weight_rows(matrix, P, TILE)
        k_offsets = k + tl.arange(0, BLOCK_K)[:, None]
        rows = weight + expert.to(tl.int64) * P.expert_stride + row[None, :].to(tl.int64) * P.row_stride
        mask = exists[None, :] & in_bounds(k_offsets, P.size_k // P.act_pack_factor, BLOCK_K)
        block = tl.load(rows + k_offsets.to(tl.int64) * P.k_stride, mask, 0.0)
    return block


@triton.jit
def _load_words(matrix: tl.tuple, k: tl.tensor, P: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Return packed weights [N, words]. Call it after loading their scales, as the last load sets the thread layout."""
    weight, _qparams, expert, n_start = matrix
    BLOCK_N: tl.constexpr = TILE.block_n
    BLOCK_K: tl.constexpr = TILE.block_k
    WORDS: tl.constexpr = BLOCK_K // P.weight_quant.per_word
    if TILE.use_tma:
        block = tl.reshape(weight.load([expert * P.parts, n_start, k // P.weight_quant.per_word]), [BLOCK_N, WORDS])
    else:
        row, exists = _weight_rows(matrix, P, TILE)
        block = load_words(weight, expert, row[:, None], exists[:, None], k, BLOCK_K, P)
    return block


@triton.jit
def _load_per_word(
    load: tl.constexpr, matrix: tl.tuple, k: tl.tensor, P: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """Return the scale or the zero point of each word, [N, words]."""
    _weight, qparams, expert, _n_start = matrix
    Q: tl.constexpr = P.weight_quant
    # With fewer entries than threads, Triton would send the whole unpacked block through shared memory.
    K_PER_SCALE: tl.constexpr = min(
        Q.k_per_scale, TILE.block_k, TILE.block_k * TILE.block_n // (TILE.warp_size * TILE.num_warps)
    )
    WORDS: tl.constexpr = TILE.block_k // Q.per_word
    row, exists = _weight_rows(matrix, P, TILE)
    scale_index = k // K_PER_SCALE + tl.arange(0, TILE.block_k // K_PER_SCALE)[None, :]
    group = scale_index if Q.group_size == K_PER_SCALE else scale_index * K_PER_SCALE // Q.group_size
    return repeat_columns(load(qparams, expert, row[:, None], exists[:, None], group, P, True), WORDS)


@triton.jit
def _dequantize(matrix: tl.tuple, k: tl.tensor, P: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Return weights [N, K] in the layer's dtype. Each weight is rounded only once."""
    weight, qparams, expert, _n_start = matrix
    Q: tl.constexpr = P.weight_quant
    TYPE: tl.constexpr = P.tl_dtype
    BLOCK_K: tl.constexpr = TILE.block_k
    row, exists = _weight_rows(matrix, P, TILE)
    if Q.permutation is None:
        block = _to_layer_dtype(
            load_dequantized(weight, qparams, expert, row[:, None], exists[:, None], k, BLOCK_K, P), P
        )
    else:
        ELEMENT: tl.constexpr = Q.element
        PERMUTATION: tl.constexpr = Q.permutation
        zeros = None
        if qparams[1] is not None:
            zeros = _load_per_word(load_zeros, matrix, k, P, TILE)
        if Q.num_groups > 1:
            scale = _load_per_word(load_scales, matrix, k, P, TILE)[:, :, None, None]
        UNPACKED: tl.constexpr = tl.float16 if Q.emulates_bfloat16 else TYPE
        values = unpack.to_floats(_load_words(matrix, k, P, TILE), zeros, expert >> 31, ELEMENT, UNPACKED)
        values *= tl.full([1], unpack.exponent_bias_factor(ELEMENT, UNPACKED), UNPACKED)
        # Scale before `as_operand`. Scaling after it would send the block through shared memory.
        if Q.num_groups > 1:
            if Q.scale == "e4m3":
                scale = scale.to(tl.float32).to(UNPACKED)
            if scale.dtype == TYPE and not Q.emulates_bfloat16:
                values *= scale
            else:
                values = values.to(tl.float32) * scale.to(tl.float32)
        block = unpack.as_operand(_to_layer_dtype(values, P), PERMUTATION)
    return block


@triton.jit
def _dequantize_transpose(matrix: tl.tuple, k: tl.tensor, P: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Return weights [K, N] in the layer's dtype for the backward pass, in which K counts the stored rows."""
    weight, qparams, expert, n_start = matrix
    FORWARD: tl.constexpr = P.forward
    BLOCK_N: tl.constexpr = TILE.block_n
    row = k + tl.arange(0, TILE.block_k)[:, None]
    exists = in_bounds(row, P.size_k, TILE.block_k)
    Q: tl.constexpr = FORWARD.weight_quant
    IS_REGULAR: tl.constexpr = Q.permutation is not None
    if IS_REGULAR and Q.element == "int4" and not Q.emulates_bfloat16 and qparams[0].dtype.element_ty == P.tl_dtype:
        block = load_int4_pairs(weight, qparams, expert, row, exists, n_start, BLOCK_N, FORWARD)
    else:
        block = load_dequantized(weight, qparams, expert, row, exists, n_start, BLOCK_N, FORWARD, IS_REGULAR)
    return block.to(P.tl_dtype)


@triton.jit
def _to_layer_dtype(values: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """Cast to the layer's dtype.

    Where bfloat16 is emulated this rounds by hand, because a cast would spend a register per value on a NaN check.
    """
    if P.weight_quant.emulates_bfloat16:
        bits = values.to(tl.float32).to(tl.int32, bitcast=True)
        if P.weight_quant.scale == "float" or P.weight_quant.permutation is None:  # the other cases are exact
            bits += 0x7FFF + (bits >> 16 & 1)
        values = (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    return values.to(P.tl_dtype)


@triton.jit
def _load_int4(matrix: tl.tuple, k: tl.tensor, P: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Return int4 weights as int8 [N, K], minus their zero points. The block must be within one scale group."""
    weight, qparams, expert, _n_start = matrix
    Q: tl.constexpr = P.weight_quant
    if Q.permutation is None:
        BLOCK_K: tl.constexpr = TILE.block_k
        row, exists = _weight_rows(matrix, P, TILE)
        block = load_codes(weight, expert, row[:, None], exists[:, None], k, BLOCK_K, P).to(tl.int8) - 8
        if qparams[1] is not None:
            block -= load_zeros(qparams, expert, row, exists, k // Q.group_size, P)[:, None]
    else:
        PERMUTATION: tl.constexpr = Q.permutation
        zeros = None
        if qparams[1] is not None:
            zeros = _load_per_word(load_zeros, matrix, k, P, TILE)
        block = unpack.as_operand(unpack.to_bytes(_load_words(matrix, k, P, TILE), zeros, expert >> 31), PERMUTATION)
    return block


@triton.jit
def _column_scales(matrix: tl.tuple, group: tl.tensor, P: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Return the float32 weight scales [N] of `group`."""
    _weight, qparams, expert, n_start = matrix
    OUTPUTS: tl.constexpr = TILE.block_n // P.parts
    if P.weight_quant.block_rows % OUTPUTS == 0:  # one scale per part leaves one operation per accumulator value
        exists = n_start < P.size_n
        scale = load_scales(qparams, expert, n_start, exists, group, P)
        last = load_scales(qparams, expert, (P.parts - 1) * P.size_n + n_start, exists, group, P)
        scale = tl.where(tl.arange(0, TILE.block_n) < OUTPUTS, scale, last)
    else:
        row, exists = _weight_rows(matrix, P, TILE)
        scale = load_scales(qparams, expert, row, exists, group, P)
    return scale.to(tl.float32)


@triton.jit
def _step_8bit(
    acc: tl.tensor,
    rows: tl.tensor,
    a_scales: tl.tensor | None,
    matrix: tl.tuple,
    k: tl.tensor,
    P: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Run a step on 8-bit operands. A step is within one scale group, so the scales are applied after its MMA."""
    Q: tl.constexpr = P.weight_quant
    tl.static_assert(TILE.block_k <= Q.k_per_scale)
    block = tl.trans(_load_int4(matrix, k, P, TILE)) if Q.element == "int4" else _load_direct(matrix, k, P, TILE)
    if Q.num_groups == 1:
        acc = _dot(to_operand(rows, block.dtype) if P.static_act_quant else rows, block, acc, TILE)
    else:  # the scales are loaded first, so that they arrive while the MMA runs
        scale = tl.expand_dims(_column_scales(matrix, k // Q.group_size, P, TILE), 1 if TILE.swap_ab else 0)
        if P.has_act_groups:
            scale *= tl.expand_dims(tl.load(a_scales + k // Q.group_size), 0 if TILE.swap_ab else 1)
        zero_acc = tl.zeros(acc.shape, tl.int32 if Q.element == "int4" else tl.float32)
        acc += _dot(rows, block, zero_acc, TILE).to(tl.float32) * scale
    return acc


@triton.jit
def _block_scaled_step(
    acc: tl.tensor,
    rows: tl.tensor,
    a_scales: tl.tensor,
    matrix: tl.tuple,
    k: tl.tensor,
    P: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Run a step with a block-scaled MMA, which takes both operands as they are stored."""
    _weight, qparams, expert, _n_start = matrix
    Q: tl.constexpr = P.weight_quant
    ELEMENT: tl.constexpr = tl.constexpr(Q.element)  # Triton 3.6's interpreter takes no plain string
    BLOCKS: tl.constexpr = TILE.block_k // Q.group_size
    tl.static_assert(not TILE.swap_ab)
    row, exists = _weight_rows(matrix, P, TILE)
    group = k // Q.group_size + tl.arange(0, BLOCKS)[None, :]
    is_inside = in_bounds(group, Q.num_groups, BLOCKS)
    table = qparams[0] + expert.to(tl.int64) * (P.parts * P.size_n * Q.num_groups)
    scales = tl.load(table + row[:, None] * Q.num_groups + group, exists[:, None] & is_inside, 0)
    row_scales = tl.load(a_scales[:, None] + group, is_inside, 0)
    if Q.scale == "e4m3":
        scales, row_scales = scales.to(tl.float8e4nv, bitcast=True), row_scales.to(tl.float8e4nv, bitcast=True)
    return tl.dot_scaled(rows, row_scales, ELEMENT, _load_direct(matrix, k, P, TILE), scales, ELEMENT, acc)
