"""What a GPU is, found without starting CUDA where possible, so that the process can still fork."""

import ctypes
from dataclasses import dataclass
from typing import Any

import torch

_KIB = 1024
# Shared memory that one block may use, by compute capability. Other cards get the least of any supported one.
_SHARED_MEMORY = {(8, 0): 163 * _KIB, (8, 7): 163 * _KIB, (9, 0): 227 * _KIB, (10, 0): 227 * _KIB, (10, 3): 227 * _KIB}
_LEAST_SHARED_MEMORY = 99 * _KIB


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    shared_memory: int
    enough_programs: int = 100  # about one for each multiprocessor of a large card

    @classmethod
    def of(cls, name: str, capability: tuple[int, int]) -> "Card":
        return cls(name, capability, _SHARED_MEMORY.get(capability, _LEAST_SHARED_MEMORY))

    @property
    def is_data_centre(self) -> bool:
        """Of a generation with TMA and matrix instructions that read shared memory."""
        return self.capability[0] in (9, 10)

    @property
    def is_hopper(self) -> bool:
        return self.capability[0] == 9


def find_card(device: torch.device) -> Card:
    if not torch.cuda.is_initialized():
        # NVML and CUDA may number the cards differently, which cannot matter when all are alike.
        cards = _cards_from_nvml()
        if len(cards) == 1:
            return cards.pop()
    properties: Any = torch.cuda.get_device_properties(device)
    return Card(properties.name, (properties.major, properties.minor), properties.shared_memory_per_block_optin)


def has_driver() -> bool:
    return _nvml() is not None


def _nvml() -> ctypes.CDLL | None:
    """The library comes with the driver. Each of its calls returns 0 on success."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    return None if nvml.nvmlInit_v2() else nvml


def _cards_from_nvml() -> set[Card]:
    """The kinds of card in this machine; none if NVML cannot tell."""
    nvml = _nvml()
    count, major, minor, handle = ctypes.c_uint(), ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p()
    name = ctypes.create_string_buffer(96)
    if nvml is None or nvml.nvmlDeviceGetCount_v2(ctypes.byref(count)):
        return set()
    cards = set()
    for index in range(count.value):
        if (
            nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle))
            or nvml.nvmlDeviceGetName(handle, name, len(name))
            or nvml.nvmlDeviceGetCudaComputeCapability(handle, ctypes.byref(major), ctypes.byref(minor))
        ):
            return set()
        cards.add(Card.of(name.value.decode(), (major.value, minor.value)))
    return cards
