"""The base class of the backends that use these kernels. This module must import without Triton installed."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from moe_backends.backend import BackendError, Experts, TopK
from moe_backends.specs import ExpertsSpec, RouterSpec

if TYPE_CHECKING:
    from moe_backends.kernels.launch.platform import Platform

FEATURES = frozenset({
    "dtype=bfloat16", "dtype=float16", "dtype=float32",
    "activation=silu", "activation=gelu", "activation=gelu_tanh", "activation=relu2",
    "activation=swiglu_clamp_input", "activation=swiglu_clamp_output", "activation=swiglu_oai",
    "bias", "weight_on_input", "borrowed", "interleaved", "lora",
    "quantization=fp8-block", "quantization=w8a8-fp8", "quantization=w8a8-int8", "quantization=w8a16",
    "quantization=w4a16", "quantization=w4a8", "quantization=mxfp8", "quantization=mxfp4",
    "quantization=w4a4-mxfp4", "quantization=nvfp4", "quantization=w4a4-nvfp4",
    "zero_points", "static_activations", "group_index",
    "scoring=softmax", "scoring=sigmoid", "scoring=sqrt_softplus", "group_score=top2", "group_score=max",
    "renormalize", "scale", "selection_bias", "score_after_top_k", "force_balanced",
})  # fmt: skip


class TritonBackend:
    """A backend on the Triton kernels. A vendor's subclass adds `name`, `probe` and `platform`."""

    device_type: str | None = "cuda"  # a ROCm build of torch also calls its devices "cuda"
    priority = 10

    def refusals(self, spec: ExpertsSpec, device: torch.device) -> Sequence[str]:
        return ()

    def build(self, spec: ExpertsSpec, device: torch.device) -> Experts:
        from moe_backends.kernels.experts import TritonExperts

        return TritonExperts(spec, device, self.platform(device))

    def build_router(self, spec: RouterSpec, device: torch.device) -> TopK:
        from moe_backends.kernels.routing import TritonRouter

        return TritonRouter(spec, self.platform(device))

    def platform(self, device: torch.device) -> "Platform":
        raise NotImplementedError


def triton_version() -> str:
    """Return Triton's version, or raise `BackendError` if it is missing or too old."""
    try:
        import triton
    except ImportError as error:
        raise BackendError(f"Triton cannot be imported ({error}); it comes with torch's GPU builds") from error
    if tuple(map(int, re.findall(r"\d+", triton.__version__)[:2])) < (3, 6):
        raise BackendError(f"Triton {triton.__version__} is too old; the kernels need 3.6 or later")
    return triton.__version__
