"""Which products the kernel can do, and the constants that it is compiled with for one."""

import math
from dataclasses import dataclass

import torch

from moe_backends.kernels.launch.launcher import ceil_div
from moe_backends.kernels.launch.platform import MatrixTile
from moe_backends.kernels.projection import Projection
from moe_backends.kernels.quant.activations import Staging
from moe_backends.specs import ExpertsSpec

SHARE = 128  # rows of the weights for each consumer
LINE = 128  # bytes that are swizzled together
_SHARED_MEMORY, _RESERVED = 228 * 1024, 1024  # of a multiprocessor, and by the driver for each block
_QUEUE_BYTES = 16 * 24
_TYPES = {
    torch.bfloat16: "cutlass::bfloat16_t",
    torch.float16: "cutlass::half_t",
    torch.float8_e4m3fn: "cutlass::float_e4m3_t",
    torch.int8: "int8_t",
}


@dataclass(frozen=True)
class HopperTile(MatrixTile):
    """`columns` are 128 for each consumer, `warps` those that load and store, and `stages` the most to use.

    Attributes:
        grain: A tile with fewer rows uses the smallest instruction that is a multiple of this.
        loaders: How many of `warps` load.
        resident: Blocks that share a multiprocessor.
        presorted: For gate and up: the tokens are first copied into sorted order.
    """

    warps: int = 4
    stages: int = 12
    grain: int = 16
    loaders: int = 2
    resident: int = 1
    presorted: bool = False

    @property
    def box_rows(self) -> int:
        """Rows that are in order are loaded this many at a time."""
        return min(32, self.rows // 2)


def product_of(spec: ExpertsSpec) -> str | None:
    """The kernel's loop for these experts, if it has one."""
    quantization = spec.quantization
    if spec.dtype.itemsize != 2 or spec.hidden_size % 32 or spec.intermediate_size % 32:
        return None
    if quantization is None:
        return "whole"
    if quantization.static_activations or quantization.group_index or spec.interleaved:
        return None
    if quantization.name == "fp8-block":
        return "blocks"
    if quantization.name == "w8a8-int8":  # FP8 instructions sum too coarsely to take a whole row
        return "whole"
    if quantization.name in ("mxfp4", "w4a4-mxfp4"):
        return "unpacked" if spec.dtype == torch.bfloat16 else None
    if quantization.name == "w4a16" and quantization.scale_dtype == spec.dtype:
        groups = [quantization.group_width(matrix.depth) for matrix in spec.matrices.values()]
        return "unpacked" if all(group & (group - 1) == 0 for group in groups) else None
    return None


@dataclass(frozen=True)
class Plan:
    """`staging` is that of the next product's input."""

    projection: Projection
    tile: HopperTile
    staging: Staging | None

    @property
    def product(self) -> str:
        packing = self.projection.packing
        if packing is None:
            return "whole"
        return "unpacked" if packing.order else "blocks" if packing.block_rows > 1 else "whole"

    @property
    def gathers(self) -> bool:
        return self.projection.activation is not None and not self.tile.presorted

    @property
    def outputs(self) -> int:
        return self.tile.columns // self.projection.parts

    @property
    def stored(self) -> str:
        """What the storers do to the results. If it is "plain", any staging is left to another launch."""
        rounding, order = (self.staging.rounding, self.staging.order) if self.staging else (None, None)
        if order and not rounding:
            return "reordered"
        is_block_fp8 = rounding and rounding.storage == torch.float8_e4m3fn and rounding.group == 128
        return "e4m3" if is_block_fp8 and self.outputs % 128 == 0 else "plain"

    @property
    def dtypes(self) -> tuple[torch.dtype | None, ...]:
        """As the kernel reads the weights, the bias and the scales. None stands for any type of one byte."""
        packing, dtype = self.projection.packing, self.projection.dtype
        scales = (
            torch.float32 if self.product != "unpacked" else dtype if packing and packing.element == "int4" else None
        )
        return None if packing else dtype, dtype, scales

    @property
    def threads(self) -> int:
        return self.tile.columns + 32 * self.tile.warps

    @property
    def weight_bytes(self) -> int:
        """Of a row, in a step."""
        return self.tile.depth // 2 if self.product == "unpacked" else LINE

    @property
    def stages(self) -> int:
        room = _SHARED_MEMORY // self.tile.resident - _RESERVED - self._fixed_bytes
        return min(self.tile.stages, room // self._stage_bytes)

    @property
    def shared_bytes(self) -> int:
        return self._fixed_bytes + self.stages * self._stage_bytes

    @property
    def header(self) -> str:
        """The text of `plan.h`."""
        projection, tile, packing = self.projection, self.tile, self.projection.packing
        activation, (consumer_registers, helper_registers) = projection.activation, self._registers
        limit, alpha = (activation.limit, activation.alpha) if activation else (None, None)
        integers = {
            "PARTS": projection.parts, "WIDTH": projection.width, "DEPTH": projection.depth, "TOP_K": projection.top_k,
            "GROUP": packing.group if packing else projection.depth, "GROUPS": packing.groups if packing else 1,
            "ADAPTER_COLUMNS": projection.adapter_columns, "BOX_ROWS": tile.box_rows,
            "ROWS": tile.rows, "GRAIN": tile.grain, "STEP": tile.depth, "STAGES": self.stages,
            "CONSUMERS": tile.columns // SHARE, "LOADERS": tile.loaders, "STORERS": tile.warps - tile.loaders,
            "RESIDENT": tile.resident, "CONSUMER_REGISTERS": consumer_registers, "HELPER_REGISTERS": helper_registers,
            "TABLE_WORDS": self._table_words, "SHARED_BYTES": self.shared_bytes,
        }  # fmt: skip
        flags = {
            "GATHERS": self.gathers,
            "INTERLEAVED": projection.interleaved,
            "WEIGHT_ON_INPUT": projection.weight_on_input and activation is not None,
            "HAS_BIAS": projection.has_bias,
            "HAS_ZEROS": packing is not None and packing.has_zeros,
            "HAS_LIMIT": limit is not None,
        }
        choices = {
            "Product": self.product,
            "Element": packing.element if packing and packing.order else "plain",
            "Activation": activation.name if activation else "none",
            "Stored": self.stored,
        }
        lines = [
            f"using Value = {_TYPES[projection.dtype]};",
            f"using Operand = {_TYPES[self._operand]};",
            *(f"constexpr int {name} = {value};" for name, value in integers.items()),
            *(f"constexpr bool {name} = {str(value).lower()};" for name, value in flags.items()),
            *(f"constexpr {kind} {kind.upper()} = {kind}::{value};" for kind, value in choices.items()),
            f"constexpr float LIMIT = {_literal(limit)}, ALPHA = {_literal(alpha)};",
        ]
        return "\n".join(lines) + "\n"

    @property
    def _operand(self) -> torch.dtype:
        packing = self.projection.packing
        return (packing and packing.operand) or self.projection.dtype

    @property
    def _table_words(self) -> int:
        """As `tables.cuh`, which checks it."""
        packing, tile = self.projection.packing, self.tile
        if packing is None or self.product != "unpacked":
            return (tile.rows if packing else 0) + 4

        def words(itemsize: int) -> int:
            size = ceil_div(tile.depth, packing.group) * itemsize
            return ceil_div(size + 4 - math.gcd(4, size, packing.groups * itemsize), 4)

        return tile.columns * (words(1 if packing.scale == "e8m0" else 2) + (words(1) if packing.has_zeros else 0))

    @property
    def _stage_bytes(self) -> int:
        rows = self.tile.rows * self.tile.depth * self._operand.itemsize
        return self.tile.columns * self.weight_bytes + rows + 4 * self._table_words + 16

    @property
    def _fixed_bytes(self) -> int:
        return self.tile.rows * self.outputs * self.projection.dtype.itemsize + _QUEUE_BYTES + 16

    @property
    def _registers(self) -> tuple[int, int]:
        """Of a consumer's thread and a helper's, or zeros where an equal share is enough."""
        share = 2**16 // (self.threads * self.tile.resident) // 8 * 8
        needed = min(self.tile.rows + (48 if self.product == "whole" else 88), 216)
        if share >= needed - 16 or self.tile.warps != 4:
            return 0, 0
        consumers = self.tile.columns // SHARE
        return needed, share * (consumers + 1) - needed * consumers


def _literal(value: float | None) -> str:
    return min(float(value or 0), torch.finfo(torch.float32).max).hex()
