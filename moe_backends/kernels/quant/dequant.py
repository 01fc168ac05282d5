"""The pieces that read weights in the canonical packing.

`tables` are a matrix's scale, zero, global, group_index and input_scale tensors, each None if it has none.
`expert`, `row` and `exists` broadcast to [n, 1], and each result has the depth along its second axis.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from moe_backends.kernels.launch.launcher import ceil_div
from moe_backends.kernels.launch.strategy import Method
from moe_backends.kernels.quant.scales import Rounding
from moe_backends.kernels.quant.unpack import Order
from moe_backends.quantization.elements import ELEMENTS
from moe_backends.quantization.packing import Matrix
from moe_backends.specs import ExpertsSpec

TABLES = ("_scale", "_zero", "_global", "_group_index", "_input_scale")


@dataclass(frozen=True)
class Packing:
    """A quantized matrix.

    Attributes:
        per_word: Values in 32 bits.
        group, groups: Columns that share a scale, and scales in a row.
        run: The longest power of two of columns that always share one.
        block_rows, blocks: Rows that share a scale, and rows of scales in each part.
        inputs: How its inputs are rounded, unless by the expert's own static scale.
        operand, block_scaled, widens: As in `Method`.
        order: Set if a GEMM unpacks whole words.
        converts: The device converts the element by itself.
    """

    element: str
    scale: str
    per_word: int
    group: int
    groups: int
    run: int
    block_rows: int
    blocks: int
    inputs: Rounding | None
    operand: torch.dtype | None
    block_scaled: bool
    widens: bool
    order: Order | None
    converts: bool
    has_zeros: bool

    @classmethod
    def of(cls, spec: ExpertsSpec, matrix: Matrix, method: Method) -> "Packing | None":
        quantization = spec.quantization
        if quantization is None:
            return None
        weights, grid, rounding = quantization.format.weights, quantization.format.inputs, None
        if grid is not None and not quantization.static_activations:
            size = grid.group_size if isinstance(grid.group_size, int) else None
            rounding = Rounding(grid.element, matrix.depth, size, grid.scale == "e8m0", method.operand)
        group = quantization.group_width(matrix.depth)
        run = 1 if quantization.group_index else 2**30 if group == matrix.depth else group & -group
        groups, blocks = ceil_div(matrix.depth, group), ceil_div(matrix.width, weights.group_rows)
        per_word, per_register = 32 // ELEMENTS[weights.element].bits, 4 if method.operand else 2
        order = Order(per_word // per_register, per_register, method.by_words) if method.by_words else None
        return cls(
            weights.element, weights.scale, per_word, group, groups, run, weights.group_rows, blocks,
            rounding, method.operand, method.block_scaled, method.widens, order,
            method.has_fp8 and weights.element == "e4m3", quantization.zero_points,
        )  # fmt: skip

    @property
    def is_fnuz(self) -> bool:
        """Both operands then hold the bytes of their e4m3fn values, and so are worth half of them."""
        return self.operand == torch.float8_e4m3fnuz


@triton.jit
def load_codes(
    weight: tl.tensor,
    expert: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    k: tl.tensor,
    DEPTH: tl.constexpr,
    P: tl.constexpr,
    STREAMS: tl.constexpr = False,
) -> tl.tensor:
    """One byte for each of DEPTH columns from `k` on."""
    PER_BYTE: tl.constexpr = P.packing.per_word // 4
    place = k // PER_BYTE + tl.arange(0, DEPTH // PER_BYTE)[None, :]
    mask = exists if P.depth % DEPTH == 0 else exists & (place < P.row_stride)
    start = weight + expert.to(tl.int64) * P.expert_stride + row.to(tl.int64) * P.row_stride
    codes = tl.load(start + place, mask, 0, eviction_policy="evict_first" if STREAMS else "")
    return tl.interleave(codes & 15, codes >> 4) if PER_BYTE == 2 else codes


@triton.jit
def load_words(
    weight: tl.tensor,
    expert: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    k: tl.tensor,
    DEPTH: tl.constexpr,
    P: tl.constexpr,
    STREAMS: tl.constexpr = False,
) -> tl.tensor:
    """The int32 words that hold DEPTH columns from `k` on."""
    WORDS: tl.constexpr = DEPTH // P.packing.per_word
    place = k // DEPTH * WORDS + tl.arange(0, WORDS)[None, :]
    mask = exists if P.depth % DEPTH == 0 else exists & (place < P.row_stride // 4)
    start = expert.to(tl.int64) * (P.expert_stride // 4) + row.to(tl.int64) * (P.row_stride // 4)
    return tl.load(
        weight.to(tl.pointer_type(tl.int32)) + start + place, mask, 0, eviction_policy="evict_first" if STREAMS else ""
    )


@triton.jit
def load_scales(
    tables: tl.tuple,
    expert: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    group: tl.tensor,
    P: tl.constexpr,
    AHEAD: tl.constexpr = False,
) -> tl.tensor:
    """The scale of `group` in each row, in the narrowest float that holds it, and without `load_global`."""
    Q: tl.constexpr = P.packing
    block = row if Q.block_rows == 1 else row // P.width * Q.blocks + row % P.width // Q.block_rows
    table = tables[0] + expert.to(tl.int64) * (P.parts * Q.blocks * Q.groups)
    scale = _load_entries(table, block * Q.groups + group, exists & (group < Q.groups), AHEAD)
    if Q.scale == "e8m0":  # code 0 is a subnormal, and has no exponent bits
        scale = tl.maximum(scale.to(tl.int32) << 7, 1 << 6).to(tl.int16).to(tl.bfloat16, bitcast=True)
    elif Q.scale == "e4m3":
        scale = _from_e4m3(scale).to(tl.float16)
    return scale


@triton.jit
def load_global(tables: tl.tuple, expert: tl.tensor, row: tl.tensor, exists: tl.tensor, P: tl.constexpr) -> tl.tensor:
    return tl.load(tables[2] + expert * P.parts + row // P.width, exists, 0.0)


@triton.jit
def load_zeros(
    tables: tl.tuple,
    expert: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    group: tl.tensor,
    P: tl.constexpr,
    AHEAD: tl.constexpr = False,
) -> tl.tensor:
    table = tables[1] + expert.to(tl.int64) * (P.parts * P.width * P.packing.groups)
    return _load_entries(table, row * P.packing.groups + group, exists & (group < P.packing.groups), AHEAD)


@triton.jit
def _load_entries(table: tl.tensor, index: tl.tensor, mask: tl.tensor, AHEAD: tl.constexpr) -> tl.tensor:
    """A GEMM's loop fetches nothing narrower than a word AHEAD of its use, so take the word around each entry."""
    TYPE: tl.constexpr = table.dtype.element_ty
    BITS: tl.constexpr = TYPE.primitive_bitwidth
    if AHEAD and BITS < 32:
        words = tl.load(table.to(tl.pointer_type(tl.int32)) + (index >> (2 if BITS == 8 else 1)), mask, 0)
        entries = (words >> (index * BITS & 31)).to(tl.int8 if BITS == 8 else tl.int16).to(TYPE, bitcast=True)
    else:
        entries = tl.load(table + index, mask, 0)
    return entries


@triton.jit
def load_expanded(
    weight: tl.tensor,
    tables: tl.tuple,
    expert: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    k: tl.tensor,
    DEPTH: tl.constexpr,
    P: tl.constexpr,
) -> tl.tensor:
    """The float32 weights of DEPTH columns from `k` on, at any size. Those past the last are finite, but not zero."""
    Q: tl.constexpr = P.packing
    RUN: tl.constexpr = Q.run if Q.run < DEPTH else DEPTH
    codes = load_codes(weight, expert, row, exists, k, DEPTH, P)
    if Q.element == "e4m3":
        values = _from_e4m3(codes)
    elif Q.element == "e2m1":
        bits = codes.to(tl.uint16)
        values = ((bits & 7) << 9 | (bits & 8) << 12).to(tl.float16, bitcast=True).to(tl.float32) * 2.0**14
    elif Q.element == "int4":  # as the low bits of 2^23, which is quicker than a conversion
        values = (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + 8)
    else:
        values = codes.to(tl.float32)

    column = k + tl.arange(0, DEPTH // RUN)[None, :] * RUN
    if tables[3] is None:
        group = column // Q.group
    else:
        part = expert.to(tl.int64) * P.parts + row // P.width
        group = tl.load(tables[3] + part * P.depth + column, exists & (column < P.depth), 0).to(tl.int32)
    if tables[1] is not None:
        values -= spread(load_zeros(tables, expert, row, exists, group, P).to(tl.float32), DEPTH)
    scale = load_scales(tables, expert, row, exists, group, P).to(tl.float32)
    if tables[2] is not None:
        scale *= load_global(tables, expert, row, exists, P)
    return values * spread(scale, DEPTH)


@triton.jit
def _from_e4m3(codes: tl.tensor) -> tl.tensor:
    """Its bits, moved into a float16, are the same number over 2^8."""
    bits = codes.to(tl.uint16)
    return ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def spread(runs: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """[n, runs] to [n, COLUMNS], by repeating each value."""
    repeated = tl.broadcast_to(runs[:, :, None], [runs.shape[0], runs.shape[1], COLUMNS // runs.shape[1]])
    return tl.reshape(repeated, [runs.shape[0], COLUMNS])
