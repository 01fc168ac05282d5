"""What a GPU is, found without starting HIP where possible, so that the process can still fork."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

DRIVER = Path("/dev/kfd")
TOPOLOGY = Path("/sys/class/kfd/kfd/topology/nodes")
_KIB = 1024


@dataclass(frozen=True)
class Card:
    """Attributes:
    lds: The bytes of local data share that one program may use.
    fp8: The e4m3 type of its matrix instructions.
    has_mx: They take MX blocks with their scales.
    enough_programs: About one for each compute unit.
    """

    target: str
    products: str
    lds: int
    fp8: torch.dtype | None
    has_mx: bool
    enough_programs: int


CARDS = {
    card.target: card
    for card in (
        Card("gfx90a", "MI200 series", 64 * _KIB, None, False, 104),
        Card("gfx942", "MI300 series", 64 * _KIB, torch.float8_e4m3fnuz, False, 304),
        Card("gfx950", "MI350 series", 160 * _KIB, torch.float8_e4m3fn, True, 256),
    )
}


def find_target(device: torch.device) -> str:
    """Such as "gfx942"."""
    # The driver and HIP may number the cards differently, which cannot matter when all are alike.
    if not torch.cuda.is_initialized() and len(targets := _targets_from_driver()) == 1:
        return targets.pop()
    properties: Any = torch.cuda.get_device_properties(device)
    return properties.gcnArchName.partition(":")[0]


def _targets_from_driver() -> set[str]:
    """The driver writes gfx90a as 90010, and 0 for a CPU. A container may not read the nodes of others' cards."""
    targets = set()
    for path in TOPOLOGY.glob("*/properties"):
        try:
            version = int(dict(line.split() for line in path.read_text().splitlines())["gfx_target_version"])
        except (OSError, KeyError, ValueError):
            continue
        if version:
            targets.add(f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}")
    return targets
