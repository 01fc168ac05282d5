"""Preparing a quantized GEMM's input: quantizing activations, permuting them along K, or both.

The sort kernel and the gate_up GEMM's epilogue fuse this step where they can.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from moe_backends.kernels.launch.launcher import Launcher, ceil_div, next_power_of_2
from moe_backends.kernels.launch.platform import Platform
from moe_backends.kernels.quant.scales import ActQuant, pack_e2m1, round_to_element, scale_groups, to_operand
from moe_backends.kernels.quant.unpack import KPermutation, permute_k

Activations = tuple[torch.Tensor, torch.Tensor | None]  # the values, and their scales if those are stored separately


@dataclass(frozen=True)
class InputPrep:
    """The quantization and permutation to apply to rows of `size_k` activations."""

    size_k: int
    act_quant: ActQuant | None
    permutation: KPermutation | None

    @property
    def min_block_k(self) -> int:
        """Return the fewest columns that one program can prepare: a whole scale group and permutation period."""
        group = (self.act_quant.group_size or next_power_of_2(self.size_k)) if self.act_quant else 1
        return max(group, self.permutation.period if self.permutation else 1)

    @property
    def stored_k(self) -> int:
        return self.size_k // (self.act_quant.per_byte if self.act_quant else 1)

    def allocate(self, like: torch.Tensor, rows: int, dtype: torch.dtype) -> Activations:
        act_quant = self.act_quant
        if act_quant is None or act_quant.storage is None:
            return like.new_empty((rows, self.size_k), dtype=dtype), None
        scale_dtype = torch.float32 if act_quant.scale == "float" else torch.uint8
        scales = like.new_empty((rows, act_quant.num_groups), dtype=scale_dtype)
        return like.new_empty((rows, self.stored_k), dtype=act_quant.storage), scales


@dataclass(frozen=True)
class PrepGrid:
    """The grid that prepares activations in global memory, with one program for each [block_m, block_k] block."""

    input_prep: InputPrep
    block_m: int
    block_k: int
    grid_k: int

    @classmethod
    def of(cls, input_prep: InputPrep, values: int) -> "PrepGrid":
        """Return a grid that gives each program about this many `values`."""
        block_k = max(input_prep.min_block_k, min(next_power_of_2(input_prep.size_k), 256))
        return cls(input_prep, max(1, values // block_k), block_k, ceil_div(input_prep.size_k, block_k))

    def num_programs(self, count: int) -> int:
        return ceil_div(count, self.block_m) * self.grid_k


@triton.jit
def store_prepared(
    values: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor | None,
    row: tl.tensor,
    valid: tl.tensor,
    k_start: tl.tensor,
    PREP: tl.constexpr,
    global_scale: tl.tensor | None = None,
) -> None:
    """Quantize, permute and store a block [M, K] in the layer's dtype, whose first column is `k_start`.

    `row` and `valid` are [M, 1].
    """
    ACT: tl.constexpr = PREP.act_quant
    BLOCK_K: tl.constexpr = values.shape[1]
    column = k_start + tl.arange(0, BLOCK_K)[None, :]
    if ACT is not None:
        ELEMENT: tl.constexpr = ACT.element
        if tl.constexpr(PREP.size_k) % BLOCK_K != 0:
            values = tl.where(column < PREP.size_k, values, 0.0)
        quantized, scale = scale_groups(values.to(tl.float32), ACT, global_scale)
        if scales is None:
            quantized = round_to_element(quantized, ELEMENT) * scale
        else:
            GROUPS: tl.constexpr = scale.shape[1]
            group = k_start // BLOCK_K * GROUPS + tl.arange(0, GROUPS)[None, :]
            scale = tl.reshape(scale, [scale.shape[0], GROUPS])
            if ACT.power_of_two:
                scale = (scale.to(tl.int32, bitcast=True) >> 23).to(tl.uint8)
            elif ACT.scale == "e4m3":
                scale = scale.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
            tl.store(scales + row.to(tl.int64) * ACT.num_groups + group, scale, valid & (group < ACT.num_groups))
            if ELEMENT != "e4m3" or ACT.power_of_two:  # the cast to FP8 rounds, but may not saturate
                quantized = round_to_element(quantized, ELEMENT)
        values = tl.reshape(quantized, values.shape)
        if ACT.per_byte == 2:
            values, column = pack_e2m1(values), k_start // 2 + tl.arange(0, BLOCK_K // 2)[None, :]
        else:
            values = to_operand(values, out.dtype.element_ty)
    if PREP.permutation is not None:
        PERMUTATION: tl.constexpr = PREP.permutation
        values = permute_k(values, PERMUTATION)
    tl.store(out + row.to(tl.int64) * PREP.stored_k + column, values, valid & (column < PREP.stored_k))


@triton.jit
def prepare_block(
    source: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor | None,
    count: tl.tensor,
    program: tl.tensor,
    GRID: tl.constexpr,
) -> None:
    """Prepare one program's block of source [count, size_k], and write it to `out` and `scales`."""
    PREP: tl.constexpr = GRID.input_prep
    row = program // GRID.grid_k * GRID.block_m + tl.arange(0, GRID.block_m)[:, None]
    k_start = program % GRID.grid_k * GRID.block_k
    column = k_start + tl.arange(0, GRID.block_k)[None, :]
    values = tl.load(source + row.to(tl.int64) * PREP.size_k + column, (row < count) & (column < PREP.size_k), 0.0)
    store_prepared(values, out, scales, row, row < count, k_start, PREP)


@triton.jit(do_not_specialize=["count"])
def _act_quant(
    source: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor | None,
    count: tl.tensor,
    GRID: tl.constexpr,
    PDL_WAIT: tl.constexpr,
) -> None:
    PDL_WAIT()
    prepare_block(source, out, scales, count, tl.program_id(0), GRID)


class ActQuantKernel:
    """A separate kernel for an `InputPrep` that the previous GEMM's epilogue cannot apply.

    It is needed when a scale group is wider than that GEMM's tile, or when adapters read the unprepared activations.
    """

    def __init__(self, input_prep: InputPrep, platform: Platform) -> None:
        self._grid = PrepGrid.of(input_prep, 2048)
        self._launch = Launcher(_act_quant, platform, self._grid, num_warps=min(16, max(4, self._grid.block_k // 1024)))

    def __call__(self, rows: torch.Tensor) -> Activations:
        count = rows.shape[0]
        prepared = self._grid.input_prep.allocate(rows, count, rows.dtype)
        self._launch(self._grid.num_programs(count), rows, *prepared, count)
        return prepared
