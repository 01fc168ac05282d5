"""The one way through the experts, whatever their format: sort, two products, combine."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F

from moe_backends.backend import Batch, Weights
from moe_backends.chunks import in_chunks
from moe_backends.portable.activations import activate
from moe_backends.routes import LocalRoutes
from moe_backends.specs import ExpertsSpec
from moe_backends_ascend.chips import Npu
from moe_backends_ascend.products import Product, RawInt8, aligned
from moe_backends_ascend.rounding import Rounding, Rows
from moe_backends_ascend.sorting import Sorted


class SortedBatch(Batch):
    """Rows that came in the order of their slots, each with one route of weight 1.

    Attributes:
        counts: int64, the rows of each slot. The output for the rest may be left undefined.
    """

    counts: torch.Tensor


class Pipeline:
    def __init__(self, spec: ExpertsSpec, npu: Npu, products: Mapping[str, Product]) -> None:
        self._spec, self._npu, self._products, self._round = spec, npu, products, Rounding(spec, npu)
        self._padding = aligned(spec.hidden_size) - spec.hidden_size if spec.quantization else 0
        self._bytes_per_token = 4 * spec.top_k * (2 * spec.hidden_size + 3 * spec.intermediate_size)

    def run(self, weights: Weights, batch: Batch, routes: LocalRoutes) -> torch.Tensor:
        if isinstance(batch, SortedBatch) and len(batch.counts) == self._spec.num_local_experts:
            return self._unpadded(self._experts(weights, self._round(self._padded(batch.x)), batch.counts, None))
        return in_chunks(lambda *part: self._run_chunk(weights, *part), batch, routes, self._bytes_per_token)

    def _run_chunk(self, weights: Weights, batch: Batch, routes: LocalRoutes) -> torch.Tensor:
        order = Sorted(self._spec, self._npu, self._round, self._padded(batch.x), routes)
        rows = self._experts(weights, order.rows, order.counts, order.input_weights())
        return order.combine(self._unpadded(rows), batch.addend)

    def _experts(
        self, weights: Weights, rows: Rows, counts: torch.Tensor, factors: torch.Tensor | None
    ) -> torch.Tensor:
        spec, ops = self._spec, self._npu.ops
        slots = slot_of_each_row(counts, len(rows.values)).clamp(max=len(counts) - 1) if spec.bias else None

        def project(name: str, rows: Rows, factors: torch.Tensor | None) -> torch.Tensor:
            tensors = {key.removeprefix(name): tensor for key, tensor in weights.items() if key.startswith(name)}
            product = self._products[name](rows, tensors, counts)
            product = product if factors is None else product * factors
            return product if slots is None else product + tensors["_bias"][slots]

        projected = project("gate_up", rows, factors)
        if isinstance(self._products["gate_up"], RawInt8):
            rows = Rows(*ops.npu_dequant_swiglu_quant(
                projected, weight_scale=weights["gate_up_scale"], activation_scale=rows.scales, group_index=counts,
                activate_left=True, quant_mode=1,
            ))  # fmt: skip
        elif spec.activation.name == "silu" and not spec.interleaved:
            rows = self._round(ops.npu_swiglu(projected).to(spec.dtype))
        else:
            rows = self._round(activate(spec.activation, projected.float(), spec.interleaved).to(spec.dtype))
        return project("down", rows, None)

    def _padded(self, x: torch.Tensor) -> torch.Tensor:
        return F.pad(x, (0, self._padding)) if self._padding else x.contiguous()

    def _unpadded(self, rows: torch.Tensor) -> torch.Tensor:
        return rows[:, : self._spec.hidden_size].contiguous()


def slot_of_each_row(counts: torch.Tensor, rows: int) -> torch.Tensor:
    """int64 [rows], with the number of slots for those past the last."""
    return torch.searchsorted(counts.cumsum(0), torch.arange(rows, device=counts.device), right=True)
