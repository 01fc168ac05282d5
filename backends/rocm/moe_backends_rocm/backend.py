"""The ROCm backend's entry point. This module must import without Triton installed."""

import os
from typing import TYPE_CHECKING

import torch

from moe_backends.backend import BackendError, Capabilities, HostLink
from moe_backends.kernels.backend import FEATURES, TritonBackend, triton_version
from moe_backends.kernels.launch.host_link import RuntimeLink
from moe_backends_rocm import gpu_info

if TYPE_CHECKING:
    from moe_backends.kernels.launch.platform import Platform


class RocmBackend(TritonBackend):
    name = "rocm"

    def diagnose(self) -> str:
        if torch.version.hip is None:
            return f"torch {torch.__version__} is not built for AMD GPUs"
        if not gpu_info.DRIVER.exists():
            return (
                f"AMD's driver is missing, as there is no {gpu_info.DRIVER}; install amdgpu, "
                "or start the container with --device /dev/kfd --device /dev/dri"
            )
        if not os.access(gpu_info.DRIVER, os.R_OK | os.W_OK):
            return f"this user may not open {gpu_info.DRIVER}; join the groups render and video"
        return "AMD's driver shows no GPU; check amd-smi, HIP_VISIBLE_DEVICES and ROCR_VISIBLE_DEVICES"

    def probe(self, device: torch.device) -> Capabilities:
        if torch.version.hip is None:
            raise BackendError(self.diagnose())
        version, target = triton_version(), gpu_info.find_target(device)
        if target not in gpu_info.GPUS:
            raise BackendError(f"the GPU is a {target}; the kernels have tiles for {', '.join(gpu_info.GPUS)}")
        return Capabilities(FEATURES, f"Triton {version} kernels on {target} ({gpu_info.GPUS[target].products})")

    def host_link(self, device: torch.device) -> HostLink:
        return RuntimeLink("hip", device)

    def platform(self, device: torch.device) -> "Platform":
        from moe_backends_rocm.platform import RocmPlatform

        return RocmPlatform(gpu_info.GPUS[gpu_info.find_target(device)])
