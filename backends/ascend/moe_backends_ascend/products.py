"""Each format's grouped matmul, and the layout that it reads.

A product serves one of an expert's two matrices, N outputs from K inputs. Its tensors are named by a suffix, as in
`quantization.packing`. All are in the plain ND order and not in tiles, so that one slot can be written in place.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F

from moe_backends.quantization.elements import ELEMENTS
from moe_backends.quantization.packing import Layout, Packed
from moe_backends.specs import ExpertsSpec
from moe_backends_ascend.chips import Npu
from moe_backends_ascend.rounding import Rows

_W4A8_GROUP, _W4A8_MOST_DEPTH = 256, 18432


def aligned(size: int) -> int:
    """Quantized matrices are padded with zeros to this, which meets every operator's rule on widths."""
    return -(-size // 64) * 64


class Product:
    """For dense weights, which stay [N, K] as they are: the operator reads a transposed view without a copy."""

    def __init__(self, spec: ExpertsSpec, name: str, npu: Npu) -> None:
        self._dtype, self._matrix, (self._ops, self._chip) = spec.dtype, spec.matrices[name], npu

    def __call__(self, rows: Rows, tensors: Packed, counts: torch.Tensor) -> torch.Tensor:
        """[R, N] for rows sorted by slot, of which each slot has `counts`. Those past the last are undefined."""
        return self._multiply(rows.values, tensors[""].mT, counts)

    def _multiply(self, x: torch.Tensor, weight: torch.Tensor, counts: torch.Tensor, **options: Any) -> torch.Tensor:
        options = {name: [each] if isinstance(each, torch.Tensor) else each for name, each in options.items()}
        kind = int(len(counts) > 1)  # some releases refuse a single count, which is also a running total
        return self._ops.npu_grouped_matmul(
            [x], [weight], group_list=counts, split_item=2, group_type=0, group_list_type=kind, **options
        )[0]


class PackedProduct(Product):
    def __init__(self, spec: ExpertsSpec, name: str, npu: Npu) -> None:
        super().__init__(spec, name, npu)
        assert spec.quantization is not None
        self._quantization, matrix = spec.quantization, self._matrix
        self.outputs, self._inputs = matrix.parts * aligned(matrix.width), aligned(matrix.depth)

    def layouts(self) -> Mapping[str, Layout]:
        raise NotImplementedError

    def pack(self, canonical: Packed) -> Packed:
        """One expert's matrix as `layouts` says. Floats may still need a cast."""
        raise NotImplementedError

    def padded(self, tensor: torch.Tensor, columns: int) -> torch.Tensor:
        """A tensor with an entry for each row, to [N, columns]. Gate and up are padded one by one."""
        parts, width = self._matrix.parts, self._matrix.width
        sides = 0, columns - tensor.shape[1], 0, aligned(width) - width
        return F.pad(tensor.unflatten(0, (parts, width)), sides).flatten(0, 1)


class Int8(PackedProduct):
    """`is_raw` leaves the scales to the operator that follows."""

    is_raw = False

    def layouts(self) -> Mapping[str, Layout]:
        # Before the A5, bfloat16 output takes only a bfloat16 scale.
        is_narrow = self._dtype == torch.bfloat16 and not (self.is_raw or self._chip.mixes_types)
        return {
            "": Layout((self._inputs, self.outputs), torch.int8),
            "_scale": Layout((self.outputs,), torch.bfloat16 if is_narrow else torch.float32),
        }

    def pack(self, canonical: Packed) -> Packed:
        return {"": self.padded(canonical[""], self._inputs).T, "_scale": self.padded(canonical["_scale"], 1)[:, 0]}

    def __call__(self, rows: Rows, tensors: Packed, counts: torch.Tensor) -> torch.Tensor:
        if self.is_raw:
            return self._multiply(rows.values, tensors[""], counts, output_dtype=torch.int32)
        scales = {"scale": tensors["_scale"], "per_token_scale": rows.scales}
        return self._multiply(rows.values, tensors[""], counts, **scales, output_dtype=self._dtype)


class RawInt8(Int8):
    is_raw = True


class Int4(PackedProduct):
    """int4 under 16-bit inputs, where a weight is (value + offset) * scale.

    Groups are cut to a size that every chip takes and that divides K, each piece with its group's scale.
    """

    def _piece(self) -> int | None:
        size = self._quantization.group_size
        return math.gcd(size, self._inputs, 256) if isinstance(size, int) else None

    def layouts(self) -> Mapping[str, Layout]:
        piece = self._piece()
        table = Layout((self._inputs // piece, self.outputs) if piece else (self.outputs,), self._dtype)
        return {"": Layout((self._inputs, self.outputs // 8), torch.int32), "_scale": table, "_offset": table}

    def pack(self, canonical: Packed) -> Packed:
        scale = self._by_piece(canonical["_scale"], self._piece())
        offset = -self._by_piece(canonical["_zero"], self._piece()) if "_zero" in canonical else torch.zeros_like(scale)
        words = self._ops.npu_convert_weight_to_int4pack(self._values(canonical))
        return {"": words, "_scale": scale, "_offset": offset}

    def __call__(self, rows: Rows, tensors: Packed, counts: torch.Tensor) -> torch.Tensor:
        x = rows.values if rows.scales is None else (rows.values * rows.scales[:, None]).to(self._dtype)
        tables = {"antiquant_scale": tensors["_scale"], "antiquant_offset": tensors["_offset"]}
        return self._multiply(x, tensors[""], counts, **tables, output_dtype=self._dtype)

    def _values(self, canonical: Packed) -> torch.Tensor:
        """int32 [K, N]."""
        values = ELEMENTS["int4"].decode(canonical[""])[:, : self._matrix.depth]
        return self.padded(values, self._inputs).T.int().contiguous()

    def _by_piece(self, table: torch.Tensor, piece: int | None) -> torch.Tensor:
        """float32 [pieces, N], or [N] for None, from [rows, groups]."""
        groups = self.padded(table.float(), table.shape[1]).T
        if piece is None:
            return groups[0]
        starts = torch.arange(0, self._inputs, piece, device=table.device)
        return groups[(starts // self._quantization.group_width(self._matrix.depth)).clamp(max=len(groups) - 1)]


class Int4ByInt8(Int4):
    """The operator reads a scale as the low half of an int64. It multiplies by x - 8, which the correction undoes."""

    def applies(self) -> bool:
        size, piece = self._quantization.group_size, self._piece()
        has_whole_pieces = self._inputs % piece == 0 and not (isinstance(size, int) and size % piece)
        return has_whole_pieces and self._inputs <= _W4A8_MOST_DEPTH and not self._quantization.zero_points

    def _piece(self) -> int:
        is_whole = self._quantization.group_size == "channel" and not self._chip.mixes_types
        return self._inputs if is_whole else _W4A8_GROUP

    def layouts(self) -> Mapping[str, Layout]:
        return {
            "": super().layouts()[""],
            "_scale": Layout((self._inputs // self._piece(), 2 * self.outputs), torch.float32),
            "_correction": Layout((self.outputs,), torch.float32),
        }

    def pack(self, canonical: Packed) -> Packed:
        values, scale = self._values(canonical), self._by_piece(canonical["_scale"], self._piece())
        return {
            "": self._ops.npu_convert_weight_to_int4pack(values),
            "_scale": F.pad(scale[:, :, None], (0, 1)).flatten(1),
            "_correction": 8 * (values.unflatten(0, (len(scale), -1)).sum(1) * scale).sum(0),
        }

    def __call__(self, rows: Rows, tensors: Packed, counts: torch.Tensor) -> torch.Tensor:
        return self._multiply(
            rows.values, tensors[""], counts, scale=tensors["_scale"].view(torch.int64), bias=tensors["_correction"],
            per_token_scale=rows.scales, output_dtype=self._dtype,
        )  # fmt: skip


class Microscaled(PackedProduct):
    """Stored with K last, and passed as transposed views. Scales go in pairs.

    Gate and up come out in float32. Rounded twice, they would tip some of the next inputs across MX's wide gaps.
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

    def __call__(self, rows: Rows, tensors: Packed, counts: torch.Tensor) -> torch.Tensor:
        e8m0, e2m1 = self._ops.float8_e8m0fnu, self._ops.float4_e2m1fn_x2
        weight = tensors[""] if self._is_fp4 else tensors[""].view(torch.float8_e4m3fn)
        return self._multiply(
            rows.values, weight.mT, counts, scale=tensors["_scale"].transpose(1, 2), per_token_scale=rows.scales,
            scale_dtype=e8m0, per_token_scale_dtype=e8m0, output_dtype=self._dtype,
            **({"x_dtype": e2m1, "weight_dtype": e2m1} if self._is_fp4 else {}),
        )  # fmt: skip


def packed_product(spec: ExpertsSpec, name: str, npu: Npu) -> PackedProduct:
    """The int8 operator for int4 knows few group sizes. Others give the same rounded inputs to the 16-bit one."""
    assert spec.quantization is not None
    # That operator takes only counts, and so more than one slot.
    if (
        spec.quantization.name == "w4a8"
        and spec.num_local_experts > 1
        and (product := Int4ByInt8(spec, name, npu)).applies()
    ):
        return product
    kinds = {"w8a8-int8": Int8, "w4a16": Int4, "w4a8": Int4, "mxfp8": Microscaled, "w4a4-mxfp4": Microscaled}
    return kinds[spec.quantization.name](spec, name, npu)
