"""The experts' forward pass, which is the same for every format: sort, two grouped GEMMs, combine."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F

from moe_backends.backend import Batch, Weights
from moe_backends.chunks import in_chunks
from moe_backends.portable.activations import activate
from moe_backends.routes import LocalRoutes
from moe_backends.specs import ExpertsSpec
from moe_backends_ascend.act_quant import ActQuant, GemmInput
from moe_backends_ascend.chips import Npu
from moe_backends_ascend.gemm import GroupedGemm, W8A8SwigluGemm, aligned, slot_of_each_row
from moe_backends_ascend.lora import LoraUpdate
from moe_backends_ascend.sort import SortedRoutes


class SortedBatch(Batch):
    """A batch whose rows are already sorted by slot, each with one route of weight 1. MC2's dispatch gives these.

    Attributes:
        counts: int64, the number of rows for each slot. The output for any further rows may be left undefined.
    """

    counts: torch.Tensor


class Pipeline:
    def __init__(self, spec: ExpertsSpec, npu: Npu, gemms: Mapping[str, GroupedGemm]) -> None:
        self._spec, self._npu, self._gemms, self._quantize = spec, npu, gemms, ActQuant(spec, npu)
        self._lora = {name: LoraUpdate(spec, name, npu) for name in spec.matrices}
        self._padding = aligned(spec.hidden_size) - spec.hidden_size if spec.quantization else 0
        self._bytes_per_token = 4 * spec.top_k * (2 * spec.hidden_size + 3 * spec.intermediate_size)

    def run(self, weights: Weights, batch: Batch, routes: LocalRoutes) -> torch.Tensor:
        if isinstance(batch, SortedBatch) and len(batch.counts) == self._spec.num_local_experts:
            rows = GemmInput(self._padded(batch.x))
            return self._unpadded(self._experts(weights, rows, batch.counts, None, batch.adapters)).to(batch.x.dtype)
        return in_chunks(lambda *part: self._run_chunk(weights, *part), batch, routes, self._bytes_per_token)

    def _run_chunk(self, weights: Weights, batch: Batch, routes: LocalRoutes) -> torch.Tensor:
        # Adapters read their input before it is quantized, so with them the sort must not quantize.
        act_quant = self._quantize if batch.adapters is None else None
        order = SortedRoutes(self._spec, self._npu, act_quant, self._padded(batch.x), routes)
        adapters = None if batch.adapters is None else order.by_row(batch.adapters[:, None].expand(routes.ids.shape))
        rows = self._experts(weights, order.rows, order.counts, order.input_weights(), adapters)
        return order.combine(self._unpadded(rows), batch.addend)

    def _experts(
        self,
        weights: Weights,
        rows: GemmInput,
        counts: torch.Tensor,
        factors: torch.Tensor | None,
        adapters: torch.Tensor | None,
    ) -> torch.Tensor:
        spec, first = self._spec, self._gemms["gate_up"]
        slots = slot_of_each_row(counts, len(rows.values)).clamp(max=len(counts) - 1) if spec.bias else None

        def quantized(rows: GemmInput) -> GemmInput:
            return self._quantize(rows.values) if rows.scales is None else rows

        def project(name: str, rows: GemmInput, factors: torch.Tensor | None) -> torch.Tensor:
            tensors = by_suffix(weights, name)
            product = self._gemms[name](quantized(rows), tensors, counts)
            if adapters is not None:
                update = self._lora[name](rows.values, tensors, counts, adapters, product.shape[1])
                product = product.float() + update
            product = product if factors is None else product * factors
            return product if slots is None else product + tensors["_bias"][slots]

        if isinstance(first, W8A8SwigluGemm) and adapters is None:
            return project("down", first.with_swiglu(quantized(rows), by_suffix(weights, "gate_up"), counts), None)
        projected = project("gate_up", rows, factors)
        if spec.activation.name == "silu" and not spec.interleaved:
            activated = self._npu.ops.npu_swiglu(projected)
        else:
            activated = activate(spec.activation, projected.float(), spec.interleaved)
        return project("down", GemmInput(activated.to(spec.dtype)), None)

    def _padded(self, x: torch.Tensor) -> torch.Tensor:
        return F.pad(x, (0, self._padding)) if self._padding else x.contiguous()

    def _unpadded(self, rows: torch.Tensor) -> torch.Tensor:
        return rows[:, : self._spec.hidden_size].contiguous()


def by_suffix(weights: Weights, name: str) -> dict[str, torch.Tensor]:
    return {key.removeprefix(name): tensor for key, tensor in weights.items() if key.startswith(name)}
