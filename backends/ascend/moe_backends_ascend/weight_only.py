"""The grouped GEMMs for `w8a16`, `w4a16` and `w4a8`. See `gemm.py`."""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F

from moe_backends.quantization.elements import ELEMENTS
from moe_backends.quantization.packing import Layout, Packed
from moe_backends_ascend.act_quant import GemmInput
from moe_backends_ascend.gemm import QuantizedGemm

_W4A8_GROUP, _W4A8_MAX_K = 256, 18432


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
        return {"": Layout((self._inputs, self.outputs // 8), torch.int32), "_offset": table} | self._scale_layouts(
            *table
        )

    def pack(self, canonical: Packed) -> Packed:
        scale = self._regroup(canonical["_scale"], self._op_group_size())
        offset = (
            -self._regroup(canonical["_zero"], self._op_group_size())
            if "_zero" in canonical
            else torch.zeros_like(scale)
        )
        return {"": self._encode(self._values(canonical)), "_scale": scale, "_offset": offset}

    def unpack(self, tensors: Packed) -> Packed:
        values = self.unpadded(self._decode(tensors[""]).T, self._matrix.depth)
        element = ELEMENTS[self._quantization.format.weights.element]
        canonical = {"": element.encode(values), "_scale": self._ungroup(tensors["_scale"])}
        return canonical | ({"_zero": -self._ungroup(tensors["_offset"])} if "_zero" in self.canonical else {})

    def __call__(self, rows: GemmInput, tensors: Packed, counts: torch.Tensor) -> torch.Tensor:
        x = rows.values if rows.scales is None else (rows.values * rows.scales[:, None]).to(self._dtype)
        tables = {f"antiquant{key}": tensors[key].to(self._dtype) for key in ("_scale", "_offset")}
        return self._multiply(x, tensors[""], counts, **tables, output_dtype=self._dtype)

    def _values(self, canonical: Packed) -> torch.Tensor:
        """Return the unpacked weights as int32 [K, N]."""
        values = ELEMENTS[self._quantization.format.weights.element].decode(canonical[""])[:, : self._matrix.depth]
        return self.padded(values, self._inputs).T.int().contiguous()

    def _encode(self, values: torch.Tensor) -> torch.Tensor:
        return self._ops.npu_convert_weight_to_int4pack(values)

    def _decode(self, stored: torch.Tensor) -> torch.Tensor:
        """Undo `_encode`. Flipping the top bit of a two's-complement nibble gives the canonical offset of 8."""
        return ELEMENTS["int4"].decode(stored.view(torch.uint8).bitwise_xor(0x88))

    def _ungroup(self, table: torch.Tensor) -> torch.Tensor:
        """Undo `_regroup`, by taking the first of the operator's groups within each canonical one."""
        groups, width = self.canonical["_scale"].shape[1], self._quantization.group_width(self._matrix.depth)
        step = max(1, width // (self._op_group_size() or width))
        return self.unpadded(table.view(-1, self.outputs)[::step].T, groups)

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
            "": self._encode(values),
            "_scale": F.pad(scale[:, :, None], (0, 1)).flatten(1),
            "_correction": 8 * (values.unflatten(0, (len(scale), -1)).sum(1) * scale).sum(0),
        }

    def unpack(self, tensors: Packed) -> Packed:
        return super().unpack({**tensors, "_scale": tensors["_scale"][:, ::2].contiguous()})

    def __call__(self, rows: GemmInput, tensors: Packed, counts: torch.Tensor) -> torch.Tensor:
        return self._multiply(
            rows.values, tensors[""], counts, scale=tensors["_scale"].view(torch.int64), bias=tensors["_correction"],
            per_token_scale=rows.scales, output_dtype=self._dtype,
        )  # fmt: skip


class W8A16Gemm(W4A16Gemm):
    """int8 weights with a scale for each channel, and 16-bit inputs. No chip has groups for int8 weights."""

    def layouts(self) -> Mapping[str, Layout]:
        return {**super().layouts(), "": Layout((self._inputs, self.outputs), torch.int8)}

    def _encode(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(torch.int8)

    def _decode(self, stored: torch.Tensor) -> torch.Tensor:
        return stored


class GroupedW8A16Gemm(W4A16Gemm):
    """int8 weights in groups, on the int4 operator. They take no more memory that way, but twice the multiplications.

    A value is 16 * high + low + 8, where both are int4. The two halves are stacked along K, and multiply two copies of
    the input. A small dense matmul by the mean input of each group adds the 8 and subtracts any zero point.
    """

    def layouts(self) -> Mapping[str, Layout]:
        groups, outputs = super().layouts()["_scale"].shape
        return {
            "": Layout((2 * self._inputs, outputs // 8), torch.int32),
            **self._scale_layouts((2 * groups, outputs), self._dtype),
            "_offset": Layout((2 * groups, outputs), self._dtype),
            "_correction": Layout((groups, outputs), self._dtype),
            **{key: layout for key, layout in self.canonical.items() if key == "_zero"},
        }

    def pack(self, canonical: Packed) -> Packed:
        plain = super().pack(canonical)
        scale = torch.cat([plain["_scale"], 16 * plain["_scale"]])
        correction = (8 + plain["_offset"]) * plain["_scale"] * (self._inputs // len(plain["_scale"]))
        return {**canonical, **plain, "_scale": scale, "_offset": torch.zeros_like(scale), "_correction": correction}

    def unpack(self, tensors: Packed) -> Packed:
        return {**super().unpack(tensors), **{key: tensor for key, tensor in tensors.items() if key == "_zero"}}

    def __call__(self, rows: GemmInput, tensors: Packed, counts: torch.Tensor) -> torch.Tensor:
        x, correction = rows.values, tensors["_correction"].to(self._dtype)
        means = x.unflatten(1, (correction.shape[1], -1)).mean(2, dtype=torch.float32).to(self._dtype)
        return super().__call__(GemmInput(x.repeat(1, 2)), tensors, counts) + self._multiply(means, correction, counts)

    def _encode(self, values: torch.Tensor) -> torch.Tensor:
        low = values & 15
        return super()._encode(torch.cat([low - 8, (values - low) // 16]))

    def _decode(self, stored: torch.Tensor) -> torch.Tensor:
        low, high = super()._decode(stored).chunk(2)
        return 16 * high + low + 8
