"""Keeping ranks in step after a call that raised.

Collectives pair up by their order alone. A rank that skipped one and carried on would be summed with another layer's
tokens, and nothing would show it. So it goes on only if all ranks of its groups left that call at the same place. They
tell each other through the group's store, outside the order of collectives.
"""

import datetime
import traceback
from collections import Counter
from collections.abc import Iterable

import torch.distributed as dist

PATIENCE = datetime.timedelta(seconds=30)

_errors: Counter[dist.ProcessGroup] = Counter()
_unsettled: dict[dist.ProcessGroup, str] = {}


def leave(groups: Iterable[dist.ProcessGroup], layer: str, error: BaseException) -> None:
    """Say that a call of `layer` raised on this rank, and at which of the layer's own steps."""
    frames = traceback.extract_tb(error.__traceback__)
    place = f"{layer} {[frame.lineno for frame in frames if frame.filename == frames[0].filename]}"
    for group in groups:
        _errors[group] += 1
        _unsettled[group] = place
        group.get_group_store().set(_key(group, group.rank()), place)


def rejoin(groups: Iterable[dist.ProcessGroup]) -> None:
    """Call this before any collective."""
    for group in groups if _unsettled else ():
        if group in _unsettled:
            store, keys = group.get_group_store(), [_key(group, rank) for rank in range(group.size())]
            try:
                store.wait(keys, PATIENCE)
                is_in_step = {store.get(key).decode() for key in keys} == {_unsettled[group]}
            except RuntimeError:
                is_in_step = False
            if not is_in_step:
                raise RuntimeError(
                    "an earlier call raised on this rank but not alike on all, so the ranks are out of step; "
                    "build the layers anew on new process groups"
                )
            del _unsettled[group]


def _key(group: dist.ProcessGroup, rank: int) -> str:
    return f"moe_backends/error/{_errors[group]}/{rank}"
