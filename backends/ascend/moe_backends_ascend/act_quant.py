"""Activation quantization, either by a separate operator or fused into the sort."""

from typing import NamedTuple

import torch

from moe_backends.specs import ExpertsSpec
from moe_backends_ascend.chips import Npu

_SORT_MODES = {None: -1, "int8": 1, "e4m3": 3, "e2m1": 9}


class GemmInput(NamedTuple):
    """Values [R, K] and their scales: float32 [R] for int8, or e8m0 [R, K / 64, 2] for MX."""

    values: torch.Tensor
    scales: torch.Tensor | None = None


class ActQuant:
    """Quantizes a GEMM's input as the spec's format requires.

    Attributes:
        sort_mode: The `quant_mode` that makes the sort operator apply the same quantization.
    """

    def __init__(self, spec: ExpertsSpec, npu: Npu) -> None:
        inputs = spec.quantization and spec.quantization.format.inputs
        self._ops, self._element = npu.ops, inputs.element if inputs else None
        self.sort_mode = _SORT_MODES[self._element]

    def __call__(self, rows: torch.Tensor) -> GemmInput:
        if self._element is None:
            return GemmInput(rows)
        if self._element == "int8":
            return GemmInput(*self._ops.npu_dynamic_quant(rows))
        dtype = torch.float8_e4m3fn if self._element == "e4m3" else self._ops.float4_e2m1fn_x2
        return GemmInput(*self._ops.npu_dynamic_mx_quant(rows, dst_type=dtype))

    def from_sort(self, values: torch.Tensor, scales: torch.Tensor) -> GemmInput:
        if self._element is None:
            return GemmInput(values)
        return GemmInput(values, scales if self._element == "int8" else scales.view(len(values), -1, 2))
