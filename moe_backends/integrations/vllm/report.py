"""Logs which layers the plugin took and why it left the others, in a few lines however deep the model is."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence

from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts

from moe_backends.integrations.engine import Verdict, format_layer_ranges
from moe_backends.integrations.vllm import ENABLE_VARIABLE, logger

_logged: set[Verdict] = set()


def log_if_new(name: str, verdict: Verdict) -> None:
    """Log the first layer with each verdict as it is built, next to the line in which vLLM names its own kernel."""
    if verdict not in _logged:
        _logged.add(verdict)
        _log(verdict, f"{name} and layers like it")


def log_summary(model: nn.Module) -> None:
    """Log one line for each distinct verdict in the model, and warn if the plugin took no layer."""
    names: dict[Verdict, list[str]] = defaultdict(list)
    for layer in model.modules():
        if isinstance(layer, RoutedExperts):
            never_seen = Verdict(False, f"the model has its own class of experts, {type(layer).__name__}")
            names[getattr(layer, "moe_backends_verdict", never_seen)].append(layer.layer_name)
    total = sum(map(len, names.values()))
    for verdict, group in names.items():
        _log(verdict, f"{len(group)} of {total} MoE layers, {abbreviate_names(group)}")
    if not any(verdict.taken for verdict in names):
        why = "all of its MoE layers are left to vLLM" if names else "it has none of vLLM's MoE layers"
        logger.warning("%s=1 does nothing for %s: %s", ENABLE_VARIABLE, type(model).__name__, why)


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


def _log(verdict: Verdict, layers: str) -> None:
    level, verb = (logging.INFO, "takes") if verdict.taken else (logging.WARNING, "leaves to vLLM")
    logger.log(level, "moe_backends %s %s: %s", verb, layers, verdict.detail)
