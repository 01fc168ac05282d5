"""The CUDA backend's entry point. This module must import without Triton installed."""

from typing import TYPE_CHECKING

import torch

from moe_backends.backend import BackendError, Capabilities, HostLink
from moe_backends.kernels.backend import FEATURES, TritonBackend, triton_version
from moe_backends.kernels.launch.host_link import RuntimeLink
from moe_backends_cuda.gpu_info import GpuInfo, find_gpu, has_driver
from moe_backends_cuda.hopper.toolchain import ToolchainError, find_toolchain

if TYPE_CHECKING:
    from moe_backends.kernels.launch.platform import Platform


class CudaBackend(TritonBackend):
    name = "cuda"

    def diagnose(self) -> str:
        if torch.version.cuda is None:
            return f"torch {torch.__version__} is not built for NVIDIA GPUs"
        if (is_loaded := has_driver()) is None:
            return "torch finds no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES, or install nvidia-ml-py to learn why"
        if not is_loaded:
            return "NVIDIA's driver is missing; install it, or start the container with --gpus all"
        return "NVIDIA's driver shows no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES"

    def probe(self, device: torch.device) -> Capabilities:
        if torch.version.cuda is None:
            raise BackendError(self.diagnose())
        version, gpu = triton_version(), find_gpu(device)
        major, minor = gpu.capability
        if major < 8:
            raise BackendError(f"{gpu.name} has compute capability {major}.{minor}; the kernels need 8.0 or later")
        kernels = f"Triton {version} kernels on {gpu.name} (sm_{major}{minor})"
        if reason := _why_no_native_kernels(gpu):
            return Capabilities(FEATURES, f"{kernels}; no native kernels, because {reason}")
        return Capabilities(FEATURES, f"{kernels}, and the native kernels ({find_toolchain()})")

    def host_link(self, device: torch.device) -> HostLink:
        return RuntimeLink("cuda", device)

    def platform(self, device: torch.device) -> "Platform":
        from moe_backends_cuda.platform import CudaPlatform

        if _why_no_native_kernels(gpu := find_gpu(device)):
            return CudaPlatform(gpu)
        from moe_backends_cuda.hopper.cost_model import Card
        from moe_backends_cuda.hopper.platform import HopperPlatform

        return HopperPlatform(gpu, lambda: Card.of(device))


def _why_no_native_kernels(gpu: GpuInfo) -> str | None:
    if gpu.capability != (9, 0):
        return "they are for sm_90 only"
    try:
        find_toolchain()
    except ToolchainError as error:
        return str(error)
    return None
