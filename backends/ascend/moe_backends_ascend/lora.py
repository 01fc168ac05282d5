"""LoRA as two more grouped matmuls, by the A and the B of all adapters at once."""

import math

import torch
import torch.nn.functional as F

from moe_backends.backend import Weights
from moe_backends.specs import ExpertsSpec
from moe_backends_ascend.act_quant import GemmInput
from moe_backends_ascend.chips import Npu
from moe_backends_ascend.gemm import GroupedGemm


class LoraUpdate:
    """What the adapters add to one projection. `ExpertsSpec.adapter_tensors` defines it."""

    def __init__(self, spec: ExpertsSpec, name: str, npu: Npu) -> None:
        self._name, self._matrix, self._gemm = name, spec.matrices[name], GroupedGemm(spec, name, npu)

    def __call__(
        self, rows: torch.Tensor, tensors: Weights, counts: torch.Tensor, adapters: torch.Tensor, outputs: int
    ) -> torch.Tensor:
        """Return [R, outputs] for sorted `rows`, each with its adapter's id. Both may be padded, as the weights are."""
        (parts, width, depth), ids = self._matrix, adapters.view(-1, 1)
        is_owned = ids == tensors["_lora_owners"]
        dtype = torch.float32 if rows.dtype == torch.bfloat16 else rows.dtype  # bfloat16 would round too often
        shrunk = self._gemm(
            GemmInput(rows[:, :depth].to(dtype).contiguous()), {"": tensors["_lora_a"].to(dtype)}, counts
        )
        shrunk = (shrunk * tensors["_lora_scales"]).where(is_owned, 0)
        if self._name == "gate_up":
            shrunk = shrunk.where(is_owned.any(1, keepdim=True) | (ids == -1), math.nan)
        update = self._gemm(GemmInput(shrunk.to(dtype)), {"": tensors["_lora_b"].to(dtype)}, counts)
        padding = outputs // parts - width
        return F.pad(update.unflatten(1, (parts, width)), (0, padding)).flatten(1) if padding else update
