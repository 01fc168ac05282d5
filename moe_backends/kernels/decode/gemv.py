"""Matrix-vector products without tensor cores, for several routes at once.

Each thread loads 16 bytes of a weight row, and reduces each chunk of them that has one scale, without communicating.
Threads must therefore be spread in the same way over the weights, the inputs and the scales: first along K and
then along the routes. Triton picks that for each load from the order of its axes, which is why the loads permute them.
"""

import triton
import triton.language as tl

from moe_backends.kernels.projection import in_bounds, weight_rows
from moe_backends.kernels.quant import unpack
from moe_backends.kernels.quant.dequant import load_codes, load_global, load_scales, load_words, load_zeros
from moe_backends.kernels.quant.scales import (
    divide,
    divide_by_static,
    divide_groups,
    magnitudes,
    round_to_element,
    scale_for,
)


@triton.constexpr_function
def _spreads_from_last_axis() -> bool:
    """Return whether a load's threads fill its non-contiguous axes from the last to the first, as from Triton 3.7."""
    return triton.__version__[:4] != "3.6."


@triton.jit
def _load_order(values: tl.tensor) -> tl.tensor:
    """Permute [routes, N, K] to the order in which to load it, or back. AMD's compiler cannot permute pointers."""
    if _spreads_from_last_axis():
        values = tl.permute(values, 1, 0, 2)
    return values


@triton.jit
def gemv(
    vectors: tl.tensor,
    weight: tl.tensor,
    qparams: tl.tuple,
    slot: tl.tensor,
    valid: tl.tensor,
    n_start: tl.tensor,
    P: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Return partial sums [routes, N, chunks] of each route's vector times its expert's rows from `n_start` on.

    The caller sums over the chunks. `vectors`, `slot` and `valid` are [routes, 1, 1], and a route that is not valid
    gives zeros. Every program quantizes the vectors itself while its weight loads are in flight.
    """
    WEIGHT_ROWS: tl.constexpr = TILE.block_n * P.parts
    BLOCK_K: tl.constexpr = TILE.block_k
    CHUNKS: tl.constexpr = TILE.block_k // P.gemv_chunk
    row, exists = weight_rows(n_start, WEIGHT_ROWS, P)
    row, exists = row[None, :, None], exists[None, :, None]
    rows = weight + _load_order(slot).to(tl.int64) * P.expert_stride + _load_order(row).to(tl.int64) * P.row_stride
    input_scale = None
    if qparams[4] is not None:
        input_scale = tl.load(qparams[4] + slot, valid, 1.0)
    elif P.act_quant is not None and P.act_quant.group_size is None:
        input_scale = _per_token_scale(vectors, valid, P, TILE)
    acc = tl.zeros([slot.shape[0], WEIGHT_ROWS, CHUNKS], tl.float32)
    for k in tl.range(0, P.size_k, TILE.block_k, loop_unroll_factor=TILE.unroll):
        if P.weight_quant is None:
            k_offsets = k + tl.arange(0, TILE.block_k)[None, None, :]
            mask = valid & in_bounds(k_offsets, P.size_k, TILE.block_k)
            matrix = tl.load(
                rows + k_offsets * P.k_stride,
                _load_order(mask & exists),
                0.0,
                eviction_policy="evict_first" if TILE.evict_first else "",
            )
            matrix = _load_order(matrix).to(tl.float32)
            acc += _sum_chunks(matrix * tl.load(vectors + k_offsets, mask, 0.0).to(tl.float32), CHUNKS)
        else:
            if P.weight_quant.native_fp8 and P.size_k % BLOCK_K != 0:
                # Subtract a 0 that the compiler cannot fold. If it knew that a whole load was out of bounds, it would
                # convert a constant from FP8, and for that ptxas 12.8 produces an arbitrary value that may be NaN.
                k -= (tl.num_programs(1) - 1) * BLOCK_K
            if P.weight_quant.num_groups > 1:
                scales = _load_per_chunk(load_scales, qparams, slot, row, valid & exists, k, P, TILE)
            if qparams[1] is not None:
                zeros = _load_per_chunk(load_zeros, qparams, slot, row, valid & exists, k, P, TILE)
            # The weights are unpacked last, because they then take four to eight times as many registers.
            matrix = _load_packed(weight, slot, row, valid & exists, k, P, TILE)
            inputs, input_scales = _quantize_inputs(_load_inputs(vectors, valid, k, P, TILE), input_scale, P)
            sums = _sum_chunks(_unpack(matrix, P) * inputs, CHUNKS) * _exponent_factor(P)
            if qparams[1] is not None:
                sums -= zeros * _sum_chunks(inputs, CHUNKS)
            sums *= input_scales
            acc += sums * scales if P.weight_quant.num_groups > 1 else sums
    if P.weight_quant is not None and P.weight_quant.num_groups == 1:
        acc *= load_scales(qparams, slot, row, valid & exists, 0, P).to(tl.float32)
    if qparams[2] is not None:
        acc *= load_global(qparams, slot, row, valid & exists, P)
    return acc if input_scale is None else acc * input_scale


@triton.jit
def _sum_chunks(values: tl.tensor, CHUNKS: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.reshape(values, [values.shape[0], values.shape[1], CHUNKS, values.shape[2] // CHUNKS]), 3)


@triton.jit
def _load_per_chunk(
    load: tl.constexpr,
    qparams: tl.tuple,
    slot: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    k: tl.tensor,
    P: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Return float32 scales or zero points [routes, N, chunks]."""
    CHUNK: tl.constexpr = P.gemv_chunk
    if 4 * P.weight_quant.per_word == 2 * CHUNK:  # each thread needs two adjacent entries, as in NVFP4
        column = tl.arange(0, TILE.block_k // CHUNK // 2) * (2 * CHUNK)
        first = _load_at(load, qparams, slot, row, exists, k, column, P, TILE)
        entries = tl.interleave(first, _load_at(load, qparams, slot, row, exists, k, column + CHUNK, P, TILE))
    else:
        entries = _load_at(load, qparams, slot, row, exists, k, tl.arange(0, TILE.block_k // CHUNK) * CHUNK, P, TILE)
    return entries


@triton.jit
def _load_at(
    load: tl.constexpr,
    qparams: tl.tuple,
    slot: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    k: tl.tensor,
    column: tl.tensor,
    P: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Return the entries [routes, N, columns] of the weights' columns `k + column`."""
    if TILE.block_k % P.weight_quant.group_size == 0:
        group = k // P.weight_quant.group_size + column // P.weight_quant.group_size
    else:
        group = (k + column) // P.weight_quant.group_size
    if _spreads_from_last_axis():
        entries = load(qparams, _load_order(slot), _load_order(row), _load_order(exists), group[None, None, :], P)
        entries = _load_order(entries)
    else:
        slot, row, exists = tl.permute(slot, 2, 0, 1), tl.permute(row, 2, 0, 1), tl.permute(exists, 2, 0, 1)
        entries = tl.permute(load(qparams, slot, row, exists, group[:, None, None], P), 1, 2, 0)
    return entries.to(tl.float32)


@triton.jit
def _load_inputs(vectors: tl.tensor, valid: tl.tensor, k: tl.tensor, P: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Return float32 inputs [routes, 1, K], loaded so that each thread has the values for its own weight chunks."""
    CHUNK: tl.constexpr = 4 * P.weight_quant.per_word  # a thread's whole load, even if that has several scales
    BLOCK_K: tl.constexpr = TILE.block_k
    chunk, piece = tl.arange(0, BLOCK_K // CHUNK) * CHUNK, tl.arange(0, CHUNK // 8) * 8
    outer, inner = (piece, chunk) if _spreads_from_last_axis() else (chunk, piece)
    k_offsets = k + outer[:, None, None, None] + inner[None, None, :, None] + tl.arange(0, 8)[None, None, None, :]
    values = tl.load(
        vectors[None, :, :, :] + k_offsets, valid[None, :, :, :] & in_bounds(k_offsets, P.size_k, BLOCK_K), 0.0
    )
    values = tl.permute(values, 1, 2, 0, 3) if _spreads_from_last_axis() else tl.permute(values, 1, 0, 2, 3)
    return tl.reshape(values.to(tl.float32), [valid.shape[0], 1, BLOCK_K])


@triton.constexpr_function
def _exponent_factor(P: tl.constexpr) -> float:
    return 1.0 if P.weight_quant.native_fp8 else unpack.exponent_bias_factor(P.weight_quant.element, tl.float16)


@triton.jit
def _load_packed(
    weight: tl.tensor,
    slot: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    k: tl.tensor,
    P: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    slot, row, exists = _load_order(slot), _load_order(row), _load_order(exists)
    if P.weight_quant.native_fp8:
        packed = load_codes(weight, slot, row, exists, k, TILE.block_k, P, TILE.evict_first)
    else:
        packed = load_words(weight, slot, row, exists, k, TILE.block_k, P, TILE.evict_first)
    return _load_order(packed)


@triton.jit
def _unpack(packed: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """Return float32 weights [routes, N, K], divided by `_exponent_factor`."""
    if P.weight_quant.native_fp8:
        values = packed.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        ELEMENT: tl.constexpr = P.weight_quant.element
        flat = tl.reshape(packed, [packed.shape[0] * packed.shape[1], packed.shape[2]])
        values = unpack.to_float32(flat, tl.num_programs(1) - 1, ELEMENT)
        values = tl.reshape(values, [packed.shape[0], packed.shape[1], values.shape[1]])
    return values


@triton.jit
def _per_token_scale(vectors: tl.tensor, valid: tl.tensor, P: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    ACT: tl.constexpr = P.act_quant
    BLOCK_K: tl.constexpr = TILE.block_k
    amax = tl.zeros([valid.shape[0], 1, BLOCK_K], tl.int32)
    for k in tl.range(0, P.size_k, BLOCK_K, loop_unroll_factor=4):
        k_offsets = k + tl.arange(0, BLOCK_K)[None, None, :]
        inputs = tl.load(vectors + k_offsets, valid & in_bounds(k_offsets, P.size_k, BLOCK_K), 0.0)
        amax = tl.maximum(amax, magnitudes(inputs.to(tl.float32)))
    return scale_for(tl.max(amax, 2, keep_dims=True), ACT)


@triton.jit
def _quantize_inputs(inputs: tl.tensor, token_scale: tl.tensor | None, P: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return quantized float32 inputs [routes, 1, K], and each chunk's scale. `token_scale` applies on top of that."""
    ACT: tl.constexpr = P.act_quant
    CHUNK: tl.constexpr = P.gemv_chunk
    ROUTES: tl.constexpr = inputs.shape[0]
    CHUNKS: tl.constexpr = inputs.shape[2] // CHUNK
    scales = tl.full([1, 1, 1], 1.0, tl.float32)
    if P.static_act_quant:
        inputs = _round(divide_by_static(inputs, token_scale), "e4m3", P)
    elif ACT is not None:
        ELEMENT: tl.constexpr = ACT.element
        if ACT.group_size is None:
            inputs = _round(divide(inputs, token_scale), ELEMENT, P)
        else:
            # Reduce one axis at a time, in the shape of the load. The threads along a merged axis may not be adjacent,
            # and Triton before 3.8 then combines the wrong ones.
            SIZE: tl.constexpr = max(ACT.group_size, CHUNK)  # a chunk is wider only if the row has a single group
            groups = tl.reshape(inputs, [ROUTES, CHUNKS * CHUNK // SIZE, SIZE // CHUNK, CHUNK])
            amax = tl.max(tl.max(magnitudes(groups), 3, keep_dims=True), 2, keep_dims=True)
            outer = None if token_scale is None else tl.expand_dims(token_scale, 3)
            scaled, scales = divide_groups(groups, amax, ACT, outer)
            inputs = tl.reshape(_round(scaled, ELEMENT, P), inputs.shape)
            scales = tl.broadcast_to(scales, [ROUTES, groups.shape[1], groups.shape[2], 1])
            scales = tl.reshape(scales, [ROUTES, 1, CHUNKS])
    return inputs, scales


@triton.jit
def _round(scaled: tl.tensor, ELEMENT: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    if P.weight_quant.native_fp8:
        scaled = tl.clamp(scaled, -448.0, 448.0, propagate_nan=tl.PropagateNan.ALL).to(tl.float8e4nv).to(tl.float32)
    else:
        scaled = round_to_element(scaled, ELEMENT)
    return scaled
