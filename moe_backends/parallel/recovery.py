"""Keeping ranks in step after a call that raised.

Collectives are matched by their order alone. If one rank skipped a collective and carried on, its tensors would be
summed with another layer's, and nothing would show it. So after an error a rank may go on only if every rank of its
groups left that call at the same point. They compare through the group's store, which needs no collective. A group is
*lost* if they did not, or if one of its collectives failed. Every later call on a lost group raises at once.

A rank can also *defer* an error that the others cannot know of. It stays in step, and raises at the start of a later
call, before any collective. The others then wait in that call, so this rank must repeat it before it makes any other.
"""

import datetime
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, ParamSpec, TypeVar

import torch.distributed as dist
from torch.utils.checkpoint import _StopRecomputationError

TIMEOUT = datetime.timedelta(seconds=30)

_P = ParamSpec("_P")
_T = TypeVar("_T")


class _Deferred(NamedTuple):
    groups: frozenset[dist.ProcessGroup]
    layer_id: object
    message: str


_errors: Counter[dist.ProcessGroup] = Counter()
_unchecked: dict[dist.ProcessGroup, str] = {}
_lost: dict[dist.ProcessGroup, str] = {}
_deferred: list[_Deferred] = []
_to_repeat: dict[dist.ProcessGroup, object] = {}


class CaptureError(ValueError):
    """A call cannot be captured in a graph. A capture runs no collectives, so the ranks are still in step."""


class Progress:
    """How far one call has got among the steps that may run collectives."""

    count = 0  # the steps begun plus the steps finished, so it is odd during a step

    def step(self, function: Callable[_P, _T], *arguments: _P.args, **keywords: _P.kwargs) -> _T:
        self.count += 1
        result = function(*arguments, **keywords)
        self.count += 1
        return result


def report_error(groups: Sequence[dist.ProcessGroup], name: str, progress: Progress) -> None:
    """Tell the other ranks that the call `name` raised here, and at which point. Call it in an `except` block."""
    error, point = sys.exception(), f"{name} {progress.count}"
    # Activation checkpointing raises `_StopRecomputationError` once it has recomputed all the tensors that it needs.
    if isinstance(error, CaptureError | _StopRecomputationError):
        return
    if _is_from_transport(error) or any(group in _lost for group in groups):
        report_failed_collective(groups)  # The store may have died with a rank, so it is not used.
        return
    try:
        for group in groups:
            _errors[group] += 1
            _unchecked[group] = point
            group.get_group_store().set(_key(group, group.rank()), point)
    except RuntimeError:
        _lose(groups, "the group's store could not be reached after an earlier error")


def report_failed_collective(groups: Iterable[dist.ProcessGroup | None]) -> None:
    """Give up on `groups`, since this rank cannot tell how far the others got. Call it in an `except` block."""
    _lose(groups, f"an earlier collective failed on this rank with {sys.exception()!r}")


def defer_error(groups: Sequence[dist.ProcessGroup], layer_id: object, message: str) -> None:
    """Make `begin_call` raise `message` at this layer's next forward call, or sooner at a call of another kind."""
    _deferred.append(_Deferred(frozenset(groups), layer_id, message))


def begin_call(groups: Sequence[dist.ProcessGroup], call: object) -> None:
    """Raise if the ranks are out of step, or if a deferred error is due.

    Args:
        call: The layer's `LayerId` for a forward call. For any other call, a string that all ranks agree on.
    """
    if _to_repeat and all(_to_repeat.get(group) == call for group in groups):
        for group in groups:
            del _to_repeat[group]
    check_in_step(groups)
    if _deferred:
        pending = [error for error in _deferred if error.groups.intersection(groups)]
        if due := [error for error in pending if isinstance(call, str) or error.layer_id == call]:
            _deferred[:] = [error for error in _deferred if error not in pending]
            _to_repeat.update(dict.fromkeys(groups, call))
            raise ValueError(f"{due[0].message}. The present call has not started: repeat it before making any other")


def check_in_step(groups: Sequence[dist.ProcessGroup]) -> None:
    """Raise unless this rank's next collective on `groups` is the one that the other ranks expect."""
    if not (_lost or _unchecked or _to_repeat):
        return
    _raise_if_lost(groups)
    for group in groups:
        if group in _to_repeat:
            raise RuntimeError(
                "the other ranks are waiting in the call that reported an earlier overflow on this rank; "
                "repeat that call, on the same layer, before making any other"
            )
        if group in _unchecked:
            if not _all_reported(group, _unchecked[group]):
                _lose(groups, "an earlier call raised on this rank but not at the same point on all")
            del _unchecked[group]
            _raise_if_lost(groups)


def _all_reported(group: dist.ProcessGroup, point: str) -> bool:
    store, keys = group.get_group_store(), [_key(group, rank) for rank in range(group.size())]
    try:
        store.wait(keys, TIMEOUT)
        return {store.get(key).decode() for key in keys} == {point}
    except RuntimeError:
        return False


def _is_from_transport(error: BaseException | None) -> bool:
    """Recognize the failure of a collective that a user's dispatcher ran. gloo has no exception class of its own."""
    is_gloos = isinstance(error, RuntimeError) and re.search(r"gloo[/\\]transport", str(error)) is not None
    return is_gloos or isinstance(error, dist.DistError)


def _lose(groups: Iterable[dist.ProcessGroup | None], reason: str) -> None:
    for group in groups:
        if group is not None and group.size() > 1:
            _lost.setdefault(group, reason)


def _raise_if_lost(groups: Sequence[dist.ProcessGroup]) -> None:
    for group in groups:
        if group in _lost:
            raise RuntimeError(
                f"{_lost[group]}, so the ranks are out of step; create new process groups and build the layers again"
            )


def _key(group: dist.ProcessGroup, rank: int) -> str:
    return f"moe_backends/error/{_errors[group]}/{rank}"
