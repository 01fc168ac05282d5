"""What became of each MoE block of a model."""

import re
from collections import defaultdict
from dataclasses import dataclass

from moe_backends.base.layer_ranges import format_layer_ranges


@dataclass(frozen=True)
class Entry:
    """How much of one MoE block runs on a layer, and on which backend and in which format.

    Attributes:
        name: The module's name in the model.
        taken: "block", "experts" for the routed ones alone, or "nothing".
        reason: Why no more was taken.
        expansion: Which experts were quantized in the checkpoint and are dense now, because no format holds them.
        offload: How many experts are resident, if the others are in host memory.
    """

    name: str
    taken: str
    backend: str = ""
    format: str = ""
    reason: str = ""
    expansion: str = ""
    offload: str = ""


@dataclass(frozen=True)
class Report:
    """Print it. Layers that fared alike share a line. `memory` is the plan of a model loaded with `offload=`."""

    entries: tuple[Entry, ...]
    memory: str = ""

    def __str__(self) -> str:
        numbers = defaultdict(list)
        for entry in self.entries:
            before, number, after = _split(entry.name)
            what = {"block": "whole block", "experts": "routed experts only", "nothing": "left alone"}[entry.taken]
            where = f" on {entry.backend} in {entry.format}" if entry.backend else ""
            where += "".join(f", with {fact}" for fact in (entry.expansion, entry.offload) if fact)
            why = f", because {entry.reason.replace(f'{before}{number}.', f'{before}*.')}" if entry.reason else ""
            numbers[before, f"{after}: {what}{where}{why}"].append(number)
        lines = [f"{before}{format_layer_ranges(found)}{rest}" for (before, rest), found in numbers.items()]
        return "\n".join(filter(None, [*lines, self.memory]))


def _split(name: str) -> tuple[str, str, str]:
    match = re.fullmatch(r"(.*?\.)(\d+)(\..*|)", name)
    return (match[1], match[2], match[3]) if match else (name, "", "")
