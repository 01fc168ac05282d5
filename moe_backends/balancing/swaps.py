"""Balancing bins that each hold a fixed number of items, with as few swaps as possible."""

import numpy as np
import numpy.typing as npt

Integers = npt.NDArray[np.int64]
Floats = npt.NDArray[np.float64]

_MAX_CANDIDATES = 32


def even_out(items: Integers, before: Integers, weights: Floats, bins: Integers, limit: float) -> Integers:
    """Swap entries of `items` until no bin weighs more than `limit`, or no swap makes the heaviest bin lighter.

    `bins` has each entry's bin and `weights` each item's weight. Each step takes the swap that minimizes the heavier of
    the heaviest bin and its partner. Among swaps that bring both under the limit, it prefers entries that already
    differ from `before`, because moving those again is free. No swap puts two copies of an item in one bin.
    """
    items, weight = items.copy(), weights[items]
    totals = np.bincount(bins, weight)
    counts = np.zeros((len(totals), len(weights)), np.int64)
    np.add.at(counts, (bins, items), 1)
    while totals[heaviest := totals.argmax()] > limit:
        (own,) = np.nonzero(bins == heaviest)
        if len(own) > _MAX_CANDIDATES:  # sample evenly from its lightest entry to its heaviest
            own = own[weight[own].argsort()[np.linspace(0, len(own) - 1, _MAX_CANDIDATES).astype(np.int64)]]
        shift = weight[own, None] - weight
        outcome = np.maximum(totals[heaviest] - shift, totals[bins] + shift)
        outcome[(counts[heaviest, items] > 0) | (counts[:, items[own]].T[:, bins] > 0)] = np.inf
        is_free = (items != before).astype(np.int64)
        saving = (outcome <= limit) * (is_free[own, None] + is_free) * limit
        row, other = divmod(int((outcome - saving).argmin()), len(items))
        if outcome[row, other] >= totals[heaviest] * (1 - 1e-9):
            break
        for entry, partner in ((own[row], other), (other, own[row])):
            totals[bins[entry]] += weight[partner] - weight[entry]
            counts[bins[entry], items[entry]] -= 1
            counts[bins[entry], items[partner]] += 1
        for values in (items, weight):
            values[own[row]], values[other] = values[other], values[own[row]]
    return items
