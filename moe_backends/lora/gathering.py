"""Putting together an adapter of which each expert-parallel rank holds its own slots."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from moe_backends.lora.adapter import Adapter
from moe_backends.lora.algebra import once, repeated
from moe_backends.lora.factors import LayerAdapter
from moe_backends.parallel.group import Group
from moe_backends.parallel.placement import Placement, divide

Placements = Placement | Mapping[int, Placement] | None


def gather(adapter: Adapter, group: Group, placements: Placements) -> Adapter:
    """Every rank gets the whole adapter. Each check sees the same facts on every rank, so all raise or none."""
    own = {n: placements.get(n) if isinstance(placements, Mapping) else placements for n in adapter.layers}
    facts = {number: _facts(layer, own[number]) for number, layer in adapter.layers.items()}
    stacks = [each.a for layer in adapter.layers.values() for each in layer.projections.values()]
    everyone = group.all_gather_json(facts, stacks[0].device if stacks else torch.device("cpu"))
    for rank, theirs in enumerate(everyone):
        for key in sorted(theirs.keys() | everyone[0].keys(), key=int):
            if theirs.get(key, {}).get("common") != everyone[0].get(key, {}).get("common"):
                raise ValueError(
                    f"ranks 0 and {rank} disagree on layer {key}: they must have the same placement, and the same "
                    "projections with the same ranks, sizes, dtypes and scales"
                )
    layers: dict[int, LayerAdapter] = {}
    for number, layer in adapter.layers.items():
        described = [list(theirs.values())[len(layers)] for theirs in everyone]
        slots = [each["slots"] for each in described]
        if isinstance(placements, Mapping) and own[number] is None:
            raise ValueError(f"placement has no entry for layer {number}")
        ids = _logical_ids(number, own[number], slots)
        projections = {}
        for role, factors in layer.projections.items():
            whole = []
            for side, stack in (("A", factors.a), ("B", factors.b)):
                parts = _from_each_rank(stack, [each["held"][role + side] for each in described], group)
                by_slot = torch.cat([repeated(part, count) for part, count in zip(parts, slots, strict=True)])
                whole.append(once(_by_expert(by_slot, ids, f"layer {number}: lora_{side} of {role}")))
            projections[role] = replace(factors, a=whole[0], b=whole[1])
        gate, up, down = map(projections.get, ("gate", "up", "down"))
        layers[number] = replace(layer, num_logical_experts=max(ids) + 1, gate=gate, up=up, down=down)
    return replace(adapter, layers=layers)


def _facts(layer: LayerAdapter, placement: Placement | None) -> dict[str, object]:
    projections = layer.projections.items()
    stacks = {role + side: stack for role, each in projections for side, stack in (("A", each.a), ("B", each.b))}
    common = [
        {name: [*stack.shape[1:], str(stack.dtype)] for name, stack in stacks.items()},
        [each.scale for _, each in projections],
        placement and [placement.num_ranks, *placement.logical_ids],
    ]
    held = {name: len(stack) for name, stack in stacks.items()}
    return {"common": common, "slots": layer.num_logical_experts, "held": held}


def _logical_ids(number: int, placement: Placement | None, slots: list[int]) -> Sequence[int]:
    if placement is None:
        return range(sum(slots))
    wanted = [len(part) for part in divide(range(len(placement.logical_ids)), placement.num_ranks)]
    if wanted != slots:
        raise ValueError(f"layer {number}: the placement gives the ranks {wanted} slots, but they hold {slots}")
    return placement.logical_ids


def _from_each_rank(stack: torch.Tensor, counts: list[int], group: Group) -> Sequence[torch.Tensor]:
    if group.size == 1:
        return [stack]
    rows = group.all_gather(stack.detach().flatten(1).contiguous(), counts)()
    return rows.unflatten(1, stack.shape[1:]).split(counts)


def _by_expert(by_slot: torch.Tensor, ids: Sequence[int], what: str) -> torch.Tensor:
    first: dict[int, int] = {}
    for slot, expert in enumerate(ids):
        if first.setdefault(expert, slot) != slot and not torch.equal(by_slot[slot], by_slot[first[expert]]):
            raise ValueError(
                f"{what} differs between slots {first[expert]} and {slot}, which both hold expert {expert}; "
                "bring the replicas into step, or check the placement"
            )
    return by_slot[[first[expert] for expert in range(len(first))]]
