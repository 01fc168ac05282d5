"""Keeping each group of experts within one node."""

import numpy as np

from moe_backends.balancing.swaps import Floats, Integers, even_out

_WORTH_MOVING = 0.05  # a swap of two groups moves many experts, so it must take this much off the busiest node


def experts_of_nodes(ids: Integers, load: Floats, nodes: Integers, num_groups: int) -> Integers:
    """[nodes, experts in each]. `nodes` has each slot's node. A group starts from the node with most of its slots."""
    num_nodes, size = int(nodes[-1]) + 1, len(load) // num_groups
    held = np.zeros((num_nodes, num_groups), np.int64)
    np.add.at(held, (nodes, ids // size), 1)
    homes = np.full(num_groups, -1)
    for entry in np.argsort(-held, axis=None, kind="stable"):
        node, group = divmod(int(entry), num_groups)
        if homes[group] < 0 and (homes == node).sum() < num_groups // num_nodes:
            homes[group] = node

    stayed, weights = np.argsort(homes, kind="stable"), load.reshape(num_groups, size).sum(1)
    moved = even_out(stayed, stayed, weights, homes[stayed], weights.sum() / num_nodes * (1 + _WORTH_MOVING))
    before, after = (np.bincount(homes[stayed], weights[groups]).max() for groups in (stayed, moved))
    groups = moved if after < before * (1 - _WORTH_MOVING) else stayed
    return (groups[:, None] * size + np.arange(size)).reshape(num_nodes, -1)
