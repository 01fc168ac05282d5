"""The grouped GEMM for each format, and the weight layout that it reads.

A GEMM object serves one of an expert's two matrices, with N outputs and K inputs. Its tensors are named by suffix, as
in `quantization/packing.py`. `weight_only.py` has the formats whose integer weights have 16-bit inputs or groups.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F

from moe_backends.quantization.packing import Layout, Packed, layouts
from moe_backends.specs import ExpertsSpec
from moe_backends_ascend.act_quant import GemmInput
from moe_backends_ascend.chips import Npu

NZ = 29  # torch_npu's number for the tiled FRACTAL_NZ format
_MAX_NZ_OUTPUTS = 10240


def aligned(size: int) -> int:
    """Round up to a multiple of 64. Quantized matrices are zero-padded to that, which satisfies every operator."""
    return -(-size // 64) * 64


def slot_of_each_row(counts: torch.Tensor, rows: int) -> torch.Tensor:
    """Return each sorted row's slot as int64 [rows]. Rows beyond the sum of `counts` get `len(counts)`."""
    return torch.searchsorted(counts.cumsum(0), torch.arange(rows, device=counts.device), right=True)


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
        self.canonical = layouts(spec.quantization, matrix)

    def layouts(self) -> Mapping[str, Layout]:
        raise NotImplementedError

    def pack(self, canonical: Packed) -> Packed:
        """Return one expert's matrix in the form of `layouts`. Float tensors may still need a cast."""
        raise NotImplementedError

    def unpack(self, tensors: Packed) -> Packed:
        """Undo `pack`. Scales and zero points may still need a cast."""
        raise NotImplementedError

    def _scale_layouts(self, shape: tuple[int, ...], dtype: torch.dtype) -> dict[str, Layout]:
        """Return the operator's scales. If they are rounded, a copy of the canonical ones is kept to be read back."""
        exact = self.canonical["_scale"]
        return {"_scale": Layout(shape, dtype)} | ({} if dtype in (exact.dtype, torch.float32) else {"_exact": exact})

    def unpadded(self, tensor: torch.Tensor, columns: int) -> torch.Tensor:
        return tensor.unflatten(0, (self._matrix.parts, -1))[:, : self._matrix.width, :columns].flatten(0, 1)

    def padded(self, tensor: torch.Tensor, columns: int) -> torch.Tensor:
        """Zero-pad a tensor with one row per output to [N, columns]. Gate and up are padded separately."""
        parts, width = self._matrix.parts, self._matrix.width
        padding = 0, columns - tensor.shape[1], 0, aligned(width) - width
        return F.pad(tensor.unflatten(0, (parts, width)), padding).flatten(0, 1)


class W8A8Gemm(QuantizedGemm):
    """int8 weights and inputs. The weights may be NZ."""

    def layouts(self) -> Mapping[str, Layout]:
        return {
            "": Layout((self._inputs, self.outputs), torch.int8),
            **self._scale_layouts((self.outputs,), self._scale_dtype()),
        }

    def _scale_dtype(self) -> torch.dtype:
        """Before the A5, bfloat16 output requires a bfloat16 scale."""
        return torch.bfloat16 if self._dtype == torch.bfloat16 and not self._chip.mixes_dtypes else torch.float32

    def pack(self, canonical: Packed) -> Packed:
        return {"": self.padded(canonical[""], self._inputs).T, "_scale": self.padded(canonical["_scale"], 1)[:, 0]}

    def unpack(self, tensors: Packed) -> Packed:
        return {
            "": self.unpadded(tensors[""].T, self._matrix.depth),
            "_scale": self.unpadded(tensors["_scale"][:, None], 1),
        }

    def __call__(self, rows: GemmInput, tensors: Packed, counts: torch.Tensor) -> torch.Tensor:
        scales = {"scale": tensors["_scale"].to(self._scale_dtype()), "per_token_scale": rows.scales}
        return self._multiply(rows.values, tensors[""], counts, **scales, output_dtype=self._dtype)


class W8A8SwigluGemm(W8A8Gemm):
    """The gate_up of `w8a8-int8` with plain SwiGLU, for which fused operators also quantize the input of down."""

    def _scale_dtype(self) -> torch.dtype:
        return torch.float32

    def __call__(self, rows: GemmInput, tensors: Packed, counts: torch.Tensor) -> torch.Tensor:
        """Return the product in float32, for a call that has to add adapters before the activation."""
        assert rows.scales is not None
        sums = self._multiply(rows.values, tensors[""], counts, output_dtype=torch.int32)
        slots = slot_of_each_row(counts, len(sums)).clamp(max=len(counts) - 1)
        return sums * tensors["_scale"][slots] * rows.scales[:, None]

    def with_swiglu(self, rows: GemmInput, tensors: Packed, counts: torch.Tensor) -> GemmInput:
        weight, scale, ops = tensors[""], tensors["_scale"], self._ops
        if self.outputs <= _MAX_NZ_OUTPUTS and ops.get_npu_format(weight) == NZ:
            return GemmInput(*ops.npu_grouped_matmul_swiglu_quant_v2(
                rows.values, [weight], [scale], rows.scales, counts, group_list_type=int(len(counts) > 1)
            ))  # fmt: skip
        return GemmInput(*ops.npu_dequant_swiglu_quant(
            self._multiply(rows.values, weight, counts, output_dtype=torch.int32),
            weight_scale=scale, activation_scale=rows.scales, group_index=counts, activate_left=True, quant_mode=1,
        ))  # fmt: skip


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

    def unpack(self, tensors: Packed) -> Packed:
        return {key: self.unpadded(tensors[key].flatten(1), shape[1]) for key, (shape, _) in self.canonical.items()}

    def __call__(self, rows: GemmInput, tensors: Packed, counts: torch.Tensor) -> torch.Tensor:
        e8m0, e2m1 = self._ops.float8_e8m0fnu, self._ops.float4_e2m1fn_x2
        weight = tensors[""] if self._is_fp4 else tensors[""].view(torch.float8_e4m3fn)
        return self._multiply(
            rows.values, weight.mT, counts, scale=tensors["_scale"].transpose(1, 2), per_token_scale=rows.scales,
            scale_dtype=e8m0, per_token_scale_dtype=e8m0, output_dtype=self._dtype,
            **({"x_dtype": e2m1, "weight_dtype": e2m1} if self._is_fp4 else {}),
        )  # fmt: skip
