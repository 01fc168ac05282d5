"""Experts on torch_npu's operators: the layout of their weights, and how it is loaded."""

from collections.abc import Mapping

import torch

from moe_backends.backend import Batch, CanonicalExperts, Weights
from moe_backends.quantization.packing import Layout
from moe_backends.routes import LocalRoutes
from moe_backends.specs import ExpertsSpec
from moe_backends_ascend.chips import Npu
from moe_backends_ascend.gemm import GroupedGemm, UnscaledW8A8Gemm, W8A8Gemm, quantized_gemm
from moe_backends_ascend.pipeline import Pipeline

_MAX_FUSED_WIDTH = 10496


class DenseExperts(CanonicalExperts):
    """Implements `backend.Experts`."""

    def __init__(self, spec: ExpertsSpec, device: torch.device, npu: Npu) -> None:
        super().__init__(spec, device)
        self._pipeline = Pipeline(spec, npu, {name: GroupedGemm(spec, name, npu) for name in spec.matrices})

    def run(self, weights: Weights, batch: Batch, routes: LocalRoutes) -> torch.Tensor:
        return self._pipeline.run(weights, batch, routes)


class QuantizedExperts:
    """Implements `backend.Experts`."""

    def __init__(self, spec: ExpertsSpec, device: torch.device, npu: Npu) -> None:
        self._spec, self._device = spec, device
        self._gemms = {name: quantized_gemm(spec, name, npu) for name in spec.matrices}
        # One fused operator dequantizes, applies SwiGLU and quantizes again, if no other step comes in between.
        is_plain = spec.activation.name == "silu" and not (spec.bias or spec.weight_on_input)
        if isinstance(self._gemms["gate_up"], W8A8Gemm) and is_plain and spec.intermediate_size <= _MAX_FUSED_WIDTH:
            self._gemms["gate_up"] = UnscaledW8A8Gemm(spec, "gate_up", npu)
        self._pipeline = Pipeline(spec, npu, self._gemms)

    def allocate(self) -> Weights:
        layouts: dict[str, Layout] = {}
        for name, gemm in self._gemms.items():
            layouts |= {name + suffix: layout for suffix, layout in gemm.layouts().items()}
            if self._spec.bias:
                layouts[f"{name}_bias"] = Layout((gemm.outputs,), self._spec.dtype)
        return {
            name: torch.empty(self._spec.num_local_experts, *shape, dtype=dtype, device=self._device)
            for name, (shape, dtype) in layouts.items()
        }

    def load(self, weights: Weights, slot: int, expert: Mapping[str, torch.Tensor]) -> None:
        for name, gemm in self._gemms.items():
            given = {key.removeprefix(name): t.to(self._device) for key, t in expert.items() if key.startswith(name)}
            packed = dict(gemm.pack(given)) if "" in given else {}
            if "_bias" in given:
                packed["_bias"] = gemm.padded(given["_bias"][:, None], 1)[:, 0]
            for suffix, tensor in packed.items():
                weights[name + suffix][slot].copy_(tensor)

    def run(self, weights: Weights, batch: Batch, routes: LocalRoutes) -> torch.Tensor:
        return self._pipeline.run(weights, batch, routes)
