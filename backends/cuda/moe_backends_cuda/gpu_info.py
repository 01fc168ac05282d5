"""Identifying an NVIDIA GPU, where possible without creating a CUDA context, so that the process can still fork."""

from dataclasses import dataclass
from typing import Any

import torch

_KIB = 1024
# The shared memory that one thread block may use, by compute capability. Others get the smallest of any supported GPU.
_SHARED_MEMORY = {(8, 0): 163 * _KIB, (8, 7): 163 * _KIB, (9, 0): 227 * _KIB, (10, 0): 227 * _KIB, (10, 3): 227 * _KIB}
_MIN_SHARED_MEMORY = 99 * _KIB


@dataclass(frozen=True)
class GpuInfo:
    name: str
    capability: tuple[int, int]
    shared_memory: int
    min_programs: int = 100  # the programs that fill the GPU: about one per SM of a large one

    @classmethod
    def of(cls, name: str, capability: tuple[int, int]) -> "GpuInfo":
        return cls(name, capability, _SHARED_MEMORY.get(capability, _MIN_SHARED_MEMORY))

    @property
    def is_datacenter(self) -> bool:
        """Return whether this is Hopper or datacenter Blackwell, which have TMA and MMAs that read shared memory."""
        return self.capability[0] in (9, 10)

    @property
    def is_hopper(self) -> bool:
        return self.capability[0] == 9


def find_gpu(device: torch.device) -> GpuInfo:
    """Return the device's description: from NVML if possible, and otherwise from torch, which creates a context."""
    if not torch.cuda.is_initialized():
        # NVML and CUDA may number the GPUs differently, so NVML's answer is used only if all are identical.
        gpus = _gpus_from_nvml()
        if len(gpus) == 1:
            return gpus.pop()
    properties: Any = torch.cuda.get_device_properties(device)
    return GpuInfo(properties.name, (properties.major, properties.minor), properties.shared_memory_per_block_optin)


def has_driver() -> bool | None:
    """Return whether NVIDIA's driver is loaded, or None if nvidia-ml-py is not installed to tell."""
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return False
    return True


def _gpus_from_nvml() -> set[GpuInfo]:
    """Return the distinct GPU models in this machine, or an empty set if NVML is unavailable or fails."""
    if not has_driver():  # this also initializes NVML
        return set()
    import pynvml

    try:
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return {
            GpuInfo.of(pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetCudaComputeCapability(handle))
            for handle in handles
        }
    except pynvml.NVMLError:
        return set()
