"""A third party's backend, written against release 0.1.0 with every optional hook. Never edit this file."""

from collections import Counter
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F

from moe_backends import backend
from moe_backends.backend import Addend, BackendError, Batch, CanonicalExperts, Capabilities, Routing, Weights
from moe_backends.quantization.formats import Grid
from moe_backends.routes import SKIP, LocalRoutes, LogicalRoutes
from moe_backends.specs import ExpertsSpec, RouterSpec

CALLS = Counter()
"""How often each hook ran, since the layer would give the right output without calling the optional ones."""
LIVE_SHARES = []
"""The `live_share` of each spec that experts were built for."""

FEATURES = frozenset({
    "dtype=float32", "activation=silu", "bias", "lora", "quantization=w8a16",
    "scoring=softmax", "renormalize", "selection_bias",
})  # fmt: skip


class OutsideBackend:
    name = "outside"
    device_type = "cpu"
    priority = 5

    def probe(self, device: torch.device) -> Capabilities:
        return Capabilities(features=FEATURES, summary="a plugin for release 0.1.0")

    def refusals(self, spec: ExpertsSpec, device: torch.device) -> Sequence[str]:
        reasons = ["hidden_size must be even"] if spec.hidden_size % 2 else []
        if spec.quantization and spec.quantization.format.weights != Grid("int8", 128):
            reasons.append("only int8 weights are supported")
        return reasons

    def build(self, spec: ExpertsSpec, device: torch.device) -> backend.Experts:
        LIVE_SHARES.append(spec.live_share)
        return OutsideExperts(spec, device)

    def build_router(self, spec: RouterSpec, device: torch.device) -> backend.Router:
        return SoftmaxRouter(spec)


class AbsentBackend(OutsideBackend):
    """A backend for a kind of device that no test machine has."""

    name = "absent"
    device_type = "xla"

    def probe(self, device: torch.device) -> Capabilities:
        raise BackendError(self.diagnose())

    def diagnose(self) -> str:
        return "install the outside driver"


class SoftmaxRouter(backend.Router):
    def __init__(self, spec: RouterSpec) -> None:
        assert spec.features <= FEATURES
        self.spec = spec

    def __call__(self, logits: torch.Tensor, bias: torch.Tensor | None) -> LogicalRoutes:
        CALLS["route"] += 1
        assert logits.shape[1] == self.spec.num_columns >= self.spec.num_logical_experts
        scores = logits.float().softmax(1)
        ids = (scores if bias is None else scores + bias).topk(self.spec.top_k).indices
        weights = scores.gather(1, ids)
        return LogicalRoutes(ids, weights / weights.sum(1, True) if self.spec.rule.renormalize else weights)


class OutsideExperts(CanonicalExperts):
    def load(self, weights: Weights, slot: int, expert: Mapping[str, torch.Tensor]) -> None:
        for name, tensor in expert.items():
            assert tensor.shape == self.spec.tensors[name].shape
        super().load(weights, slot, expert)

    def run(self, weights: Weights, batch: Batch, routes: LocalRoutes) -> torch.Tensor:
        CALLS["run"] += 1
        total = torch.zeros_like(batch.x) if batch.addend is None else batch.addend.clone()
        for slot in range(self.spec.num_local_experts):
            tokens, picks = torch.where(routes.ids == slot)
            adapters = None if batch.adapters is None else batch.adapters[tokens]
            projected = self._project(weights, "gate_up", slot, batch.x[tokens], adapters)
            gate, up = projected.chunk(self.spec.activation.parts, 1)
            rows = self._project(weights, "down", slot, F.silu(gate) * up, adapters)
            total.index_add_(0, tokens, rows * routes.weights[tokens, picks, None])
        is_stray = ((routes.ids < SKIP) | (routes.ids >= self.spec.num_local_experts)).any(1, keepdim=True)
        return total.masked_fill(is_stray, torch.nan).to(self.spec.dtype)

    def fuse(self, spec: RouterSpec) -> backend.RouteAndRun:
        return FusedStep(self, SoftmaxRouter(spec))

    def _project(self, weights, name, slot, rows, adapters):
        spec, matrix = self.spec, weights[name][slot].float()
        if spec.quantization:
            depth = spec.matrices[name].depth
            scales = weights[f"{name}_scale"][slot].float()
            matrix = matrix * scales.repeat_interleave(spec.quantization.group_width(depth), 1)[:, :depth]
        output = F.linear(rows, matrix, weights[f"{name}_bias"][slot] if spec.bias else None)
        if spec.adapter_rank:
            a, b, owners, scales = (weights[f"{name}_lora_{part}"] for part in ("a", "b", "owners", "scales"))
            assert a.shape == spec.adapter_tensors[f"{name}_lora_a"].shape
            assert len(owners) == spec.adapter_columns(name)
            is_owned = (owners == adapters[:, None]) & (adapters[:, None] >= 0)
            output = output + F.linear((F.linear(rows, a[slot]) * scales).where(is_owned, 0), b[slot])
        return output


class FusedStep:
    def __init__(self, experts: OutsideExperts, router: backend.Router) -> None:
        self.experts, self.router = experts, router

    def __call__(self, weights: Weights, batch: Batch, routing: Routing) -> torch.Tensor:
        CALLS["fused"] += 1
        routes = self.router(routing.logits, routing.bias)
        routing.load.index_add_(0, routes.ids.flatten(), torch.ones_like(routes.ids).flatten())
        return self.experts.run(weights, batch, LocalRoutes(routing.slots[routes.ids], routes.weights))

    def overlaps(self, x: torch.Tensor) -> bool:
        return len(x) <= 4

    def run_beside(self, addend: Addend, weights: Weights, batch: Batch, routing: Routing) -> torch.Tensor:
        CALLS["run_beside"] += 1
        assert batch.addend is None
        return self(weights, batch._replace(addend=addend(batch.x)), routing)
