"""The constants with which the native GEMM is compiled for one projection."""

import math
from dataclasses import dataclass

import torch

from moe_backends.kernels.launch.launcher import ceil_div, next_power_of_2
from moe_backends.kernels.launch.tiles import GemmConfig
from moe_backends.kernels.projection import Projection
from moe_backends.kernels.quant.activations import InputPrep
from moe_backends_cuda.hopper.header import activation_constants, header

CONSUMER_N = 128  # the weight rows of each consumer warpgroup
LINE = 128  # the bytes in one swizzled line of shared memory
_SHARED_MEMORY, _RESERVED = 228 * 1024, 1024  # the bytes of an SM, and those that the driver reserves per block
_QUEUE_BYTES = 16 * 24
_MIN_HELPER_REGISTERS = 72  # what a loader or storer thread needs, so as not to spill


@dataclass(frozen=True)
class HopperGemmConfig(GemmConfig):
    """A tile of the native GEMM.

    `block_n` is 128 for each consumer warpgroup. `num_warps` counts only the loader and storer warps. `num_stages` is
    an upper bound, which `Plan.num_stages` lowers to fit.

    Attributes:
        m_granularity: A partial tile uses the smallest wgmma that covers its rows and is a multiple of this.
        loader_warps: How many of `num_warps` load. The others store.
        blocks_per_sm: The number of thread blocks that share an SM.
        presorted: For gate_up only: copy the tokens into sorted order first, instead of gathering them.
    """

    num_warps: int = 4
    num_stages: int = 12
    m_granularity: int = 16
    loader_warps: int = 2
    blocks_per_sm: int = 1
    presorted: bool = False

    @property
    def box_rows(self) -> int:
        """Return the number of sorted rows in one TMA load."""
        return min(32, self.block_m // 2)


def block_shared_bytes(blocks_per_sm: int) -> int:
    """Return the most shared memory that a thread block can have if `blocks_per_sm` blocks share an SM."""
    return _SHARED_MEMORY // blocks_per_sm - _RESERVED


@dataclass(frozen=True)
class Plan:
    """One instantiation of the kernel. `input_prep` is that of the next GEMM.

    In the backward pass, a projection that has an activation gives `DownGradients`.
    """

    projection: Projection
    tile: HopperGemmConfig
    input_prep: InputPrep | None

    @property
    def mainloop(self) -> str:
        weight_quant = self.projection.weight_quant
        if weight_quant is None:
            return "direct"
        if weight_quant.permutation:
            return "int4_int8" if weight_quant.operand else "mixed_input"
        return "blockwise" if weight_quant.element == "e4m3" else "direct"

    @property
    def gathers(self) -> bool:
        return self.projection.activation is not None and not self.tile.presorted

    @property
    def outputs(self) -> int:
        return self.tile.block_n // self.projection.parts

    @property
    def stored(self) -> str:
        """Return the format that the storer warps write. A separate kernel applies any `input_prep` it lacks."""
        if self.projection.keeps_preactivation:
            return "with_preactivation"
        if self.projection.activation and not self.projection.activates:
            return "gradients"
        act_quant, permutation = (
            (self.input_prep.act_quant, self.input_prep.permutation) if self.input_prep else (None, None)
        )
        if permutation and not act_quant:
            return "permuted"
        is_block_fp8 = act_quant and act_quant.storage == torch.float8_e4m3fn and act_quant.group_size == 128
        return "e4m3" if is_block_fp8 and self.outputs % 128 == 0 else "plain"

    @property
    def dtypes(self) -> tuple[torch.dtype | None, ...]:
        """Return the dtypes in which the kernel reads the weights, bias and scales. None means any one-byte dtype."""
        weight_quant, dtype = self.projection.weight_quant, self.projection.dtype
        scales = self._scale_dtype if self._scale_dtype.itemsize > 1 else None
        return None if weight_quant else dtype, dtype, scales

    @property
    def threads(self) -> int:
        return self.tile.block_n + 32 * self.tile.num_warps

    @property
    def weight_bytes(self) -> int:
        """Return the bytes of one weight row in one stage."""
        weight_quant = self.projection.weight_quant
        return self.tile.block_k * 4 // weight_quant.per_word if weight_quant and weight_quant.permutation else LINE

    @property
    def num_stages(self) -> int:
        available = block_shared_bytes(self.tile.blocks_per_sm) - self._fixed_bytes
        return min(self.tile.num_stages, available // self._stage_bytes)

    @property
    def shared_bytes(self) -> int:
        return self._fixed_bytes + self.num_stages * self._stage_bytes

    @property
    def header(self) -> str:
        """Return the text of `plan.h`."""
        projection, tile, weight_quant = self.projection, self.tile, self.projection.weight_quant
        activation, (consumer_registers, helper_registers) = projection.activation, self._registers
        integers = {
            "PARTS": projection.parts,
            "SIZE_N": projection.size_n,
            "SIZE_K": projection.size_k,
            "TOP_K": projection.top_k,
            "GROUP_SIZE": self._group_size,
            "NUM_GROUPS": weight_quant.num_groups if weight_quant else 1,
            "ADAPTER_COLUMNS": projection.adapter_columns,
            "BOX_ROWS": tile.box_rows,
            "BLOCK_M": tile.block_m,
            "M_GRANULARITY": tile.m_granularity,
            "BLOCK_K": tile.block_k,
            "NUM_STAGES": self.num_stages,
            "CONSUMERS": tile.block_n // CONSUMER_N,
            "LOADER_WARPS": tile.loader_warps,
            "STORER_WARPS": tile.num_warps - tile.loader_warps,
            "BLOCKS_PER_SM": tile.blocks_per_sm,
            "CONSUMER_REGISTERS": consumer_registers,
            "HELPER_REGISTERS": helper_registers,
            "TABLE_WORDS": self._table_words,
            "SHARED_BYTES": self.shared_bytes,
        }
        flags = {
            "GATHERS": self.gathers,
            "N_MAJOR": projection.is_n_major,
            "INTERLEAVED": projection.interleaved,
            "WEIGHT_ON_INPUT": projection.weight_on_input and activation is not None,
            "HAS_BIAS": projection.has_bias,
            "HAS_ZEROS": weight_quant is not None and weight_quant.has_zeros,
            "HAS_BLOCK_SCALES": weight_quant is not None and weight_quant.block_rows > 1,
            "HAS_GLOBAL_SCALES": weight_quant is not None and weight_quant.scale == "e4m3",
        }
        choices = {
            "Mainloop MAINLOOP": self.mainloop,
            "Element ELEMENT": weight_quant.element if weight_quant and weight_quant.permutation else "plain",
            "Stored STORED": self.stored,
        }
        return header(
            "gemm.cu",
            {"Value": projection.dtype, "Operand": self._operand, "Scale": self._scale_dtype},
            integers | flags | choices | activation_constants(activation),
        )

    @property
    def _operand(self) -> torch.dtype:
        weight_quant = self.projection.weight_quant
        return (weight_quant and weight_quant.operand) or self.projection.dtype

    @property
    def _scale_dtype(self) -> torch.dtype:
        weight_quant = self.projection.weight_quant
        return weight_quant.scale_dtype if weight_quant and weight_quant.permutation else torch.float32

    @property
    def _group_size(self) -> int:
        """Return the columns that share a scale. A whole row is rounded up to a power of two."""
        weight_quant = self.projection.weight_quant
        return next_power_of_2(weight_quant.group_size if weight_quant else self.projection.size_k)

    @property
    def _table_words(self) -> int:
        """Return the words of scales and zero points in one stage. `tables.cuh` asserts that they are enough."""
        weight_quant, tile = self.projection.weight_quant, self.tile
        row_words = tile.block_m + 4 if weight_quant and weight_quant.operand else 0
        if weight_quant is None or not weight_quant.permutation:
            return row_words or 4

        def words(itemsize: int) -> int:
            size = ceil_div(tile.block_k, self._group_size) * itemsize
            return ceil_div(size + 4 - math.gcd(4, size, weight_quant.num_groups * itemsize), 4)

        return row_words + tile.block_n * (
            words(self._scale_dtype.itemsize) + (words(1) if weight_quant.has_zeros else 0)
        )

    @property
    def _stage_bytes(self) -> int:
        rows = self.tile.block_m * self.tile.block_k * self._operand.itemsize
        return self.tile.block_n * self.weight_bytes + rows + 4 * self._table_words + 16

    @property
    def _fixed_bytes(self) -> int:
        columns = self.tile.block_n if self.projection.keeps_preactivation else self.outputs
        return self.tile.block_m * columns * self.projection.dtype.itemsize + _QUEUE_BYTES + 16

    @property
    def _registers(self) -> tuple[int, int]:
        """Return the registers per consumer thread and per loader or storer thread, or zeros to split evenly."""
        equal_share = 2**16 // (self.threads * self.tile.blocks_per_sm) // 8 * 8
        # Beside one accumulator for each row, a consumer holds scales, a partial product or dequantized weights.
        direct = 64 if self._operand == torch.int8 else 48
        others = {"direct": direct, "blockwise": 88, "mixed_input": 128, "int4_int8": 128}
        needed = self.tile.block_m + others[self.mainloop]
        if equal_share >= needed - 16 or self.tile.num_warps % 4:
            return 0, 0
        consumers, helpers = self.tile.block_n // CONSUMER_N, self.tile.num_warps // 4
        total = equal_share * (consumers + helpers)
        granted = min(needed, (total - _MIN_HELPER_REGISTERS * helpers) // consumers // 8 * 8)
        return granted, (total - granted * consumers) // helpers // 8 * 8
