"""What became of each MoE block of a model."""

import re
from collections import defaultdict
from dataclasses import dataclass

from moe_backends.integrations.engine import format_layer_ranges


@dataclass(frozen=True)
class Entry:
    """Attributes:
    name: The module's name in the model.
    taken: "block", "experts" for the routed ones alone, or "nothing".
    reason: Why no more was taken.
    expansion: Which experts were quantized in the checkpoint and are dense now, because no format holds them.
    """

    name: str
    taken: str
    backend: str = ""
    format: str = ""
    reason: str = ""
    expansion: str = ""


@dataclass(frozen=True)
class Report:
    """Print it. Layers that fared alike share a line."""

    entries: tuple[Entry, ...]

    def __str__(self) -> str:
        numbers = defaultdict(list)
        for entry in self.entries:
            before, number, after = _split(entry.name)
            what = {"block": "whole block", "experts": "routed experts only", "nothing": "left alone"}[entry.taken]
            where = f" on {entry.backend} in {entry.format}" if entry.backend else ""
            where += f", with {entry.expansion}" if entry.expansion else ""
            why = f", because {entry.reason.replace(f'{before}{number}.', f'{before}*.')}" if entry.reason else ""
            numbers[before, f"{after}: {what}{where}{why}"].append(number)
        return "\n".join(f"{before}{format_layer_ranges(found)}{rest}" for (before, rest), found in numbers.items())


def _split(name: str) -> tuple[str, str, str]:
    match = re.fullmatch(r"(.*?\.)(\d+)(\..*|)", name)
    return (match[1], match[2], match[3]) if match else (name, "", "")
