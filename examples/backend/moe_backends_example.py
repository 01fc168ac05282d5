"""A complete backend: dense SwiGLU experts on a CPU, with the weights stored in its own (transposed) layout."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F

from moe_backends.backend import Batch, Capabilities, Weights
from moe_backends.routes import SKIP, LocalRoutes
from moe_backends.specs import ExpertsSpec


class ExampleBackend:
    name = "example"
    device_type: str | None = "cpu"
    priority = 5  # above the portable backend's 0

    def probe(self, device: torch.device) -> Capabilities:
        return Capabilities(frozenset({"dtype=bfloat16", "dtype=float32", "activation=silu"}), "an example")

    def refusals(self, spec: ExpertsSpec, device: torch.device) -> Sequence[str]:
        return [f"hidden_size={spec.hidden_size} is not a multiple of 8"] if spec.hidden_size % 8 else []

    def build(self, spec: ExpertsSpec, device: torch.device) -> "ExampleExperts":
        return ExampleExperts(spec, device)


class ExampleExperts:
    """All layers with the same spec share this object, so every expert's state must be in `weights`."""

    def __init__(self, spec: ExpertsSpec, device: torch.device) -> None:
        self.spec, self.device = spec, device

    def allocate(self) -> Weights:
        slots = self.spec.num_local_experts
        return {
            name: torch.empty(slots, *shape[::-1], dtype=dtype, device=self.device)
            for name, (shape, dtype) in self.spec.tensors.items()
        }

    def load(self, weights: Weights, slot: int, expert: Mapping[str, torch.Tensor]) -> None:
        for name, matrix in expert.items():
            weights[name][slot].copy_(matrix.T)

    def run(self, weights: Weights, batch: Batch, routes: LocalRoutes) -> torch.Tensor:
        x, slots = batch.x.float(), self.spec.num_local_experts
        total = torch.zeros_like(x) if batch.addend is None else batch.addend.to(torch.float32, copy=True)
        for slot in range(slots):
            tokens, picks = torch.where(routes.ids == slot)
            gate, up = (x[tokens] @ weights["gate_up"][slot].float()).chunk(2, 1)
            rows = (F.silu(gate) * up) @ weights["down"][slot].float()
            total.index_add_(0, tokens, rows * routes.weights[tokens, picks, None])
        has_invalid_id = ((routes.ids < SKIP) | (routes.ids >= slots)).any(1, keepdim=True)
        return total.masked_fill(has_invalid_id, torch.nan).to(self.spec.dtype)
