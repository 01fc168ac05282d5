"""Choosing which experts get the redundant slots."""

import numpy as np

from moe_backends.balancing.swaps import Floats, Integers


def drop_surplus(ids: Integers, max_copies: Integers) -> Integers:
    """Return `ids` with -1 in place of each expert's replicas beyond its `max_copies`."""
    order = np.argsort(ids, kind="stable")
    earlier_copies = np.empty_like(ids)
    earlier_copies[order] = np.arange(len(ids)) - np.searchsorted(ids[order], ids[order])
    return np.where(earlier_copies < max_copies[ids], ids, -1)


def replicate(
    ids: Integers, load: Floats, ranks: Integers, members: Integers, margin: float, max_copies: Integers
) -> Integers:
    """Fill the slots with the experts in `members`, each at least once, changing as few of `ids` as possible.

    An id of -1 is a free slot. A slot passes from a donor to a receiver while the receiver's load per replica is over
    `margin` times what the donor's would become. Slots that no expert can take without exceeding its `max_copies` go to
    the least loaded experts, where they do the least harm.
    """
    is_member = np.zeros(len(load), bool)
    is_member[members] = True
    ids = np.where(is_member[ids] & (ids >= 0), ids, -1)
    copies = np.bincount(ids[ids >= 0], minlength=len(load))
    while True:
        per_copy = load / np.maximum(copies, 1)
        need = np.select([~is_member, copies == 0, copies >= max_copies], [-np.inf, np.inf, -per_copy], per_copy)
        loss = np.select([copies < 2, copies > max_copies], [np.inf, 0], load / np.maximum(copies - 1, 1))
        receiver, donor = need.argmax(), loss.argmin() if ids.min() >= 0 else -1
        if donor >= 0 and need[receiver] <= margin * loss[donor]:
            return ids
        # A second replica on one rank is useless, so prefer ranks without the receiver, and then the least loaded.
        (slots,), totals = np.nonzero(ids == donor), np.bincount(ranks, np.where(ids < 0, 0, per_copy[ids]))
        has_receiver = np.bincount(ranks, ids == receiver)
        ids[slots[np.lexsort((totals[ranks[slots]], has_receiver[ranks[slots]]))[0]]] = receiver
        copies[receiver] += 1
        if donor >= 0:
            copies[donor] -= 1
