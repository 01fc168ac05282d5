"""The grouped GEMM for each format, and the weight layout that it reads.

A GEMM object serves one of an expert's two matrices, with N outputs and K inputs. Its tensors are named by suffix, as
in `quantization/packing.py`. All use the plain ND layout rather than tiled NZ, so that a slot can be written in place.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F

from moe_backends.quantization.elements import ELEMENTS
from moe_backends.quantization.packing import Layout, Packed
from moe_backends.specs import ExpertsSpec
from moe_backends_ascend.act_quant import GemmInput
from moe_backends_ascend.chips import Npu

_W4A8_GROUP, _W4A8_MAX_K = 256, 18432


def aligned(size: int) -> int:
    """Round up to a multiple of 64. Quantized matrices are zero-padded to that, which satisfies every operator."""
    return -(-size // 64) * 64


class GroupedGemm:
    """The GEMM for dense weights. They stay [N, K], because the operator reads a transposed view without a copy."""

    def __init__(self, spec: ExpertsSpec, name: str, npu: Npu) -> None:
        self._dtype, self._matrix, (self._ops, self._chip) = spec.dtype, spec.matrices[name], npu

    def __call__(self, rows: GemmInput, tensors: Packed, counts: torch.Tensor) -> torch.Tensor:
        """Return [R, N] for R rows that are sorted by slot, `counts` to each. Any further rows are undefined."""
        return self._multiply(rows.values, tensors[""].mT, counts)

    def _multiply(self, x: torch.Tensor, weight: torch.Tensor, counts: torch.Tensor, **options: Any) -> torch.Tensor:
        options = {name: [each] if isinstance(each, torch.Tensor) else each for name, each in options.items()}
        # Type 1 is counts and type 0 is cumulative sums. Some releases refuse a single count, which is its own sum.
        kind = int(len(counts) > 1)
        return self._ops.npu_grouped_matmul(
            [x], [weight], group_list=counts, split_item=2, group_type=0, group_list_type=kind, **options
        )[0]


class QuantizedGemm(GroupedGemm):
    def __init__(self, spec: ExpertsSpec, name: str, npu: Npu) -> None:
        super().__init__(spec, name, npu)
        assert spec.quantization is not None
        self._quantization, matrix = spec.quantization, self._matrix
        self.outputs, self._inputs = matrix.parts * aligned(matrix.width), aligned(matrix.depth)

    def layouts(self) -> Mapping[str, Layout]:
        raise NotImplementedError

    def pack(self, canonical: Packed) -> Packed:
        """Return one expert's matrix in the form of `layouts`. Float tensors may still need a cast."""
        raise NotImplementedError

    def padded(self, tensor: torch.Tensor, columns: int) -> torch.Tensor:
        """Zero-pad a tensor with one row per output to [N, columns]. Gate and up are padded separately."""
        parts, width = self._matrix.parts, self._matrix.width
        padding = 0, columns - tensor.shape[1], 0, aligned(width) - width
        return F.pad(tensor.unflatten(0, (parts, width)), padding).flatten(0, 1)


class W8A8Gemm(QuantizedGemm):
    """int8 weights and inputs. With `is_unscaled` it returns int32, and the next operator applies the scales."""

    is_unscaled = False

    def layouts(self) -> Mapping[str, Layout]:
        # Before the A5, bfloat16 output requires a bfloat16 scale.
        needs_bf16_scale = self._dtype == torch.bfloat16 and not (self.is_unscaled or self._chip.mixes_dtypes)
        return {
            "": Layout((self._inputs, self.outputs), torch.int8),
            "_scale": Layout((self.outputs,), torch.bfloat16 if needs_bf16_scale else torch.float32),
        }

    def pack(self, canonical: Packed) -> Packed:
        return {"": self.padded(canonical[""], self._inputs).T, "_scale": self.padded(canonical["_scale"], 1)[:, 0]}

    def __call__(self, rows: GemmInput, tensors: Packed, counts: torch.Tensor) -> torch.Tensor:
        if self.is_unscaled:
            return self._multiply(rows.values, tensors[""], counts, output_dtype=torch.int32)
        scales = {"scale": tensors["_scale"], "per_token_scale": rows.scales}
        return self._multiply(rows.values, tensors[""], counts, **scales, output_dtype=self._dtype)


class UnscaledW8A8Gemm(W8A8Gemm):
    is_unscaled = True


class W4A16Gemm(QuantizedGemm):
    """int4 weights with 16-bit inputs. A weight is (value + offset) * scale.

    Scale groups are split to a size that every chip supports and that divides K. Each part repeats its group's scale.
    """

    def _op_group_size(self) -> int | None:
        size = self._quantization.group_size
        return math.gcd(size, self._inputs, 256) if isinstance(size, int) else None

    def layouts(self) -> Mapping[str, Layout]:
        op_group = self._op_group_size()
        table = Layout((self._inputs // op_group, self.outputs) if op_group else (self.outputs,), self._dtype)
        return {"": Layout((self._inputs, self.outputs // 8), torch.int32), "_scale": table, "_offset": table}

    def pack(self, canonical: Packed) -> Packed:
        scale = self._regroup(canonical["_scale"], self._op_group_size())
        offset = (
            -self._regroup(canonical["_zero"], self._op_group_size())
            if "_zero" in canonical
            else torch.zeros_like(scale)
        )
        words = self._ops.npu_convert_weight_to_int4pack(self._values(canonical))
        return {"": words, "_scale": scale, "_offset": offset}

    def __call__(self, rows: GemmInput, tensors: Packed, counts: torch.Tensor) -> torch.Tensor:
        x = rows.values if rows.scales is None else (rows.values * rows.scales[:, None]).to(self._dtype)
        tables = {"antiquant_scale": tensors["_scale"], "antiquant_offset": tensors["_offset"]}
        return self._multiply(x, tensors[""], counts, **tables, output_dtype=self._dtype)

    def _values(self, canonical: Packed) -> torch.Tensor:
        """Return the unpacked weights as int32 [K, N]."""
        values = ELEMENTS["int4"].decode(canonical[""])[:, : self._matrix.depth]
        return self.padded(values, self._inputs).T.int().contiguous()

    def _regroup(self, table: torch.Tensor, op_group: int | None) -> torch.Tensor:
        """Convert a table [rows, groups] to float32 [K / op_group, N], or to [N] if `op_group` is None."""
        groups = self.padded(table.float(), table.shape[1]).T
        if op_group is None:
            return groups[0]
        starts = torch.arange(0, self._inputs, op_group, device=table.device)
        return groups[(starts // self._quantization.group_width(self._matrix.depth)).clamp(max=len(groups) - 1)]


class W4A8Gemm(W4A16Gemm):
    """int4 weights with int8 inputs.

    The operator reads a float32 scale from the low half of an int64. It multiplies by x - 8 rather than x, and the
    `_correction` tensor makes up for that.
    """

    def is_supported(self) -> bool:
        size, op_group = self._quantization.group_size, self._op_group_size()
        has_whole_groups = self._inputs % op_group == 0 and not (isinstance(size, int) and size % op_group)
        return has_whole_groups and self._inputs <= _W4A8_MAX_K and not self._quantization.zero_points

    def _op_group_size(self) -> int:
        is_per_channel = self._quantization.group_size == "channel" and not self._chip.mixes_dtypes
        return self._inputs if is_per_channel else _W4A8_GROUP

    def layouts(self) -> Mapping[str, Layout]:
        return {
            "": super().layouts()[""],
            "_scale": Layout((self._inputs // self._op_group_size(), 2 * self.outputs), torch.float32),
            "_correction": Layout((self.outputs,), torch.float32),
        }

    def pack(self, canonical: Packed) -> Packed:
        values, scale = self._values(canonical), self._regroup(canonical["_scale"], self._op_group_size())
        return {
            "": self._ops.npu_convert_weight_to_int4pack(values),
            "_scale": F.pad(scale[:, :, None], (0, 1)).flatten(1),
            "_correction": 8 * (values.unflatten(0, (len(scale), -1)).sum(1) * scale).sum(0),
        }

    def __call__(self, rows: GemmInput, tensors: Packed, counts: torch.Tensor) -> torch.Tensor:
        return self._multiply(
            rows.values, tensors[""], counts, scale=tensors["_scale"].view(torch.int64), bias=tensors["_correction"],
            per_token_scale=rows.scales, output_dtype=self._dtype,
        )  # fmt: skip


class MxGemm(QuantizedGemm):
    """MXFP8 and MXFP4. Weights are stored with K last and passed as transposed views. Scales are stored in pairs.

    The gate_up GEMM outputs float32. Rounding to 16 bits first would move some inputs of the down projection to another
    MX value, and those are far apart.
    """

    def __init__(self, spec: ExpertsSpec, name: str, npu: Npu) -> None:
        super().__init__(spec, name, npu)
        self._is_fp4 = self._quantization.format.weights.element == "e2m1"
        self._dtype = torch.float32 if name == "gate_up" else spec.dtype

    def layouts(self) -> Mapping[str, Layout]:
        return {
            "": Layout((self.outputs, self._inputs // (2 if self._is_fp4 else 1)), torch.uint8),
            "_scale": Layout((self.outputs, self._inputs // 64, 2), torch.uint8),
        }

    def pack(self, canonical: Packed) -> Packed:
        scale = self.padded(canonical["_scale"], self._inputs // 32).unflatten(1, (-1, 2))
        return {"": self.padded(canonical[""], self.layouts()[""].shape[1]), "_scale": scale}

    def __call__(self, rows: GemmInput, tensors: Packed, counts: torch.Tensor) -> torch.Tensor:
        e8m0, e2m1 = self._ops.float8_e8m0fnu, self._ops.float4_e2m1fn_x2
        weight = tensors[""] if self._is_fp4 else tensors[""].view(torch.float8_e4m3fn)
        return self._multiply(
            rows.values, weight.mT, counts, scale=tensors["_scale"].transpose(1, 2), per_token_scale=rows.scales,
            scale_dtype=e8m0, per_token_scale_dtype=e8m0, output_dtype=self._dtype,
            **({"x_dtype": e2m1, "weight_dtype": e2m1} if self._is_fp4 else {}),
        )  # fmt: skip


def quantized_gemm(spec: ExpertsSpec, name: str, npu: Npu) -> QuantizedGemm:
    """Return the GEMM for the spec's format.

    The W4A8 operator supports few group sizes. With the others, inputs are still quantized but use the W4A16 operator.
    """
    assert spec.quantization is not None
    # The W4A8 operator accepts only counts, not cumulative sums, so it needs more than one slot.
    if (
        spec.quantization.name == "w4a8"
        and spec.num_local_experts > 1
        and (gemm := W4A8Gemm(spec, name, npu)).is_supported()
    ):
        return gemm
    kinds = {"w8a8-int8": W8A8Gemm, "w4a16": W4A16Gemm, "w4a8": W4A16Gemm, "mxfp8": MxGemm, "w4a4-mxfp4": MxGemm}
    return kinds[spec.quantization.name](spec, name, npu)
