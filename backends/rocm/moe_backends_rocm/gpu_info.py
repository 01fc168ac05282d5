"""Identifying an AMD GPU, where possible without initializing HIP, so that the process can still fork."""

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
        fp8: The e4m3 type of its MFMA instructions.
        has_mx: Its MFMA instructions take MX blocks with their scales.
        min_programs: The number of programs that fills the GPU, about one per compute unit.
    """

    target: str
    products: str
    lds: int
    fp8: torch.dtype | None
    has_mx: bool
    min_programs: int


GPUS = {
    gpu.target: gpu
    for gpu in (
        GpuInfo("gfx90a", "MI200 series", 64 * _KIB, None, False, 104),
        GpuInfo("gfx942", "MI300 series", 64 * _KIB, torch.float8_e4m3fnuz, False, 304),
        GpuInfo("gfx950", "MI350 series", 160 * _KIB, torch.float8_e4m3fn, True, 256),
    )
}


def find_target(device: torch.device) -> str:
    """Return the device's architecture, such as "gfx942"."""
    # The driver and HIP may number the GPUs differently, so the driver's answer is used only if all are identical.
    if not torch.cuda.is_initialized() and len(targets := _targets_from_driver()) == 1:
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
