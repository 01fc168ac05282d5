"""Keeping ranks in step after a call that raised.

Collectives are matched by their order alone. If one rank skipped a collective and carried on, its tensors would be
summed with another layer's, and nothing would show it. So after an error a rank may go on only if every rank of its
groups left that call at the same point. They compare through the group's store, which needs no collective.
"""

import datetime
from collections import Counter
from collections.abc import Callable, Iterable
from typing import ParamSpec, TypeVar

import torch.distributed as dist

TIMEOUT = datetime.timedelta(seconds=30)

_P = ParamSpec("_P")
_T = TypeVar("_T")
_errors: Counter[dist.ProcessGroup] = Counter()
_unchecked: dict[dist.ProcessGroup, str] = {}


class Progress:
    """How far one call has got among the steps that may run collectives."""

    count = 0  # the steps begun plus the steps finished, so it is odd during a step

    def step(self, function: Callable[_P, _T], *arguments: _P.args, **keywords: _P.kwargs) -> _T:
        self.count += 1
        result = function(*arguments, **keywords)
        self.count += 1
        return result


def report_error(groups: Iterable[dist.ProcessGroup], layer_id: str, progress: Progress) -> None:
    """Tell the other ranks that a call of this layer raised here, and at which point."""
    point = f"{layer_id} {progress.count}"
    for group in groups:
        _errors[group] += 1
        _unchecked[group] = point
        group.get_group_store().set(_key(group, group.rank()), point)


def check_in_step(groups: Iterable[dist.ProcessGroup]) -> None:
    """Raise unless every rank reported this rank's last error at the same point. Call it before any collective."""
    for group in groups if _unchecked else ():
        if group in _unchecked:
            store, keys = group.get_group_store(), [_key(group, rank) for rank in range(group.size())]
            try:
                store.wait(keys, TIMEOUT)
                is_in_step = {store.get(key).decode() for key in keys} == {_unchecked[group]}
            except RuntimeError:
                is_in_step = False
            if not is_in_step:
                raise RuntimeError(
                    "an earlier call raised on this rank but not at the same point on all, so the ranks are out of "
                    "step; create new process groups and build the layers again"
                )
            del _unchecked[group]


def _key(group: dist.ProcessGroup, rank: int) -> str:
    return f"moe_backends/error/{_errors[group]}/{rank}"
