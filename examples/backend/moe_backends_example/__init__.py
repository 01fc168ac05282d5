"""__init__.py: the class that the entry point names."""

from collections.abc import Sequence

import torch

from moe_backends.backend import Capabilities, Experts, TopK
from moe_backends.specs import ExpertsSpec, RouterSpec
from moe_backends_example.backward import TrainableExperts
from moe_backends_example.int4 import Int4Experts
from moe_backends_example.router import SoftmaxTopK

FEATURES = frozenset({
    "dtype=bfloat16", "dtype=float32", "activation=silu", "borrowed",
    "quantization=w4a16",
    "scoring=softmax", "renormalize",
})  # fmt: skip


class ExampleBackend:
    name = "example"
    device_type: str | None = "cpu"
    priority = 5

    def probe(self, device: torch.device) -> Capabilities:
        return Capabilities(FEATURES, "an example")

    def refusals(self, spec: ExpertsSpec, device: torch.device) -> Sequence[str]:
        return [f"hidden_size={spec.hidden_size} is not a multiple of 8"] if spec.hidden_size % 8 else []

    def build(self, spec: ExpertsSpec, device: torch.device) -> Experts:
        return Int4Experts(spec, device) if spec.quantization else TrainableExperts(spec, device)

    def build_router(self, spec: RouterSpec, device: torch.device) -> TopK:
        return SoftmaxTopK(spec)
