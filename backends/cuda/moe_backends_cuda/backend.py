"""The CUDA backend's entry point. It loads without Triton, which only a CUDA device needs."""

from typing import TYPE_CHECKING

import torch

from moe_backends.backend import BackendError, Capabilities
from moe_backends.kernels.backend import FEATURES, TritonBackend, triton_version
from moe_backends_cuda.card import Card, find_card, has_driver
from moe_backends_cuda.hopper.toolchain import ToolchainError, find_toolchain

if TYPE_CHECKING:
    from moe_backends.kernels.launch.platform import Platform


class CudaBackend(TritonBackend):
    name = "cuda"

    def diagnose(self) -> str:
        if torch.version.cuda is None:
            return f"torch {torch.__version__} is not built for NVIDIA GPUs"
        if not has_driver():
            return "NVIDIA's driver is missing; install it, or start the container with --gpus all"
        return "NVIDIA's driver shows no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES"

    def probe(self, device: torch.device) -> Capabilities:
        if torch.version.cuda is None:
            raise BackendError(self.diagnose())
        version, card = triton_version(), find_card(device)
        major, minor = card.capability
        if major < 8:
            raise BackendError(f"{card.name} has compute capability {major}.{minor}; the kernels need 8.0 or later")
        kernels = f"Triton {version} kernels on {card.name} (sm_{major}{minor})"
        if obstacle := _hopper_obstacle(card):
            return Capabilities(FEATURES, f"{kernels}; no native GEMM, because {obstacle}")
        return Capabilities(FEATURES, f"{kernels}, and the native GEMM ({find_toolchain()})")

    def platform(self, device: torch.device) -> "Platform":
        from moe_backends_cuda.platform import CudaPlatform

        if _hopper_obstacle(card := find_card(device)):
            return CudaPlatform(card)
        from moe_backends_cuda.hopper.platform import HopperPlatform

        return HopperPlatform(card)


def _hopper_obstacle(card: Card) -> str | None:
    if card.capability != (9, 0):
        return "it is for sm_90 only"
    try:
        find_toolchain()
    except ToolchainError as error:
        return str(error)
    return None
