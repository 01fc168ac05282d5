"""The Ascend backend's entry point. It can be imported without torch_npu, which is loaded only for an NPU."""

import functools
import warnings
from collections.abc import Sequence

import torch

from moe_backends.backend import Capabilities, Experts, TopK
from moe_backends.portable import router as portable_router
from moe_backends.specs import ExpertsSpec, RouterSpec
from moe_backends_ascend import machine, trial
from moe_backends_ascend.chips import Npu
from moe_backends_ascend.experts import DenseExperts, QuantizedExperts
from moe_backends_ascend.router import GatingRouter, gating_supports

_MAX_GROUPS, _MAX_COLUMNS = 1024, 65536 - 128  # the limits of a grouped matmul, minus what padding may add


class AscendBackend:
    name = "ascend"
    device_type: str | None = "npu"
    priority = 10

    def __init__(self) -> None:
        self._failures: dict[tuple[object, ...], str] = {}

    def npu(self) -> Npu:
        return machine.find_npu()

    def diagnose(self) -> str:
        return machine.diagnose()

    def probe(self, device: torch.device) -> Capabilities:
        npu = self.npu()
        return Capabilities(npu.chip.features, f"{npu.software} on a chip of family {npu.chip.name}")

    def refusals(self, spec: ExpertsSpec, device: torch.device) -> Sequence[str]:
        chip, quantization, hidden, inner = self.npu().chip, spec.quantization, spec.hidden_size, spec.intermediate_size
        reasons = []
        if spec.num_local_experts > _MAX_GROUPS:
            reasons.append(f"a rank may have at most {_MAX_GROUPS} experts, not {spec.num_local_experts}")
        if max(hidden, spec.activation.parts * inner) > _MAX_COLUMNS:
            reasons.append(f"neither hidden_size nor gate and up together may be wider than {_MAX_COLUMNS}")
        if chip.name == "310P" and (hidden % 32 or inner % 16):
            reasons.append("the 310P needs hidden_size to be a multiple of 32, and the expert width one of 16")
        if quantization is None:
            return reasons
        has_groups = quantization.group_size != "channel"
        if quantization.name == "w8a16" and has_groups and 2 * max(hidden, inner) > _MAX_COLUMNS:
            reasons.append(f"w8a16 in groups needs hidden_size and the expert width to be at most {_MAX_COLUMNS // 2}")
        if quantization.name != "w8a16" and quantization.zero_points and has_groups and not chip.mixes_dtypes:
            reasons.append(f'the {chip.name} supports int4 zero points only with group_size="channel"')
        if not reasons and spec.features <= chip.features and (failure := self._failure(spec, device, False)):
            software = self.npu().software
            reasons.append(f"{software} cannot run {quantization.name} on the {chip.name} ({failure}); update CANN")
        return reasons

    def build(self, spec: ExpertsSpec, device: torch.device) -> Experts:
        npu = self.npu()
        if spec.quantization is None:
            return DenseExperts(spec, device, npu)
        uses_nz = npu.chip.prefers_nz and spec.quantization.name == "w8a8-int8"
        if uses_nz and (failure := self._failure(spec, device, True)):
            message = f"{npu.software} fails on NZ weights ({failure}), so w8a8-int8 uses slower operators; update CANN"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            uses_nz = False
        return QuantizedExperts(spec, device, npu, uses_nz)

    def build_router(self, spec: RouterSpec, device: torch.device) -> TopK:
        if gating_supports(spec):
            return GatingRouter(spec, self.npu())
        return functools.partial(portable_router.route, spec)

    def _failure(self, spec: ExpertsSpec, device: torch.device, uses_nz: bool) -> str:
        assert spec.quantization is not None
        if (key := (device, spec.quantization, spec.dtype, uses_nz)) not in self._failures:
            self._failures[key] = trial.failure(self.npu(), *key)
        return self._failures[key]
