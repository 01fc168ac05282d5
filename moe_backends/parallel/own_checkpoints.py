"""Distributed checkpoints in which each rank keeps its own state dict, under its own key or in its own folder.

The parts under such a key never make a whole, so they are stored as the plain tensors that release 0.1.0 stored, with
the `RankRecord` that keeps another rank from loading them. Only the coordinator of a save can tell, since it sees every
rank's keys. A load can tell by the stored sizes. Importing this module teaches both to torch's default planners.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.planner import SavePlan, WriteItem
from torch.distributed.checkpoint.planner_helpers import _create_write_item_for_tensor

from moe_backends.base.patching import Method, wrap_method
from moe_backends.parallel.tensor_part import RankRecord, TensorPart, plain

_Path = tuple[Any, ...]


@dataclass(frozen=True)
class _Offer(WriteItem):
    """A rank's offer to write a value as a plain tensor. `place` and `refusal` are as in `Geometry`."""

    place: int = 0
    refusal: str = ""


def _wraps(owner: type, name: str) -> Callable[[Method], None]:
    return functools.partial(wrap_method, owner, name)


@_wraps(DefaultSavePlanner, "set_up_planner")
def _set_up_save(stock: Method, self: Any, state_dict: Any, *arguments: Any, **keywords: Any) -> None:
    stock(self, state_dict, *arguments, **keywords)
    self._rank_records = {}
    for key, path, record in _records(state_dict) if self.flatten_state_dict else ():
        self._rank_records[key], self.mappings[key] = record, path


@_wraps(DefaultSavePlanner, "create_local_plan")
def _offer(stock: Method, self: Any) -> Any:
    state = self.state_dict
    values = _placed(state) | getattr(self, "_rank_records", {})
    if not values or type(self).create_global_plan is not DefaultSavePlanner.create_global_plan:
        return stock(self)
    self.state_dict = {key: each for key, each in state.items() if not (key in values and each.geometry.refusal)}
    try:
        plan = stock(self)
    finally:
        self.state_dict = state
    offers = [
        _Offer(
            **vars(_create_write_item_for_tensor(key, plain(each))),
            place=each.geometry.place,
            refusal=each.geometry.refusal,
        )
        for key, each in values.items()
    ]
    return replace(plan, items=[*plan.items, *offers]) if plan.usable else plan


@_wraps(DefaultSavePlanner, "_create_global_plan")
def _choose(stock: Method, self: Any, all_plans: list[SavePlan]) -> Any:
    """Take the offers for the keys under which all ranks have the same part, and drop the others."""
    offers = [item for plan in all_plans for item in plan.items if isinstance(item, _Offer)]
    places = defaultdict(set)
    for offer in offers:
        places[offer.index.fqn].add(offer.place)
    own = {key for key, found in places.items() if len(found) == 1}
    for offer in offers:
        if offer.refusal and offer.index.fqn not in own:
            raise ValueError(f"{offer.refusal}; save each rank's own state dict with torch.save instead")
    chosen = [
        [item for item in plan.items if isinstance(item, _Offer) == (item.index.fqn in own)] for plan in all_plans
    ]
    return stock(self, [replace(plan, items=items) for plan, items in zip(all_plans, chosen, strict=True)])


@_wraps(DefaultSavePlanner, "resolve_data")
def _resolve(stock: Method, self: Any, write_item: WriteItem) -> Any:
    if not isinstance(write_item, _Offer):
        return stock(self, write_item)
    key = write_item.index.fqn
    value = self.state_dict[key] if key in self.state_dict else self._rank_records[key]
    return self.transform_object(write_item, plain(value))


@_wraps(DefaultLoadPlanner, "set_up_planner")
def _set_up_load(stock: Method, self: Any, *arguments: Any, **keywords: Any) -> None:
    stock(self, *arguments, **keywords)
    stored, parts = getattr(self.metadata, "state_dict_metadata", {}), _placed(self.state_dict)
    own = {
        part.geometry.layer
        for key, part in parts.items()
        if getattr(stored.get(key), "size", None) == part.shape != part.geometry.size
    }
    records = {key: each for key, _, each in _records(self.original_state_dict) if key in stored} if own else {}
    self.state_dict.update({key: plain(each) for key, each in (parts | records).items() if each.geometry.layer in own})


def _placed(state: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: each for key, each in state.items() if isinstance(each, TensorPart) and each.geometry.place is not None
    }


def _records(value: object, path: _Path = ()) -> Iterator[tuple[str, _Path, Any]]:
    """Yield each record of a nested state dict, after the key and the path that DCP would give it."""
    if isinstance(value, RankRecord):
        if value.geometry.place is not None:
            yield ".".join(map(str, path)), path, value
    elif isinstance(value, Mapping):
        for key, each in value.items():
            yield from _records(each, (*path, str(key)))
    elif isinstance(value, list):
        for index, each in enumerate(value):
            yield from _records(each, (*path, index))
