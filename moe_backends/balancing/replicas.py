"""Which experts get the spare slots."""

import numpy as np

from moe_backends.balancing.swaps import Floats, Integers


def without_surplus(ids: Integers, most: Integers) -> Integers:
    """`ids` with -1 in place of each expert's copies beyond its `most`."""
    order = np.argsort(ids, kind="stable")
    earlier_copies = np.empty_like(ids)
    earlier_copies[order] = np.arange(len(ids)) - np.searchsorted(ids[order], ids[order])
    return np.where(earlier_copies < most[ids], ids, -1)


def replicate(
    ids: Integers, load: Floats, ranks: Integers, members: Integers, margin: float, most: Integers
) -> Integers:
    """Fill the slots with `members` only, each at least once, changing few of `ids`, in which -1 is a free slot.

    A replica goes to another expert while that one's copies each carry over `margin` times what the loser's then would.
    Spare slots that no expert can take without passing its `most` copies go to the coldest, where they do least harm.
    """
    is_member = np.zeros(len(load), bool)
    is_member[members] = True
    ids = np.where(is_member[ids] & (ids >= 0), ids, -1)
    copies = np.bincount(ids[ids >= 0], minlength=len(load))
    while True:
        per_copy = load / np.maximum(copies, 1)
        need = np.select([~is_member, copies == 0, copies >= most], [-np.inf, np.inf, -per_copy], per_copy)
        loss = np.select([copies < 2, copies > most], [np.inf, 0], load / np.maximum(copies - 1, 1))
        winner, loser = need.argmax(), loss.argmin() if ids.min() >= 0 else -1
        if loser >= 0 and need[winner] <= margin * loss[loser]:
            return ids
        # A second copy on one rank is of no use, so look first at ranks that have none, then at the lightest.
        (slots,), totals = np.nonzero(ids == loser), np.bincount(ranks, np.where(ids < 0, 0, per_copy[ids]))
        has_winner = np.bincount(ranks, ids == winner)
        ids[slots[np.lexsort((totals[ranks[slots]], has_winner[ranks[slots]]))[0]]] = winner
        copies[winner] += 1
        if loser >= 0:
            copies[loser] -= 1
