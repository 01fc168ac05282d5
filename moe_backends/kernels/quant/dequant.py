"""Loading and dequantizing weights in the canonical packing.

`qparams` is a matrix's scale, zero, global, group_index and input_scale tensors, with None for each one it lacks.
`expert`, `row` and `exists` broadcast to [n, 1], and each result has K as its second axis. `Q` is a `WeightQuant`.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from moe_backends.kernels.launch.launcher import ceil_div
from moe_backends.kernels.launch.strategy import QuantStrategy
from moe_backends.kernels.quant.scales import ActQuant
from moe_backends.kernels.quant.unpack import KPermutation, split_halves
from moe_backends.quantization.elements import ELEMENTS
from moe_backends.quantization.packing import Matrix
from moe_backends.specs import ExpertsSpec

QPARAM_SUFFIXES = ("_scale", "_zero", "_global", "_group_index", "_input_scale")


@dataclass(frozen=True)
class WeightQuant:
    """The compile-time description of a quantized weight matrix.

    Attributes:
        per_word: The number of values in 32 bits.
        group_size, num_groups: The number of columns that share a scale, and of scales in a row.
        k_per_scale: The largest power of two such that every aligned block of that many columns shares one scale.
        block_rows, blocks: The number of rows that share a scale, and of rows of scales in each part.
        act_quant: The quantization of the matrix's input. It is None if that has only a static scale, or none.
        operand, block_scaled, emulates_bfloat16: As in `QuantStrategy`.
        permutation: The order along K of the unpacked values, if a GEMM unpacks whole words.
        native_fp8: The elements are e4m3, and the device converts them natively.
        scale_dtype: The dtype of the tensor that stores the scales. It is uint8 for e8m0 and e4m3.
    """

    element: str
    scale: str
    per_word: int
    group_size: int
    num_groups: int
    k_per_scale: int
    block_rows: int
    blocks: int
    act_quant: ActQuant | None
    operand: torch.dtype | None
    block_scaled: bool
    emulates_bfloat16: bool
    permutation: KPermutation | None
    native_fp8: bool
    has_zeros: bool
    scale_dtype: torch.dtype

    @classmethod
    def of(cls, spec: ExpertsSpec, matrix: Matrix, strategy: QuantStrategy) -> "WeightQuant | None":
        quantization = spec.quantization
        if quantization is None:
            return None
        weights, input_args, act_quant = quantization.format.weights, quantization.format.inputs, None
        is_static = quantization.static_activations
        if input_args is not None and (input_args.scale == "e4m3" or not is_static):
            size = input_args.group_size if isinstance(input_args.group_size, int) else None
            act_quant = ActQuant(input_args.element, matrix.depth, size, input_args.scale, strategy.operand, is_static)
        group_size = quantization.group_width(matrix.depth)
        k_per_scale = (
            1 if quantization.group_index else 2**30 if group_size == matrix.depth else group_size & -group_size
        )
        num_groups, blocks = ceil_div(matrix.depth, group_size), ceil_div(matrix.width, weights.group_rows)
        per_word, per_register = 32 // ELEMENTS[weights.element].bits, 4 if strategy.operand else 2
        permutation = (
            KPermutation(per_word // per_register, per_register, strategy.unpack_threads)
            if strategy.unpack_threads
            else None
        )
        return cls(
            weights.element, weights.scale, per_word, group_size, num_groups, k_per_scale, weights.group_rows, blocks,
            act_quant, strategy.operand, strategy.block_scaled, strategy.emulates_bfloat16, permutation,
            strategy.has_fp8 and weights.element == "e4m3", quantization.zero_points, spec.tensors["down_scale"].dtype,
        )  # fmt: skip

    @property
    def is_fnuz(self) -> bool:
        """Return whether the MMA reads both operands' e4m3fn bytes as FNUZ, which halves the value of each."""
        return self.operand == torch.float8_e4m3fnuz


@triton.jit
def load_codes(
    weight: tl.tensor,
    expert: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    k: tl.tensor,
    BLOCK_K: tl.constexpr,
    P: tl.constexpr,
    EVICT_FIRST: tl.constexpr = False,
) -> tl.tensor:
    """Return the codes of BLOCK_K columns from `k` on, one byte for each."""
    codes = _load_bytes(weight, expert, row, exists, k, BLOCK_K, P, EVICT_FIRST)
    return tl.interleave(codes & 15, codes >> 4) if P.weight_quant.per_word == 8 else codes


@triton.jit
def _load_bytes(
    weight: tl.tensor,
    expert: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    k: tl.tensor,
    BLOCK_K: tl.constexpr,
    P: tl.constexpr,
    EVICT_FIRST: tl.constexpr = False,
) -> tl.tensor:
    PER_BYTE: tl.constexpr = P.weight_quant.per_word // 4
    offset = k // PER_BYTE + tl.arange(0, BLOCK_K // PER_BYTE)[None, :]
    mask = exists if P.size_k % BLOCK_K == 0 else exists & (offset < P.row_stride)
    start = weight + expert.to(tl.int64) * P.expert_stride + row.to(tl.int64) * P.row_stride
    return tl.load(start + offset, mask, 0, eviction_policy="evict_first" if EVICT_FIRST else "")


@triton.jit
def load_words(
    weight: tl.tensor,
    expert: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    k: tl.tensor,
    BLOCK_K: tl.constexpr,
    P: tl.constexpr,
    EVICT_FIRST: tl.constexpr = False,
) -> tl.tensor:
    """Return the int32 words that hold BLOCK_K columns from `k` on."""
    WORDS: tl.constexpr = BLOCK_K // P.weight_quant.per_word
    offset = k // BLOCK_K * WORDS + tl.arange(0, WORDS)[None, :]
    mask = exists if P.size_k % BLOCK_K == 0 else exists & (offset < P.row_stride // 4)
    start = expert.to(tl.int64) * (P.expert_stride // 4) + row.to(tl.int64) * (P.row_stride // 4)
    return tl.load(
        weight.to(tl.pointer_type(tl.int32)) + start + offset,
        mask,
        0,
        eviction_policy="evict_first" if EVICT_FIRST else "",
    )


@triton.jit
def load_scales(
    qparams: tl.tuple,
    expert: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    group: tl.tensor,
    P: tl.constexpr,
    PIPELINED: tl.constexpr = False,
) -> tl.tensor:
    """Return each row's scale for `group`, in the narrowest float type that holds it, without the global scale."""
    Q: tl.constexpr = P.weight_quant
    block = row if Q.block_rows == 1 else row // P.size_n * Q.blocks + row % P.size_n // Q.block_rows
    table = qparams[0] + expert.to(tl.int64) * (P.parts * Q.blocks * Q.num_groups)
    scale = _load_entries(table, block * Q.num_groups + group, exists & (group < Q.num_groups), PIPELINED)
    if Q.scale == "e8m0":  # code 0 is a subnormal and code 255 is NaN, so both need a mantissa bit
        code = scale.to(tl.int32)
        scale = tl.where(code == 255, 0x7FC0, tl.maximum(code << 7, 1 << 6)).to(tl.int16).to(tl.bfloat16, bitcast=True)
    elif Q.scale == "e4m3":
        scale = _from_e4m3(scale).to(tl.float16)
    return scale


@triton.jit
def load_global(qparams: tl.tuple, expert: tl.tensor, row: tl.tensor, exists: tl.tensor, P: tl.constexpr) -> tl.tensor:
    return tl.load(qparams[2] + expert * P.parts + row // P.size_n, exists, 0.0)


@triton.jit
def load_zeros(
    qparams: tl.tuple,
    expert: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    group: tl.tensor,
    P: tl.constexpr,
    PIPELINED: tl.constexpr = False,
) -> tl.tensor:
    table = qparams[1] + expert.to(tl.int64) * (P.parts * P.size_n * P.weight_quant.num_groups)
    return _load_entries(
        table, row * P.weight_quant.num_groups + group, exists & (group < P.weight_quant.num_groups), PIPELINED
    )


@triton.jit
def _load_entries(table: tl.tensor, index: tl.tensor, mask: tl.tensor, PIPELINED: tl.constexpr) -> tl.tensor:
    """Return `table[index]`.

    Triton's software pipelining prefetches no load narrower than 32 bits. If PIPELINED, this therefore loads the word
    that contains each entry and extracts the entry from it.
    """
    TYPE: tl.constexpr = table.dtype.element_ty
    BITS: tl.constexpr = TYPE.primitive_bitwidth
    if PIPELINED and BITS < 32:
        words = tl.load(table.to(tl.pointer_type(tl.int32)) + (index >> (2 if BITS == 8 else 1)), mask, 0)
        entries = (words >> (index * BITS & 31)).to(tl.int8 if BITS == 8 else tl.int16).to(TYPE, bitcast=True)
    else:
        entries = tl.load(table + index, mask, 0)
    return entries


@triton.jit
def load_dequantized(
    weight: tl.tensor,
    qparams: tl.tuple,
    expert: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    k: tl.tensor,
    BLOCK_K: tl.constexpr,
    P: tl.constexpr,
    PIPELINED: tl.constexpr = False,
) -> tl.tensor:
    """Return the float32 weights of BLOCK_K columns from `k` on, for a matrix of any shape.

    Values past the last column are finite, but not zero.
    """
    Q: tl.constexpr = P.weight_quant
    K_PER_SCALE: tl.constexpr = Q.k_per_scale if Q.k_per_scale < BLOCK_K else BLOCK_K
    codes = load_codes(weight, expert, row, exists, k, BLOCK_K, P)
    if Q.element == "e4m3":
        values = _from_e4m3(codes)
    elif Q.element == "e2m1":
        bits = codes.to(tl.uint16)
        values = ((bits & 7) << 9 | (bits & 8) << 12).to(tl.float16, bitcast=True).to(tl.float32) * 2.0**14
    elif Q.element == "int4":  # placing the code in the low bits of 2^23 is faster than a conversion
        values = (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + 8)
    else:
        values = codes.to(tl.float32)

    column = k + tl.arange(0, BLOCK_K // K_PER_SCALE)[None, :] * K_PER_SCALE
    if qparams[3] is None:
        group = column // Q.group_size
    else:
        part = expert.to(tl.int64) * P.parts + row // P.size_n
        group = tl.load(qparams[3] + part * P.size_k + column, exists & (column < P.size_k), 0).to(tl.int32)
    if qparams[1] is not None:
        values -= repeat_columns(load_zeros(qparams, expert, row, exists, group, P, PIPELINED).to(tl.float32), BLOCK_K)
    scale = load_scales(qparams, expert, row, exists, group, P, PIPELINED).to(tl.float32)
    if qparams[2] is not None:
        scale *= load_global(qparams, expert, row, exists, P)
    return values * repeat_columns(scale, BLOCK_K)


@triton.jit
def load_int4_pairs(
    weight: tl.tensor,
    qparams: tl.tuple,
    expert: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    k: tl.tensor,
    BLOCK_K: tl.constexpr,
    P: tl.constexpr,
) -> tl.tensor:
    """Return `load_dequantized` of int4 weights, rounded to the 16-bit dtype of their scales.

    A byte's two values share a register, so it takes half the instructions. There must be no group index.
    """
    Q: tl.constexpr = P.weight_quant
    TYPE: tl.constexpr = qparams[0].dtype.element_ty
    K_PER_SCALE: tl.constexpr = Q.k_per_scale if Q.k_per_scale < BLOCK_K else BLOCK_K
    ONE: tl.constexpr = 0x4300 if tl.bfloat16 == TYPE else 0x6400  # the float whose ULP is 1
    pairs = _load_bytes(weight, expert, row, exists, k, BLOCK_K, P).to(tl.int32) * 0x1001
    values = split_halves(pairs & (0x000F000F + (expert >> 31)) | ONE * 0x10001, TYPE)  # the mask is as in `to_floats`
    group = (k + tl.arange(0, BLOCK_K // K_PER_SCALE)[None, :] * K_PER_SCALE) // Q.group_size
    offset = tl.full([1, 1], 128 + 8 if tl.bfloat16 == TYPE else 1024 + 8, tl.float32)
    if qparams[1] is not None:
        offset += load_zeros(qparams, expert, row, exists, group, P, True).to(tl.float32)
    values = tl.reshape(values, [values.shape[0], BLOCK_K]) - repeat_columns(offset.to(TYPE), BLOCK_K)
    return values * repeat_columns(load_scales(qparams, expert, row, exists, group, P, True), BLOCK_K)


@triton.jit
def _from_e4m3(codes: tl.tensor) -> tl.tensor:
    """Return e4m3 codes as float32. Shifted into a float16, a code's bits give its value divided by 2^8."""
    bits = codes.to(tl.uint16)
    return ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def repeat_columns(values: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """Return [n, m] widened to [n, COLUMNS] by repeating each value."""
    repeated = tl.broadcast_to(values[:, :, None], [values.shape[0], values.shape[1], COLUMNS // values.shape[1]])
    return tl.reshape(repeated, [values.shape[0], COLUMNS])
