"""Rounding a product's input, by an operator of its own or as a step of the sort."""

from typing import NamedTuple

import torch

from moe_backends.specs import ExpertsSpec
from moe_backends_ascend.chips import Npu

_SORT_MODES = {None: -1, "int8": 1, "e4m3": 3, "e2m1": 9}


class Rows(NamedTuple):
    """[R, K] values, with float32 scales [R] for int8, or e8m0 ones [R, K / 64, 2] for MX."""

    values: torch.Tensor
    scales: torch.Tensor | None = None


class Rounding:
    """Attributes:
    sort_mode: The `quant_mode` with which the sort does the same.
    """

    def __init__(self, spec: ExpertsSpec, npu: Npu) -> None:
        grid = spec.quantization and spec.quantization.format.inputs
        self._ops, self._element = npu.ops, grid.element if grid else None
        self.sort_mode = _SORT_MODES[self._element]

    def __call__(self, rows: torch.Tensor) -> Rows:
        if self._element is None:
            return Rows(rows)
        if self._element == "int8":
            return Rows(*self._ops.npu_dynamic_quant(rows))
        dtype = torch.float8_e4m3fn if self._element == "e4m3" else self._ops.float4_e2m1fn_x2
        return Rows(*self._ops.npu_dynamic_mx_quant(rows, dst_type=dtype))

    def from_sort(self, values: torch.Tensor, scales: torch.Tensor) -> Rows:
        if self._element is None:
            return Rows(values)
        return Rows(values, scales if self._element == "int8" else scales.view(len(values), -1, 2))
