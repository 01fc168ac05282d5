"""How each of a layer's tensors is spread over ranks."""

from typing import NamedTuple

import torch

from moe_backends.backend import CanonicalExperts
from moe_backends.layer.parts import Parts
from moe_backends.layer.trainable import SHARDED_DIMS
from moe_backends.parallel.group import Group
from moe_backends.parallel.sharding import Cut
from moe_backends.specs import experts_specs


class Spread(NamedTuple):
    """One rank's tensor of the routed experts, the shared expert or the trainable adapter.

    Attributes:
        has_slots: Whether it has a row for each local slot.
        groups: The groups whose ranks hold other parts of it. On other groups, all ranks have the same values.
        cut: Which shard it is, or None if it is not sharded or is in a backend's own layout.
        is_zero: Whether it is down's bias on a shard other than the first, which only holds zeros.
        is_opaque: Whether it may be sharded, in a layout that only its backend knows.
    """

    tensor: torch.Tensor
    has_slots: bool
    groups: list[Group]
    cut: Cut | None = None
    is_zero: bool = False
    is_opaque: bool = False


def spreads(parts: Parts, as_stored: bool = False) -> dict[str, Spread]:
    """Return the tensors that the layer owns, except the router's, by their keys in its state dict.

    With `as_stored`, repacked experts are described as the state dict has them.
    """
    dispatcher, found = parts.dispatcher, {}
    modules = {"experts": parts.experts, "shared": parts.shared}
    specs, shard_groups = experts_specs(parts.config), dispatcher.shard_groups
    for (prefix, module), spec, groups in zip(modules.items(), specs, shard_groups, strict=False):
        assert module is not None
        shard, has_slots = module.shard, module is parts.experts
        is_canonical = isinstance(module.runner.experts, CanonicalExperts) or (as_stored and module.is_repacked)
        is_opaque = not (shard.is_whole or is_canonical)
        for name, tensor in () if module.lender else (module.stored if as_stored else module.weights).items():
            cut = None if is_opaque or shard.is_whole else shard.cut(spec, name)
            is_split = cut is not None or is_opaque or name == "down_bias"
            own = [*dispatcher.slot_groups * has_slots, *groups * is_split]
            is_zero = name == "down_bias" and shard.start > 0
            found[f"{prefix}.{name}"] = Spread(tensor, has_slots, own, cut, is_zero, is_opaque)

    shard, trainable = parts.experts.shard, None if parts.adapters is None else parts.adapters.trainable
    for name, tensor in () if trainable is None else trainable.factors.items():
        assert trainable is not None
        has_slots, is_split = name not in trainable.shared, name in SHARDED_DIMS and not shard.is_whole
        cut = Cut(SHARDED_DIMS[name] - 1, 1, shard.start, shard.end, shard.width) if is_split else None
        own = [*dispatcher.slot_groups * has_slots, *shard_groups[0] * is_split]
        found[f"adapters.trainable.{name}"] = Spread(tensor, has_slots, own, cut)
    return found
