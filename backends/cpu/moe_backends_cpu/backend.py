"""The CPU backend's entry point."""

from collections.abc import Sequence

import torch

from moe_backends.backend import Capabilities, Experts, TopK
from moe_backends.specs import ExpertsSpec, RouterSpec
from moe_backends_cpu import interface
from moe_backends_cpu.experts import CpuExperts
from moe_backends_cpu.library import Library, best_library
from moe_backends_cpu.router import CpuRouter

_FORMATS = (
    "fp8-block", "w8a8-fp8", "w8a8-int8", "w8a16", "w4a16", "w4a8",
    "mxfp8", "mxfp4", "w4a4-mxfp4", "nvfp4", "w4a4-nvfp4",
)  # fmt: skip
FEATURES = frozenset({
    *(f"dtype={str(dtype).removeprefix('torch.')}" for dtype in interface.FLOATS),
    *(f"activation={name}" for name in interface.ACTIVATIONS),
    "bias", "weight_on_input", "borrowed", "interleaved", "lora",
    *(f"quantization={name}" for name in _FORMATS), "zero_points", "static_activations", "group_index",
    *(f"scoring={name}" for name in interface.SCORINGS), "group_score=top2", "group_score=max",
    "renormalize", "scale", "selection_bias", "score_after_top_k", "force_balanced",
})  # fmt: skip


class CpuBackend:
    """Runs `library`, or by default the best kernels for this processor, which the first `probe` compiles."""

    name = "cpu"
    device_type: str | None = "cpu"
    priority = 0  # among equals, it comes directly before the portable backend

    def __init__(self, library: Library | None = None) -> None:
        self._library = library

    @property
    def library(self) -> Library:
        return self._library or best_library()

    def probe(self, device: torch.device) -> Capabilities:
        return Capabilities(FEATURES, f"{torch.cpu.get_capabilities()['cpu_name']}, {self.library.description}")

    def refusals(self, spec: ExpertsSpec, device: torch.device) -> Sequence[str]:
        return ()

    def build(self, spec: ExpertsSpec, device: torch.device) -> Experts:
        return CpuExperts(spec, device, self.library)

    def build_router(self, spec: RouterSpec, device: torch.device) -> TopK:
        return CpuRouter(spec, self.library)
