"""Experts on torch_npu's operators: what they hold, and how it is loaded."""

from collections.abc import Mapping

import torch

from moe_backends.backend import Batch, CanonicalExperts, Weights
from moe_backends.quantization.packing import Layout
from moe_backends.routes import LocalRoutes
from moe_backends.specs import ExpertsSpec
from moe_backends_ascend.chips import Npu
from moe_backends_ascend.pipeline import Pipeline
from moe_backends_ascend.products import Int8, Product, RawInt8, packed_product

_WIDEST_FUSED = 10496


class DenseExperts(CanonicalExperts):
    """Implements `backend.Experts`."""

    def __init__(self, spec: ExpertsSpec, device: torch.device, npu: Npu) -> None:
        super().__init__(spec, device)
        self._pipeline = Pipeline(spec, npu, {name: Product(spec, name, npu) for name in spec.matrices})

    def run(self, weights: Weights, batch: Batch, routes: LocalRoutes) -> torch.Tensor:
        return self._pipeline.run(weights, batch, routes)


class QuantizedExperts:
    """Implements `backend.Experts`."""

    def __init__(self, spec: ExpertsSpec, device: torch.device, npu: Npu) -> None:
        self._spec, self._device = spec, device
        self._products = {name: packed_product(spec, name, npu) for name in spec.matrices}
        # One operator scales, activates and rounds again, if nothing else comes between.
        is_plain = spec.activation.name == "silu" and not (spec.bias or spec.weight_on_input)
        if isinstance(self._products["gate_up"], Int8) and is_plain and spec.intermediate_size <= _WIDEST_FUSED:
            self._products["gate_up"] = RawInt8(spec, "gate_up", npu)
        self._pipeline = Pipeline(spec, npu, self._products)

    def allocate(self) -> Weights:
        layouts: dict[str, Layout] = {}
        for name, product in self._products.items():
            layouts |= {name + suffix: layout for suffix, layout in product.layouts().items()}
            if self._spec.bias:
                layouts[f"{name}_bias"] = Layout((product.outputs,), self._spec.dtype)
        return {
            name: torch.empty(self._spec.num_local_experts, *shape, dtype=dtype, device=self._device)
            for name, (shape, dtype) in layouts.items()
        }

    def load(self, weights: Weights, slot: int, expert: Mapping[str, torch.Tensor]) -> None:
        for name, product in self._products.items():
            given = {key.removeprefix(name): t.to(self._device) for key, t in expert.items() if key.startswith(name)}
            packed = dict(product.pack(given)) if "" in given else {}
            if "_bias" in given:
                packed["_bias"] = product.padded(given["_bias"][:, None], 1)[:, 0]
            for suffix, tensor in packed.items():
                weights[name + suffix][slot].copy_(tensor)

    def run(self, weights: Weights, batch: Batch, routes: LocalRoutes) -> torch.Tensor:
        return self._pipeline.run(weights, batch, routes)
