"""The CUDA backend's entry point. It loads without Triton, which only a CUDA device needs."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from moe_backends.backend import BackendError, Capabilities, Experts, Router
from moe_backends.specs import ExpertsSpec, RouterSpec
from moe_backends_cuda.card import find_card

if TYPE_CHECKING:
    from moe_backends.kernels.platform import Platform

FEATURES = frozenset({
    "dtype=bfloat16", "dtype=float16", "dtype=float32",
    "activation=silu", "activation=gelu", "activation=gelu_tanh", "activation=relu2",
    "activation=swiglu_clamp_input", "activation=swiglu_clamp_output", "activation=swiglu_oai",
    "bias", "weight_on_input", "borrowed", "interleaved",
    "quantization=fp8-block", "quantization=w8a8-fp8", "quantization=w8a8-int8", "quantization=w8a16",
    "quantization=w4a16", "quantization=w4a8", "quantization=mxfp8", "quantization=mxfp4",
    "quantization=w4a4-mxfp4", "quantization=nvfp4", "zero_points", "static_activations", "group_index",
    "scoring=softmax", "scoring=sigmoid", "scoring=sqrt_softplus", "group_score=top2", "group_score=max",
    "renormalize", "scale", "selection_bias", "score_after_top_k", "force_balanced",
})  # fmt: skip


class CudaBackend:
    name = "cuda"
    device_type: str | None = "cuda"
    priority = 10

    def probe(self, device: torch.device) -> Capabilities:
        if torch.version.cuda is None:  # a ROCm build calls its devices "cuda" too
            raise BackendError(f"torch {torch.__version__} is not built for NVIDIA GPUs")
        triton_version = _triton_version()
        card = find_card(device)
        major, minor = card.capability
        if major < 8:
            raise BackendError(f"{card.name} has compute capability {major}.{minor}; the kernels need 8.0 or later")
        return Capabilities(FEATURES, f"Triton {triton_version} kernels on {card.name} (sm_{major}{minor})")

    def refusals(self, spec: ExpertsSpec, device: torch.device) -> Sequence[str]:
        return ()

    def build(self, spec: ExpertsSpec, device: torch.device) -> Experts:
        from moe_backends.kernels.experts import TritonExperts

        return TritonExperts(spec, device, self.platform(device))

    def build_router(self, spec: RouterSpec, device: torch.device) -> Router:
        from moe_backends.kernels.routing import TritonRouter

        return TritonRouter(spec, self.platform(device))

    def platform(self, device: torch.device) -> "Platform":
        from moe_backends_cuda.platform import CudaPlatform

        return CudaPlatform(find_card(device))


def _triton_version() -> str:
    try:
        import triton
    except ImportError as error:
        raise BackendError(f"Triton cannot be imported ({error}); it comes with torch's CUDA builds") from error
    if tuple(map(int, re.findall(r"\d+", triton.__version__)[:2])) < (3, 6):
        raise BackendError(f"Triton {triton.__version__} is too old; the kernels need 3.6 or later")
    return triton.__version__
