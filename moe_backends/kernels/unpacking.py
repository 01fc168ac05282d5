"""The pieces that read weights in the canonical packing.

`tables` are a matrix's scale, zero, global, group_index and input_scale tensors, each None if it has none.
`expert`, `row` and `exists` broadcast to [..., columns, 1], and each result has the depth along its last axis.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from moe_backends.kernels.launch import ceil_div
from moe_backends.kernels.rounding import Rounding
from moe_backends.quantization.packing import Matrix
from moe_backends.specs import ExpertsSpec

TABLES = ("_scale", "_zero", "_global", "_group_index", "_input_scale")


@dataclass(frozen=True)
class Packing:
    """A quantized matrix.

    Attributes:
        group, groups: Columns that share a scale, and scales in a row.
        run: The longest power of two of columns that always share one.
        block_rows, blocks: Rows that share a scale, and rows of scales in each part.
        operand: The 8-bit type in which both sides meet the matrix instruction. With None the weights are
            expanded to the layer's type in registers.
        has_fp8: The device converts e4m3 by itself.
    """

    element: str
    scale: str
    group: int
    groups: int
    run: int
    block_rows: int
    blocks: int
    inputs: Rounding | None
    operand: torch.dtype | None
    has_fp8: bool

    @classmethod
    def of(cls, spec: ExpertsSpec, matrix: Matrix, operand: torch.dtype | None, has_fp8: bool) -> "Packing | None":
        quantization = spec.quantization
        if quantization is None:
            return None
        weights, grid, rounding = quantization.format.weights, quantization.format.inputs, None
        if grid is not None:
            size = grid.group_size if isinstance(grid.group_size, int) else None
            static = quantization.static_activations
            rounding = Rounding(grid.element, matrix.depth, size, grid.scale == "e8m0", static, operand)
        group = quantization.group_width(matrix.depth)
        run = 1 if quantization.group_index else 2**30 if group == matrix.depth else group & -group
        groups, blocks = ceil_div(matrix.depth, group), ceil_div(matrix.width, weights.group_rows)
        return cls(
            weights.element, weights.scale, group, groups, run, weights.group_rows, blocks, rounding, operand, has_fp8
        )

    @property
    def is_nibbles(self) -> bool:
        return self.element in ("int4", "e2m1")


def native_operand(spec: ExpertsSpec, fp8: torch.dtype | None) -> torch.dtype | None:
    """The 8-bit type that a GEMM can multiply in, on a device whose e4m3 type is `fp8`."""
    quantization = spec.quantization
    inputs = quantization.format.inputs if quantization and not quantization.group_index else None
    if inputs is None or inputs.scale != "float" or spec.dtype == torch.float32:
        return None
    return torch.int8 if inputs.element == "int8" else fp8


@triton.jit
def load_codes(
    weight: tl.tensor,
    expert: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    k: tl.tensor,
    DEPTH: tl.constexpr,
    P: tl.constexpr,
) -> tl.tensor:
    """One byte for each of DEPTH columns from `k` on."""
    PER_BYTE: tl.constexpr = 2 if P.packing.is_nibbles else 1
    place = k // PER_BYTE + tl.arange(0, DEPTH // PER_BYTE)
    mask = exists if P.depth % DEPTH == 0 else exists & (place < P.row_stride)
    codes = tl.load(weight + expert.to(tl.int64) * P.expert_stride + row.to(tl.int64) * P.row_stride + place, mask, 0)
    return tl.interleave(codes & 15, codes >> 4) if PER_BYTE == 2 else codes


@triton.jit
def load_scales(
    tables: tl.tuple, expert: tl.tensor, row: tl.tensor, exists: tl.tensor, group: tl.tensor, P: tl.constexpr
) -> tl.tensor:
    """The float32 scale of `group` in each row."""
    Q: tl.constexpr = P.packing
    part = expert.to(tl.int64) * P.parts + row // P.width
    block = part * Q.blocks + row % P.width // Q.block_rows
    scale = tl.load(tables[0] + block * Q.groups + group, exists & (group < Q.groups), 0)
    if Q.scale == "e8m0":  # code 0 is a subnormal, and has no exponent bits
        scale = tl.maximum(scale.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    elif Q.scale == "e4m3":
        scale = _from_e4m3(scale, Q) * tl.load(tables[2] + part, exists, 0.0)
    return scale.to(tl.float32)


@triton.jit
def load_zeros(
    tables: tl.tuple, expert: tl.tensor, row: tl.tensor, exists: tl.tensor, group: tl.tensor, P: tl.constexpr
) -> tl.tensor:
    flat_row = expert.to(tl.int64) * (P.parts * P.width) + row
    return tl.load(tables[1] + flat_row * P.packing.groups + group, exists & (group < P.packing.groups), 0)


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
    """The float32 weights of DEPTH columns from `k` on. Those past the last column are finite, but not zero."""
    Q: tl.constexpr = P.packing
    RUN: tl.constexpr = Q.run if Q.run < DEPTH else DEPTH
    codes = load_codes(weight, expert, row, exists, k, DEPTH, P)
    if Q.element == "e4m3":
        values = _from_e4m3(codes, Q)
    elif Q.element == "e2m1":
        bits = codes.to(tl.uint16)
        values = ((bits & 7) << 9 | (bits & 8) << 12).to(tl.float16, bitcast=True).to(tl.float32) * 2.0**14
    elif Q.element == "int4":  # as the low bits of 2^23, which is quicker than a conversion
        values = (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + 8)
    else:
        values = codes.to(tl.float32)

    column = k + tl.arange(0, DEPTH // RUN) * RUN
    if tables[3] is None:
        group = column // Q.group
    else:
        part = expert.to(tl.int64) * P.parts + row // P.width
        group = tl.load(tables[3] + part * P.depth + column, exists & (column < P.depth), 0).to(tl.int32)
    if tables[1] is not None:
        values -= _spread(load_zeros(tables, expert, row, exists, group, P).to(tl.float32), values)
    return values * _spread(load_scales(tables, expert, row, exists, group, P), values)


@triton.jit
def _from_e4m3(codes: tl.tensor, Q: tl.constexpr) -> tl.tensor:
    if Q.has_fp8:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:  # its bits, moved into a float16, are the same number over 2^8
        bits = codes.to(tl.uint16)
        values = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    return values


@triton.jit
def _spread(runs: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Repeat each value along the last axis to the shape of `like`."""
    if len(like.shape) == 2:
        repeated = tl.broadcast_to(runs[:, :, None], [like.shape[0], runs.shape[1], like.shape[1] // runs.shape[1]])
    else:
        repeated = tl.broadcast_to(
            runs[:, :, :, None], [like.shape[0], like.shape[1], runs.shape[2], like.shape[2] // runs.shape[2]]
        )
    return tl.reshape(repeated, like.shape)
