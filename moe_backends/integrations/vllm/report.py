"""Telling the user which layers were taken and why the others were left, in a few lines however deep the model."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence

from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts

from moe_backends.integrations.engine import Verdict, format_layer_ranges
from moe_backends.integrations.vllm import SWITCH, logger

_announced: set[Verdict] = set()


def announce(name: str, verdict: Verdict) -> None:
    """The first layer of each kind is logged at once, beside vLLM's own line on the kernel that it would use."""
    if verdict not in _announced:
        _announced.add(verdict)
        _log(verdict, f"{name} and layers like it")


def report(model: nn.Module) -> None:
    """One line for each verdict in a whole model."""
    names: dict[Verdict, list[str]] = defaultdict(list)
    for layer in model.modules():
        if isinstance(layer, RoutedExperts):
            escaped = Verdict(False, f"the model has its own class of experts, {type(layer).__name__}")
            names[getattr(layer, "moe_backends_verdict", escaped)].append(layer.layer_name)
    total = sum(map(len, names.values()))
    for verdict, group in names.items():
        _log(verdict, f"{len(group)} of {total} MoE layers, {abbreviated(group)}")
    if not any(verdict.taken for verdict in names):
        why = "all of its MoE layers are left to vLLM" if names else "it has none of vLLM's MoE layers"
        logger.warning("%s=1 does nothing for %s: %s", SWITCH, type(model).__name__, why)


def abbreviated(names: Sequence[str]) -> str:
    """Names that differ only in their first number as one, such as "layers.{1-3,7}.experts"."""
    numbers: dict[tuple[str, str], list[str]] = defaultdict(list)
    others = []
    for name in names:
        if match := re.fullmatch(r"(.*?\.)(\d+)(\..*)", name):
            numbers[match[1], match[3]].append(match[2])
        else:
            others.append(name)
    merged = [before + format_layer_ranges(found) + after for (before, after), found in numbers.items()]
    return ", ".join(merged + others)


def _log(verdict: Verdict, layers: str) -> None:
    level, verb = (logging.INFO, "takes") if verdict.taken else (logging.WARNING, "leaves to vLLM")
    logger.log(level, "moe_backends %s %s: %s", verb, layers, verdict.detail)
