"""Identifying an AMD GPU, where possible without initializing HIP, so that the process can still fork."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

DRIVER = Path("/dev/kfd")
TOPOLOGY = Path("/sys/class/kfd/kfd/topology/nodes")
_KIB = 1024


@dataclass(frozen=True)
class GpuInfo:
    """One supported architecture.

    Attributes:
        lds: The bytes of local data share (shared memory) that one program may use.
        fp8: The e4m3 type of its matrix instructions.
        has_mx: Its matrix instructions take MX blocks with their scales.
        min_programs: The number of programs that fills the GPU, about one per compute unit.
        warp_size: The lanes in a wavefront. The matrix instructions are MFMA with 64 lanes, and WMMA with 32.
    """

    target: str
    products: str
    lds: int
    fp8: torch.dtype | None
    has_mx: bool
    min_programs: int
    warp_size: int = 64

    @property
    def is_radeon(self) -> bool:
        """Whether it is an RDNA 3 or RDNA 4 GPU."""
        return self.target.startswith(("gfx11", "gfx120"))


GPUS = {
    gpu.target: gpu
    for gpu in (
        GpuInfo("gfx90a", "MI200 series", 64 * _KIB, None, False, 104),
        GpuInfo("gfx942", "MI300 series", 64 * _KIB, torch.float8_e4m3fnuz, False, 304),
        GpuInfo("gfx950", "MI350 series", 160 * _KIB, torch.float8_e4m3fn, True, 256),
        GpuInfo("gfx1100", "Radeon RX 7900, PRO W7900", 64 * _KIB, None, False, 96, 32),
        GpuInfo("gfx1101", "Radeon RX 7700 and 7800", 64 * _KIB, None, False, 60, 32),
        GpuInfo("gfx1102", "Radeon RX 7600", 64 * _KIB, None, False, 32, 32),
        GpuInfo("gfx1103", "Radeon 780M", 64 * _KIB, None, False, 12, 32),
        GpuInfo("gfx1150", "Ryzen AI 300", 64 * _KIB, None, False, 16, 32),
        GpuInfo("gfx1151", "Ryzen AI Max", 64 * _KIB, None, False, 40, 32),
        GpuInfo("gfx1200", "Radeon RX 9060", 64 * _KIB, torch.float8_e4m3fn, False, 32, 32),
        GpuInfo("gfx1201", "Radeon RX 9070, AI PRO R9700", 64 * _KIB, torch.float8_e4m3fn, False, 64, 32),
        GpuInfo("gfx1250", "MI400 series", 320 * _KIB, torch.float8_e4m3fn, True, 256, 32),
    )
}


def find_target(device: torch.device) -> str:
    """Return the device's architecture, such as "gfx942"."""
    # The driver and HIP may number the GPUs differently, so the driver's answer is used only if all are identical.
    # With HSA_OVERRIDE_GFX_VERSION, HIP reports another architecture than the driver, and Triton compiles for that.
    asks_driver = not (torch.cuda.is_initialized() or os.environ.get("HSA_OVERRIDE_GFX_VERSION"))
    if asks_driver and len(targets := _targets_from_driver()) == 1:
        return targets.pop()
    properties: Any = torch.cuda.get_device_properties(device)
    return properties.gcnArchName.partition(":")[0]


def _targets_from_driver() -> set[str]:
    """Return the distinct architectures that the driver lists.

    The driver writes gfx90a as 90010, and 0 for a CPU. A container may be unable to read the nodes of other GPUs.
    """
    targets = set()
    for path in TOPOLOGY.glob("*/properties"):
        try:
            version = int(dict(line.split() for line in path.read_text().splitlines())["gfx_target_version"])
        except (OSError, KeyError, ValueError):
            continue
        if version:
            targets.add(f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}")
    return targets
