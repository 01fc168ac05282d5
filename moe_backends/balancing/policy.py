"""Computing the next placement from the load and the current placement."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from moe_backends.balancing.nodes import experts_of_nodes
from moe_backends.balancing.replicas import drop_surplus, replicate
from moe_backends.balancing.swaps import Floats, Integers, even_out
from moe_backends.base.checks import check_int, check_positive, check_type
from moe_backends.parallel.placement import Placement, divide

Load = torch.Tensor | Sequence[float] | Floats

# On the first attempt a replica moves only if another expert needs it this many times more, and swaps do the rest.
_MARGIN = 1.5


def balance(
    load: Load, previous: Placement, *, num_nodes: int = 1, num_groups: int = 1, tolerance: float = 0.0095
) -> Placement:
    """Return a placement close to `previous` in which no rank has more than 1 + `tolerance` times the mean load.

    If the search finds none, return the most balanced one that it found. The result is deterministic, so each rank can
    call this by itself.

    Args:
        load: [E], the number of tokens for each logical expert, as from `layer.expert_load()`.
        num_nodes, num_groups: Split the ranks into that many nodes and the experts into that many groups, both by
            consecutive ids, and keep each group on one node. The ranks are then balanced within each node.
    """
    weights = _checked_load(load, previous)
    check_positive("tolerance", tolerance)
    _check_nodes(previous, num_nodes, num_groups)
    ids, ranks = np.array(previous.logical_ids), _ranks_of_slots(previous)
    nodes = ranks // (previous.num_ranks // num_nodes)
    for node, members in enumerate(experts_of_nodes(ids, weights, nodes, num_groups)):
        own = nodes == node
        ids[own] = _balance_node(ids[own], weights, ranks[own] - ranks[own][0], members, tolerance)
    return Placement(_keep_old_slots(ids.tolist(), previous), previous.num_ranks)


def rank_loads(load: Load, placement: Placement) -> Floats:
    """Return the load on each rank. An expert's replicas share its load equally."""
    return _rank_totals(np.array(placement.logical_ids), _checked_load(load, placement), _ranks_of_slots(placement))


def moved_slots(before: Placement, after: Placement) -> int:
    """Return the number of expert replicas that ranks have in `after` and did not have in `before`."""
    held = (Counter(zip(_ranks_of_slots(p).tolist(), p.logical_ids, strict=True)) for p in (after, before))
    return (next(held) - next(held)).total()


def _balance_node(ids: Integers, load: Floats, ranks: Integers, members: Integers, tolerance: float) -> Integers:
    """Return new ids for one node's slots. `members` are the logical experts that the node must hold."""
    mean = load[members].sum() / (ranks[-1] + 1)
    best, best_load = (
        ids,
        _rank_totals(ids, load, ranks).max() if set(ids.tolist()) == set(members.tolist()) else math.inf,
    )
    limit, has_improved = mean * (1 + tolerance), True
    while has_improved and best_load > limit:
        has_improved = False
        for candidate in _replica_candidates(best, load, ranks, members, limit):
            found = even_out(candidate, ids, _load_per_replica(candidate, load), ranks, limit)
            busiest = _rank_totals(found, load, ranks).max()
            if busiest <= limit:
                return found
            if busiest < best_load - mean * tolerance:  # a smaller gain is not worth moving experts for
                best, best_load, has_improved = found, busiest, True
    return best


def _replica_candidates(
    ids: Integers, load: Floats, ranks: Integers, members: Integers, limit: float
) -> Iterator[Integers]:
    """Yield ways to assign the redundant slots, starting with the one that changes the least."""
    one_on_each_rank = np.full(len(load), ranks[-1] + 1)
    yield replicate(ids, load, ranks, members, _MARGIN, one_on_each_rank)
    yield replicate(ids, load, ranks, members, 1, one_on_each_rank)
    # If a few experts have nearly all the load, giving them more replicas than they need only puts two on one rank.
    needed = np.ceil(load / (limit or 1)).clip(1, one_on_each_rank).astype(np.int64)
    yield replicate(drop_surplus(ids, needed), load, ranks, members, 1, needed)


def _load_per_replica(ids: Integers, load: Floats) -> Floats:
    return load / np.maximum(np.bincount(ids, minlength=len(load)), 1)


def _rank_totals(ids: Integers, load: Floats, ranks: Integers) -> Floats:
    return np.bincount(ranks, _load_per_replica(ids, load)[ids]).astype(np.float64)


def _ranks_of_slots(placement: Placement) -> Integers:
    spans = divide(range(len(placement.logical_ids)), placement.num_ranks)
    return np.repeat(np.arange(placement.num_ranks), [len(span) for span in spans])


def _keep_old_slots(ids: list[int], previous: Placement) -> list[int]:
    """Reorder `ids` within each rank, so that an expert that stays on its rank also stays in its slot."""
    ordered = list(previous.logical_ids)
    for span in divide(range(len(ids)), previous.num_ranks):
        unplaced, free = Counter(ids[span.start : span.stop]), []
        for slot in span:
            if unplaced[ordered[slot]]:
                unplaced[ordered[slot]] -= 1
            else:
                free.append(slot)
        for slot, logical_id in zip(free, unplaced.elements(), strict=True):
            ordered[slot] = logical_id
    return ordered


def _checked_load(load: Load, placement: Placement) -> Floats:
    check_type("previous", placement, Placement)
    experts = max(placement.logical_ids) + 1
    try:
        given = np.array(load.tolist() if isinstance(load, torch.Tensor) else load)
        weights = given.astype(np.float64, casting="same_kind")
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"load must be a number for each logical expert: {error}") from error
    if weights.shape != (experts,):
        raise ValueError(f"load has shape {list(weights.shape)}; it must be [logical experts] = [{experts}]")
    if not (np.isfinite(weights.sum()) and weights.min() >= 0):
        raise ValueError("load must be finite and not negative")
    return weights


def _check_nodes(placement: Placement, num_nodes: int, num_groups: int) -> None:
    check_int("num_nodes", num_nodes, 1)
    check_int("num_groups", num_groups, 1)
    experts, ranks = max(placement.logical_ids) + 1, placement.num_ranks
    for name, count, total, what in [
        ("num_nodes", num_nodes, ranks, "ranks"),
        ("num_nodes", num_nodes, num_groups, "groups; set num_groups"),
        ("num_groups", num_groups, experts, "logical experts"),
    ]:
        if total % count:
            raise ValueError(f"{name}={count} does not divide the {total} {what}")
    slots = int((_ranks_of_slots(placement) >= ranks - ranks // num_nodes).sum())
    if slots < experts // num_nodes:
        raise ValueError(f"the last node has {slots} slots, too few for its {experts // num_nodes} experts")
