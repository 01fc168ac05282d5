"""The portable backend's entry point."""

from collections.abc import Sequence

import torch

from moe_backends.backend import Capabilities, Experts
from moe_backends.portable.experts import PortableExperts
from moe_backends.quantization.formats import FORMATS
from moe_backends.specs import ExpertsSpec

FEATURES = frozenset({
    "dtype=bfloat16", "dtype=float16", "dtype=float32",
    "activation=silu", "activation=gelu", "activation=gelu_tanh", "activation=relu2",
    "activation=swiglu_clamp_input", "activation=swiglu_clamp_output", "activation=swiglu_oai", "activation=situ",
    "bias", "weight_on_input", "borrowed", "interleaved", "lora",
    *(f"quantization={name}" for name in FORMATS), "zero_points", "static_activations", "group_index",
})  # fmt: skip


class PortableBackend:
    name = "portable"
    device_type: str | None = None
    priority = 0

    def probe(self, device: torch.device) -> Capabilities:
        return Capabilities(FEATURES, f"plain PyTorch {torch.__version__}")

    def refusals(self, spec: ExpertsSpec, device: torch.device) -> Sequence[str]:
        return ()

    def build(self, spec: ExpertsSpec, device: torch.device) -> Experts:
        return PortableExperts(spec, device)
