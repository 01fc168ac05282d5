"""Evening out bins of a fixed number of items, by as few swaps as will do."""

import numpy as np
import numpy.typing as npt

Integers = npt.NDArray[np.int64]
Floats = npt.NDArray[np.float64]

_MOST_TRIED = 32


def even_out(items: Integers, before: Integers, weights: Floats, bins: Integers, limit: float) -> Integers:
    """Swap entries of `items` until no bin weighs more than `limit`, or no swap lightens the heaviest.

    `bins` has each entry's bin and `weights` each item's weight. A swap is the one that leaves the heaviest bin and
    its partner lightest. Among those that bring both under the limit, it prefers entries that already differ from
    `before`, since moving those again is free. None puts an item beside a copy of itself.
    """
    items, weight = items.copy(), weights[items]
    totals = np.bincount(bins, weight)
    held = np.zeros((len(totals), len(weights)), np.int64)
    np.add.at(held, (bins, items), 1)
    while totals[heaviest := totals.argmax()] > limit:
        (own,) = np.nonzero(bins == heaviest)
        if len(own) > _MOST_TRIED:  # evenly from its lightest to its heaviest
            own = own[weight[own].argsort()[np.linspace(0, len(own) - 1, _MOST_TRIED).astype(np.int64)]]
        shift = weight[own, None] - weight
        outcome = np.maximum(totals[heaviest] - shift, totals[bins] + shift)
        outcome[(held[heaviest, items] > 0) | (held[:, items[own]].T[:, bins] > 0)] = np.inf
        is_free = (items != before).astype(np.int64)
        saving = (outcome <= limit) * (is_free[own, None] + is_free) * limit
        row, other = divmod(int((outcome - saving).argmin()), len(items))
        if outcome[row, other] >= totals[heaviest] * (1 - 1e-9):
            break
        for entry, partner in ((own[row], other), (other, own[row])):
            totals[bins[entry]] += weight[partner] - weight[entry]
            held[bins[entry], items[entry]] -= 1
            held[bins[entry], items[partner]] += 1
        for values in (items, weight):
            values[own[row]], values[other] = values[other], values[own[row]]
    return items
