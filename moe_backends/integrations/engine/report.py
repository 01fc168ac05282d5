"""Logs which layers a plugin took and why it left the others, in a few lines however deep the model is."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from moe_backends.base.layer_ranges import format_layer_ranges
from moe_backends.integrations.engine import Verdict


class Report:
    """The log of one engine's plugin. `variable` is the one that switches the plugin on."""

    def __init__(self, engine: str, variable: str, logger: logging.Logger) -> None:
        self._engine, self._variable, self._logger = engine, variable, logger
        self.logged: set[Verdict] = set()

    def log_if_new(self, name: str, verdict: Verdict) -> None:
        """Log the first layer with each verdict as it is built, next to the line in which the engine names a kernel."""
        if verdict not in self.logged:
            self.logged.add(verdict)
            self._log(verdict, f"{name} and layers like it")

    def log_summary(self, model: object, verdicts: Iterable[tuple[str, Verdict]]) -> None:
        """Log one line for each distinct verdict on the model's named layers, and warn if the plugin took none."""
        names: dict[Verdict, list[str]] = defaultdict(list)
        for name, verdict in verdicts:
            names[verdict].append(name)
        self.logged.update(names)
        total, engine = sum(map(len, names.values())), self._engine
        for verdict, group in names.items():
            self._log(verdict, f"{len(group)} of {total} MoE layers, {abbreviate_names(group)}")
        if not any(verdict.taken for verdict in names):
            why = f"all of its MoE layers are left to {engine}" if names else f"it has none of {engine}'s MoE layers"
            self._logger.warning("%s=1 does nothing for %s: %s", self._variable, type(model).__name__, why)

    def _log(self, verdict: Verdict, layers: str) -> None:
        level, verb = (logging.INFO, "takes") if verdict.taken else (logging.WARNING, f"leaves to {self._engine}")
        self._logger.log(level, "moe_backends %s %s: %s", verb, layers, verdict.detail)


def abbreviate_names(names: Sequence[str]) -> str:
    """Return the names joined by commas, merging those that differ only in their first number: "a.{1-3,7}.b"."""
    numbers: dict[tuple[str, str], list[str]] = defaultdict(list)
    others = []
    for name in names:
        if match := re.fullmatch(r"(.*?\.)(\d+)(\..*)", name):
            numbers[match[1], match[3]].append(match[2])
        else:
            others.append(name)
    merged = [before + format_layer_ranges(found) + after for (before, after), found in numbers.items()]
    return ", ".join(merged + others)
