"""Matrix-vector products with no tensor cores, for several routes at once.

Each thread loads 16 bytes of a row, a run, and sums it without talking to another.
"""

import triton
import triton.language as tl

from moe_backends.kernels.projection import weight_rows, within
from moe_backends.kernels.quant import unpack
from moe_backends.kernels.quant.dequant import load_codes, load_global, load_scales, load_words, load_zeros
from moe_backends.kernels.quant.scales import (
    divide,
    divide_by_dynamic,
    divide_by_static,
    magnitudes,
    nearest,
    scale_for,
)


@triton.jit
def matrix_vector(
    vectors: tl.tensor,
    weight: tl.tensor,
    tables: tl.tuple,
    slot: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    P: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """[routes, columns, runs]: each route's vector times its expert's rows for the outputs from `first` on.

    The caller sums the runs. `vectors`, `slot` and `live` are [routes, 1, 1]. A route that is not live gives zeros.
    Every program rounds the vectors for itself, while its weights are on their way.
    """
    COLUMNS: tl.constexpr = TILE.columns * P.parts
    DEPTH: tl.constexpr = TILE.depth
    RUNS: tl.constexpr = TILE.depth // P.vector_run
    row, exists = weight_rows(first, COLUMNS, P)
    row, exists = row[None, :, None], exists[None, :, None]
    rows = weight + slot.to(tl.int64) * P.expert_stride + row.to(tl.int64) * P.row_stride
    input_scale = None
    if P.rounds_statically:
        input_scale = tl.load(tables[4] + slot, live, 1.0)
    elif P.inputs is not None and P.inputs.group is None:
        input_scale = _whole_scale(vectors, live, P, TILE)
    total = tl.zeros([slot.shape[0], COLUMNS, RUNS], tl.float32)
    for k in tl.range(0, P.depth, TILE.depth, loop_unroll_factor=TILE.unroll):
        if P.packing is None:
            depth = k + tl.arange(0, TILE.depth)[None, None, :]
            mask = live & within(depth, P.depth, TILE.depth)
            matrix = tl.load(
                rows + depth * P.depth_stride, mask & exists, 0.0, eviction_policy="evict_first" if TILE.streams else ""
            )
            total += _sum_runs(matrix.to(tl.float32) * tl.load(vectors + depth, mask, 0.0).to(tl.float32), RUNS)
        else:
            if P.packing.converts and P.depth % DEPTH != 0:
                # Less a 0 that the compiler cannot see. If it knew that a whole load lay past the end, it would
                # convert a constant from FP8, for which ptxas 12.8 makes up a value that may be NaN.
                k -= (tl.num_programs(1) - 1) * DEPTH
            if P.packing.groups > 1:
                scales = _by_run(load_scales, tables, slot, row, live & exists, k, P, TILE)
            if tables[1] is not None:
                zeros = _by_run(load_zeros, tables, slot, row, live & exists, k, P, TILE)
            # Unpacked last, since the weights then take four to eight times the registers.
            matrix = _load_packed(weight, slot, row, live & exists, k, P, TILE)
            inputs, input_scales = _rounded(_load_by_runs(vectors, live, k, P, TILE), input_scale, P)
            sums = _sum_runs(_unpack(matrix, P) * inputs, RUNS) * _unit(P)
            if tables[1] is not None:
                sums -= zeros * _sum_runs(inputs, RUNS)
            sums *= input_scales
            total += sums * scales if P.packing.groups > 1 else sums
    if P.packing is not None and P.packing.groups == 1:
        total *= load_scales(tables, slot, row, live & exists, 0, P).to(tl.float32)
    if tables[2] is not None:
        total *= load_global(tables, slot, row, live & exists, P)
    return total if input_scale is None else total * input_scale


@triton.jit
def _sum_runs(values: tl.tensor, RUNS: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.reshape(values, [values.shape[0], values.shape[1], RUNS, values.shape[2] // RUNS]), 3)


@triton.jit
def _by_run(
    load: tl.constexpr,
    tables: tl.tuple,
    slot: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    k: tl.tensor,
    P: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """float32 [routes, columns, runs] of scales or zero points, loaded with the runs first as the threads have them."""
    column = tl.arange(0, TILE.depth // P.vector_run)[:, None, None] * P.vector_run
    if TILE.depth % P.packing.group == 0:
        group = k // P.packing.group + column // P.packing.group
    else:
        group = (k + column) // P.packing.group
    entries = load(tables, tl.permute(slot, 2, 0, 1), tl.permute(row, 2, 0, 1), tl.permute(exists, 2, 0, 1), group, P)
    return tl.permute(entries, 1, 2, 0).to(tl.float32)


@triton.jit
def _load_by_runs(vectors: tl.tensor, live: tl.tensor, k: tl.tensor, P: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """float32 [routes, 1, depth], loaded in a shape that leaves each thread the values for whole runs of weights."""
    RUN: tl.constexpr = P.vector_run
    DEPTH: tl.constexpr = TILE.depth
    run, piece = tl.arange(0, DEPTH // RUN)[:, None, None, None], tl.arange(0, RUN // 8)[None, None, :, None]
    depth = k + run * RUN + piece * 8 + tl.arange(0, 8)[None, None, None, :]
    values = tl.load(vectors[None, :, :, :] + depth, live[None, :, :, :] & within(depth, P.depth, DEPTH), 0.0)
    return tl.reshape(tl.permute(values, 1, 0, 2, 3).to(tl.float32), [live.shape[0], 1, DEPTH])


@triton.constexpr_function
def _unit(P: tl.constexpr) -> float:
    return 1.0 if P.packing.converts else unpack.unit(P.packing.element, tl.float16)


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
    if P.packing.converts:
        packed = load_codes(weight, slot, row, exists, k, TILE.depth, P, TILE.streams)
    else:
        packed = load_words(weight, slot, row, exists, k, TILE.depth, P, TILE.streams)
    return packed


@triton.jit
def _unpack(packed: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """float32 [routes, columns, depth], over `_unit`."""
    if P.packing.converts:
        values = packed.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        ELEMENT: tl.constexpr = P.packing.element
        flat = tl.reshape(packed, [packed.shape[0] * packed.shape[1], packed.shape[2]])
        values = unpack.to_float32(flat, tl.num_programs(1) - 1, ELEMENT)
        values = tl.reshape(values, [packed.shape[0], packed.shape[1], values.shape[1]])
    return values


@triton.jit
def _whole_scale(vectors: tl.tensor, live: tl.tensor, P: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    R: tl.constexpr = P.inputs
    DEPTH: tl.constexpr = TILE.depth
    largest = tl.zeros([live.shape[0], 1, DEPTH], tl.int32)
    for k in tl.range(0, P.depth, DEPTH, loop_unroll_factor=4):
        depth = k + tl.arange(0, DEPTH)[None, None, :]
        inputs = tl.load(vectors + depth, live & within(depth, P.depth, DEPTH), 0.0)
        largest = tl.maximum(largest, magnitudes(inputs.to(tl.float32)))
    return scale_for(tl.max(largest, 2, keep_dims=True), R)


@triton.jit
def _rounded(inputs: tl.tensor, whole_scale: tl.tensor | None, P: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """float32 [routes, 1, depth] as the format's elements, and each run's scale unless there is a `whole_scale`."""
    R: tl.constexpr = P.inputs
    RUN: tl.constexpr = P.vector_run
    ROUTES: tl.constexpr = inputs.shape[0]
    RUNS: tl.constexpr = inputs.shape[2] // RUN
    scales = tl.full([1, 1, 1], 1.0, tl.float32)
    if P.rounds_statically:
        inputs = _nearest(divide_by_static(inputs, whole_scale), "e4m3", P)
    elif R is not None:
        ELEMENT: tl.constexpr = R.element
        if whole_scale is not None:
            inputs = _nearest(divide(inputs, whole_scale), ELEMENT, P)
        else:
            # One axis at a time, as they were loaded. The threads along a merged one need not be neighbours, and
            # Triton before 3.8 then combines the wrong ones.
            groups = tl.reshape(inputs, [ROUTES, RUNS * RUN // R.group, R.group // RUN, RUN])
            scales = scale_for(tl.max(tl.max(magnitudes(groups), 3, keep_dims=True), 2, keep_dims=True), R)
            inputs = tl.reshape(_nearest(divide_by_dynamic(groups, scales, R), ELEMENT, P), inputs.shape)
            scales = tl.broadcast_to(scales, [ROUTES, groups.shape[1], groups.shape[2], 1])
            scales = tl.reshape(scales, [ROUTES, 1, RUNS])
    return inputs, scales


@triton.jit
def _nearest(scaled: tl.tensor, ELEMENT: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    if P.packing.converts:
        scaled = tl.clamp(scaled, -448.0, 448.0, propagate_nan=tl.PropagateNan.ALL).to(tl.float8e4nv).to(tl.float32)
    else:
        scaled = nearest(scaled, ELEMENT)
    return scaled
