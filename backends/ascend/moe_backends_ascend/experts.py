"""Experts on torch_npu's operators: the layout of their weights, and how it is written and read back."""

from collections.abc import Mapping

import torch

from moe_backends.backend import Batch, CanonicalExperts, Weights
from moe_backends.quantization.packing import Layout
from moe_backends.routes import LocalRoutes
from moe_backends.specs import ExpertsSpec
from moe_backends_ascend.chips import Npu
from moe_backends_ascend.gemm import NZ, GroupedGemm, MxGemm, QuantizedGemm, W8A8Gemm, W8A8SwigluGemm
from moe_backends_ascend.pipeline import Pipeline, by_suffix
from moe_backends_ascend.weight_only import GroupedW8A16Gemm, W4A8Gemm, W4A16Gemm, W8A16Gemm

_MAX_FUSED_WIDTH = 10496


class DenseExperts(CanonicalExperts):
    """Implements `backend.Experts`."""

    def __init__(self, spec: ExpertsSpec, device: torch.device, npu: Npu) -> None:
        super().__init__(spec, device)
        self._pipeline = Pipeline(spec, npu, {name: GroupedGemm(spec, name, npu) for name in spec.matrices})

    def run(self, weights: Weights, batch: Batch, routes: LocalRoutes) -> torch.Tensor:
        return self._pipeline.run(weights, batch, routes)


class QuantizedExperts:
    """Implements `backend.ReadableExperts` and `backend.UpgradingExperts`. `uses_nz` is for `w8a8-int8` only."""

    def __init__(self, spec: ExpertsSpec, device: torch.device, npu: Npu, uses_nz: bool = False) -> None:
        self._spec, self._device, self._npu, self._uses_nz = spec, device, npu, uses_nz
        self._gemms = {name: _gemm_for(spec, name, npu) for name in spec.matrices}
        self._pipeline = Pipeline(spec, npu, self._gemms)

    def allocate(self) -> Weights:
        weights = {
            name: torch.empty(self._spec.num_local_experts, *shape, dtype=dtype, device=self._device)
            for name, (shape, dtype) in self._layouts(self._gemms).items()
        }
        for name in self._gemms if self._uses_nz else ():
            self._npu.ops.npu.config.allow_internal_format = True
            weights[name] = self._npu.ops.npu_format_cast(weights[name], NZ)
        return weights

    def load(self, weights: Weights, slot: int, expert: Mapping[str, torch.Tensor]) -> None:
        for name, gemm in self._gemms.items():
            given = {suffix: tensor.to(self._device) for suffix, tensor in by_suffix(expert, name).items()}
            packed = dict(gemm.pack(given)) if "" in given else {}
            if "" in given and f"{name}_exact" in weights:
                packed["_exact"] = given["_scale"]
            if "_bias" in given:
                packed["_bias"] = gemm.padded(given["_bias"][:, None], 1)[:, 0]
            for suffix, tensor in packed.items():
                weights[name + suffix][slot].copy_(tensor)

    def read(self, weights: Weights, slot: int) -> dict[str, torch.Tensor]:
        return _read(self._gemms, weights, slot)

    def upgrade(self, saved: Weights) -> Weights | None:
        """Release 0.1.0 saved the operators' layout. It kept no exact scales, and also ran W4A8 on the A5."""
        gemms = {
            name: W4A8Gemm(self._spec, name, self._npu) if _is_w4a8(self._spec, name, saved) else gemm
            for name, gemm in self._gemms.items()
        }
        count = self._spec.num_local_experts
        old = {
            name: ((count, *shape), dtype)
            for name, (shape, dtype) in self._layouts(gemms).items()
            if not name.endswith("_exact")
        }
        if {name: (tensor.shape, tensor.dtype) for name, tensor in saved.items()} != old:
            return None
        slots = [_read(gemms, saved, slot) for slot in range(count)]
        return {name: torch.stack([slot[name] for slot in slots]) for name in slots[0]}

    def run(self, weights: Weights, batch: Batch, routes: LocalRoutes) -> torch.Tensor:
        return self._pipeline.run(weights, batch, routes)

    def _layouts(self, gemms: Mapping[str, QuantizedGemm]) -> dict[str, Layout]:
        layouts: dict[str, Layout] = {}
        for name, gemm in gemms.items():
            layouts |= {name + suffix: layout for suffix, layout in gemm.layouts().items()}
            if self._spec.bias:
                layouts[f"{name}_bias"] = Layout((gemm.outputs,), self._spec.dtype)
        return layouts


def _read(gemms: Mapping[str, QuantizedGemm], weights: Weights, slot: int) -> dict[str, torch.Tensor]:
    expert: dict[str, torch.Tensor] = {}
    for name, gemm in gemms.items():
        own = {suffix: tensor[slot] for suffix, tensor in by_suffix(weights, name).items() if "_lora_" not in suffix}
        unpacked = {**gemm.unpack(own), **({"_scale": own["_exact"]} if "_exact" in own else {})}
        expert |= {name + suffix: unpacked[suffix].to(dtype) for suffix, (_, dtype) in gemm.canonical.items()}
        if "_bias" in own:
            expert[f"{name}_bias"] = gemm.unpadded(own["_bias"][:, None], 1)[:, 0]
    return expert


def _is_w4a8(spec: ExpertsSpec, name: str, saved: Weights) -> bool:
    return spec.quantization is not None and spec.quantization.name == "w4a8" and f"{name}_correction" in saved


def _gemm_for(spec: ExpertsSpec, name: str, npu: Npu) -> QuantizedGemm:
    assert spec.quantization is not None
    match spec.quantization.name:
        case "w8a8-int8":
            is_plain = spec.activation.name == "silu" and not (spec.bias or spec.weight_on_input)
            fuses = name == "gate_up" and is_plain and spec.intermediate_size <= _MAX_FUSED_WIDTH
            return (W8A8SwigluGemm if fuses else W8A8Gemm)(spec, name, npu)
        case "w8a16":
            return (W8A16Gemm if spec.quantization.group_size == "channel" else GroupedW8A16Gemm)(spec, name, npu)
        # The W4A8 operator takes few group sizes, and only counts, for which it needs more than one slot. Otherwise
        # the inputs are still quantized, but use the W4A16 operator.
        case "w4a8" if npu.chip.has_w4a8 and spec.num_local_experts > 1 and W4A8Gemm(spec, name, npu).is_supported():
            return W4A8Gemm(spec, name, npu)
        case "w4a16" | "w4a8":
            return W4A16Gemm(spec, name, npu)
        case _:
            return MxGemm(spec, name, npu)
