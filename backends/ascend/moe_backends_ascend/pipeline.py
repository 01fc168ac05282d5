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
from moe_backends_ascend.gemm import GroupedGemm, UnscaledW8A8Gemm, aligned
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
        self._padding = aligned(spec.hidden_size) - spec.hidden_size if spec.quantization else 0
        self._bytes_per_token = 4 * spec.top_k * (2 * spec.hidden_size + 3 * spec.intermediate_size)

    def run(self, weights: Weights, batch: Batch, routes: LocalRoutes) -> torch.Tensor:
        if isinstance(batch, SortedBatch) and len(batch.counts) == self._spec.num_local_experts:
            return self._unpadded(self._experts(weights, self._quantize(self._padded(batch.x)), batch.counts, None))
        return in_chunks(lambda *part: self._run_chunk(weights, *part), batch, routes, self._bytes_per_token)

    def _run_chunk(self, weights: Weights, batch: Batch, routes: LocalRoutes) -> torch.Tensor:
        order = SortedRoutes(self._spec, self._npu, self._quantize, self._padded(batch.x), routes)
        rows = self._experts(weights, order.rows, order.counts, order.input_weights())
        return order.combine(self._unpadded(rows), batch.addend)

    def _experts(
        self, weights: Weights, rows: GemmInput, counts: torch.Tensor, factors: torch.Tensor | None
    ) -> torch.Tensor:
        spec, ops = self._spec, self._npu.ops
        slots = slot_of_each_row(counts, len(rows.values)).clamp(max=len(counts) - 1) if spec.bias else None

        def project(name: str, rows: GemmInput, factors: torch.Tensor | None) -> torch.Tensor:
            tensors = {key.removeprefix(name): tensor for key, tensor in weights.items() if key.startswith(name)}
            product = self._gemms[name](rows, tensors, counts)
            product = product if factors is None else product * factors
            return product if slots is None else product + tensors["_bias"][slots]

        projected = project("gate_up", rows, factors)
        if isinstance(self._gemms["gate_up"], UnscaledW8A8Gemm):
            rows = GemmInput(*ops.npu_dequant_swiglu_quant(
                projected, weight_scale=weights["gate_up_scale"], activation_scale=rows.scales, group_index=counts,
                activate_left=True, quant_mode=1,
            ))  # fmt: skip
        elif spec.activation.name == "silu" and not spec.interleaved:
            rows = self._quantize(ops.npu_swiglu(projected).to(spec.dtype))
        else:
            rows = self._quantize(activate(spec.activation, projected.float(), spec.interleaved).to(spec.dtype))
        return project("down", rows, None)

    def _padded(self, x: torch.Tensor) -> torch.Tensor:
        return F.pad(x, (0, self._padding)) if self._padding else x.contiguous()

    def _unpadded(self, rows: torch.Tensor) -> torch.Tensor:
        return rows[:, : self._spec.hidden_size].contiguous()


def slot_of_each_row(counts: torch.Tensor, rows: int) -> torch.Tensor:
    """Return each sorted row's slot as int64 [rows]. Rows beyond the sum of `counts` get `len(counts)`."""
    return torch.searchsorted(counts.cumsum(0), torch.arange(rows, device=counts.device), right=True)
