"""All-gathering an adapter that is sharded over expert-parallel ranks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from moe_backends.lora.adapter import Adapter
from moe_backends.lora.algebra import broadcast, deduplicated
from moe_backends.lora.factors import LayerAdapter
from moe_backends.parallel.group import Group
from moe_backends.parallel.placement import Placement, divide

Placements = Placement | Mapping[int, Placement] | None


def gather(adapter: Adapter, group: Group, placements: Placements) -> Adapter:
    """Return the whole adapter on every rank. The checks use gathered data, so either all ranks raise or none does."""
    placement_of = {n: placements.get(n) if isinstance(placements, Mapping) else placements for n in adapter.layers}
    summaries = {number: _summarize(layer, placement_of[number]) for number, layer in adapter.layers.items()}
    stacks = [each.a for layer in adapter.layers.values() for each in layer.projections.values()]
    by_rank = group.all_gather_json(summaries, stacks[0].device if stacks else torch.device("cpu"))
    for rank, of_rank in enumerate(by_rank):
        for key in sorted(of_rank.keys() | by_rank[0].keys(), key=int):
            if of_rank.get(key, {}).get("common") != by_rank[0].get(key, {}).get("common"):
                raise ValueError(
                    f"ranks 0 and {rank} disagree on layer {key}: they must have the same placement, and the same "
                    "projections with the same ranks, sizes, dtypes and scales"
                )
    layers: dict[int, LayerAdapter] = {}
    for number, layer in adapter.layers.items():
        layer_summaries = [list(of_rank.values())[len(layers)] for of_rank in by_rank]
        slots = [each["slots"] for each in layer_summaries]
        if isinstance(placements, Mapping) and placement_of[number] is None:
            raise ValueError(f"placement has no entry for layer {number}")
        ids = _logical_ids(number, placement_of[number], slots)
        projections = {}
        for role, factors in layer.projections.items():
            whole = []
            for side, stack in (("A", factors.a), ("B", factors.b)):
                parts = _all_gather_stack(stack, [each["stack_sizes"][role + side] for each in layer_summaries], group)
                by_slot = torch.cat([broadcast(part, count) for part, count in zip(parts, slots, strict=True)])
                whole.append(deduplicated(_by_expert(by_slot, ids, f"layer {number}: lora_{side} of {role}")))
            projections[role] = replace(factors, a=whole[0], b=whole[1])
        gate, up, down = map(projections.get, ("gate", "up", "down"))
        layers[number] = replace(layer, num_logical_experts=max(ids) + 1, gate=gate, up=up, down=down)
    return replace(adapter, layers=layers)


def _summarize(layer: LayerAdapter, placement: Placement | None) -> dict[str, object]:
    """Return what other ranks need to know of this layer, as JSON. "common" must be equal on all ranks."""
    projections = layer.projections.items()
    stacks = {role + side: stack for role, each in projections for side, stack in (("A", each.a), ("B", each.b))}
    common = [
        {name: [*stack.shape[1:], str(stack.dtype)] for name, stack in stacks.items()},
        [each.scale for _, each in projections],
        placement and [placement.num_ranks, *placement.logical_ids],
    ]
    stack_sizes = {name: len(stack) for name, stack in stacks.items()}
    return {"common": common, "slots": layer.num_logical_experts, "stack_sizes": stack_sizes}


def _logical_ids(number: int, placement: Placement | None, slots: list[int]) -> Sequence[int]:
    if placement is None:
        return range(sum(slots))
    wanted = [len(part) for part in divide(range(len(placement.logical_ids)), placement.num_ranks)]
    if wanted != slots:
        raise ValueError(f"layer {number}: the placement gives the ranks {wanted} slots, but they hold {slots}")
    return placement.logical_ids


def _all_gather_stack(stack: torch.Tensor, counts: list[int], group: Group) -> Sequence[torch.Tensor]:
    if group.size == 1:
        return [stack]
    rows = group.all_gather(stack.detach().flatten(1).contiguous(), counts)()
    return rows.unflatten(1, stack.shape[1:]).split(counts)


def _by_expert(by_slot: torch.Tensor, ids: Sequence[int], what: str) -> torch.Tensor:
    """Reorder a stack from slots to logical experts. Raise if the replicas of an expert differ."""
    first: dict[int, int] = {}
    for slot, expert in enumerate(ids):
        if first.setdefault(expert, slot) != slot and not torch.equal(by_slot[slot], by_slot[first[expert]]):
            raise ValueError(
                f"{what} differs between slots {first[expert]} and {slot}, which both hold expert {expert}; "
                "synchronize the replicas, or check the placement"
            )
    return by_slot[[first[expert] for expert in range(len(first))]]
