"""Running some of a layer's slots on the accelerator, as a smaller set of experts."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence

import torch

from moe_backends.backend import Weights
from moe_backends.routes import SKIP, STRAY
from moe_backends.runtime.discovery import select
from moe_backends.runtime.runner import Runner, runner_for
from moe_backends.specs import has_slots

Pairs = Iterable[tuple[int, int]]
"""Local slots, each after its place in a subset."""


@functools.cache
def subset_runner(whole: Runner, count: int) -> Runner:
    fraction = count / whole.spec.num_local_experts
    spec = dataclasses.replace(whole.spec, num_local_experts=count, local_route_fraction=fraction)
    return runner_for(select([spec], whole.device, whole.backend), spec, None, whole.device)


def id_table(pairs: Pairs, slots: int) -> list[int]:
    """Return each local slot's place, or `SKIP` if it has none. The last two entries are for the ids -2 and -1."""
    table = [SKIP] * slots + [STRAY, SKIP]
    for place, slot in pairs:
        table[slot] = place
    return table


def subset_shape(name: str, tensor: torch.Tensor, count: int) -> Sequence[int]:
    return (count, *tensor.shape[1:]) if has_slots(name) else tensor.shape


def copy_slots(source: Weights, target: Weights, pairs: Pairs, non_blocking: bool = False) -> None:
    """Copy slots of each tensor in `source` to their places in `target`. Adjacent ones are copied together."""
    runs = []
    for _, found in itertools.groupby(enumerate(pairs), lambda item: (item[1][0] - item[0], item[1][1] - item[0])):
        (_, (place, slot)), *others = found
        runs.append((slice(place, place + 1 + len(others)), slice(slot, slot + 1 + len(others))))
    for name, tensor in source.items():
        for places, slots in runs if has_slots(name) else [(slice(None), slice(None))]:
            target[name][places].copy_(tensor.detach()[slots], non_blocking)
