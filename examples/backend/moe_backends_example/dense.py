"""dense.py: SwiGLU experts whose weights stay in the canonical layout."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from moe_backends.backend import Batch, CanonicalExperts, Weights
from moe_backends.routes import SKIP, LocalRoutes
from moe_backends.specs import ExpertsSpec

Matrices = Callable[[str, int], torch.Tensor]  # from a matrix's name and a slot to float32 [inputs, outputs]


def weighted_sum(spec: ExpertsSpec, matrix: Matrices, batch: Batch, routes: LocalRoutes) -> torch.Tensor:
    x, slots = batch.x.float(), spec.num_local_experts
    total = torch.zeros_like(x) if batch.addend is None else batch.addend.float()
    for slot in range(slots):
        tokens, picks = torch.where(routes.ids == slot)
        gate, up = (x[tokens] @ matrix("gate_up", slot)).chunk(2, 1)
        rows = (F.silu(gate) * up) @ matrix("down", slot)
        total = total.index_add(0, tokens, rows * routes.weights[tokens, picks, None])
    has_invalid_id = ((routes.ids < SKIP) | (routes.ids >= slots)).any(1, keepdim=True)
    return total.masked_fill(has_invalid_id, torch.nan).to(spec.dtype).contiguous()


class DenseExperts(CanonicalExperts):
    def run(self, weights: Weights, batch: Batch, routes: LocalRoutes) -> torch.Tensor:
        return weighted_sum(self.spec, lambda name, slot: weights[name][slot].float().T, batch, routes)
