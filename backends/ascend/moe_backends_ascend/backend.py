"""The Ascend backend's entry point. It can be imported without torch_npu, which is loaded only for an NPU."""

import functools
from collections.abc import Sequence

import torch

from moe_backends.backend import Capabilities, Experts, TopK
from moe_backends.portable import router as portable_router
from moe_backends.specs import ExpertsSpec, RouterSpec
from moe_backends_ascend import machine
from moe_backends_ascend.chips import Npu
from moe_backends_ascend.experts import DenseExperts, QuantizedExperts
from moe_backends_ascend.router import GatingRouter, gating_supports

_MAX_GROUPS, _MAX_COLUMNS = 1024, 65536 - 128  # the limits of a grouped matmul, minus what padding may add


class AscendBackend:
    name = "ascend"
    device_type: str | None = "npu"
    priority = 10

    def npu(self) -> Npu:
        return machine.find_npu()

    def diagnose(self) -> str:
        return machine.diagnose()

    def probe(self, device: torch.device) -> Capabilities:
        ops, chip = self.npu()
        return Capabilities(chip.features, f"torch_npu {ops.__version__} operators on a chip of family {chip.name}")

    def refusals(self, spec: ExpertsSpec, device: torch.device) -> Sequence[str]:
        chip, quantization, hidden, inner = self.npu().chip, spec.quantization, spec.hidden_size, spec.intermediate_size
        reasons = []
        if spec.num_local_experts > _MAX_GROUPS:
            reasons.append(f"a rank may have at most {_MAX_GROUPS} experts, not {spec.num_local_experts}")
        if max(hidden, spec.activation.parts * inner) > _MAX_COLUMNS:
            reasons.append(f"neither hidden_size nor gate and up together may be wider than {_MAX_COLUMNS}")
        if chip.name == "310P" and (hidden % 32 or inner % 16):
            reasons.append("the 310P needs hidden_size to be a multiple of 32, and the expert width one of 16")
        if quantization and quantization.zero_points and quantization.group_size != "channel" and not chip.mixes_dtypes:
            reasons.append(f'the {chip.name} supports zero points only with group_size="channel"')
        return reasons

    def build(self, spec: ExpertsSpec, device: torch.device) -> Experts:
        return (QuantizedExperts if spec.quantization else DenseExperts)(spec, device, self.npu())

    def build_router(self, spec: RouterSpec, device: torch.device) -> TopK:
        if gating_supports(spec):
            return GatingRouter(spec, self.npu())
        return functools.partial(portable_router.route, spec)
