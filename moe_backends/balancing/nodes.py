"""Keeping each group of experts within one node."""

import numpy as np

from moe_backends.balancing.swaps import Floats, Integers, even_out

# Swapping two groups moves many experts, so it must reduce the busiest node's load by at least this fraction.
_MIN_GAIN = 0.05


def experts_of_nodes(ids: Integers, load: Floats, nodes: Integers, num_groups: int) -> Integers:
    """Return the logical experts for each node, as [nodes, experts per node].

    `ids` and `nodes` give each slot's expert and node. A group starts on the node that already has most of its slots.
    """
    num_nodes, size = int(nodes[-1]) + 1, len(load) // num_groups
    slot_counts = np.zeros((num_nodes, num_groups), np.int64)
    np.add.at(slot_counts, (nodes, ids // size), 1)
    node_of_group = np.full(num_groups, -1)
    for entry in np.argsort(-slot_counts, axis=None, kind="stable"):
        node, group = divmod(int(entry), num_groups)
        if node_of_group[group] < 0 and (node_of_group == node).sum() < num_groups // num_nodes:
            node_of_group[group] = node

    current, weights = np.argsort(node_of_group, kind="stable"), load.reshape(num_groups, size).sum(1)
    swapped = even_out(current, current, weights, node_of_group[current], weights.sum() / num_nodes * (1 + _MIN_GAIN))
    before, after = (np.bincount(node_of_group[current], weights[groups]).max() for groups in (current, swapped))
    groups = swapped if after < before * (1 - _MIN_GAIN) else current
    return (groups[:, None] * size + np.arange(size)).reshape(num_nodes, -1)
