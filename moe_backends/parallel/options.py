"""How a user asks for a parallel layout."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from moe_backends.base.checks import check_choice, check_int, check_type
from moe_backends.parallel.all_gather import AllGather
from moe_backends.parallel.all_to_all import AllToAll
from moe_backends.parallel.protocol import Dispatcher, DispatchSpec
from moe_backends.parallel.replicated import Replicated

Build = Callable[[DispatchSpec], Dispatcher]
DISPATCHERS: Mapping[str, Build] = {"replicated": Replicated, "all-gather": AllGather, "all-to-all": AllToAll}


@dataclass(frozen=True)
class Parallel:
    """The ranks that share a layer.

    Attributes:
        expert_group: For expert parallelism: its ranks hold different experts. A process group or a 1-D DeviceMesh.
        tensor_group: For tensor parallelism: its ranks shard the same experts. Only this rank is in both groups.
        dispatch: "replicated", where every rank is given the same tokens; "all-gather" or "all-to-all", where each
            rank of the expert group has its own; or a function that builds a `Dispatcher`.
        sequence_parallel: The ranks of the tensor group have their own tokens too.
        capacity: The most tokens that a rank will be given. Exchanges then have a fixed size and can be captured.
        round_per_shard: Shard the experts even if the format has one activation scale per token. Each shard then
            computes its own scale, which changes the output by the format's quantization error.
        replica_group: For training: its ranks hold the same part of the layer, and have different tokens. The layer
            sums gradients and load counts over them too.
        average_gradients: Whether parameters get the gradient of the mean of the ranks' losses, or of their sum. By
            default it is the mean if DDP or FSDP2 averages the model's other gradients over these ranks.
    """

    expert_group: dist.ProcessGroup | DeviceMesh | None = None
    tensor_group: dist.ProcessGroup | DeviceMesh | None = None
    dispatch: str | Build = "replicated"
    _: KW_ONLY
    sequence_parallel: bool = False
    capacity: int | None = None
    round_per_shard: bool = False
    replica_group: dist.ProcessGroup | DeviceMesh | None = None
    average_gradients: bool | None = None

    def __post_init__(self) -> None:
        for name in ("expert_group", "tensor_group", "replica_group"):
            object.__setattr__(self, name, process_group(name, getattr(self, name)))
        if not callable(self.dispatch):
            check_choice("dispatch", self.dispatch, DISPATCHERS)
        check_type("sequence_parallel", self.sequence_parallel, bool)
        check_type("round_per_shard", self.round_per_shard, bool)
        if self.average_gradients is not None:
            check_type("average_gradients", self.average_gradients, bool)
        if self.capacity is not None:
            check_int("capacity", self.capacity, 1)
        if self.sequence_parallel and self.dispatch == "replicated":
            raise ValueError(
                'sequence_parallel gives ranks different tokens, so it needs dispatch="all-gather" or "all-to-all"'
            )

    @property
    def settings(self) -> dict[str, object]:
        """The options that must be the same on every rank."""
        named = {name: value for name, value in vars(self).items() if not name.endswith("_group")}
        if callable(self.dispatch):
            named["dispatch"] = getattr(self.dispatch, "__qualname__", type(self.dispatch).__qualname__)
        return named


def process_group(name: str, group: Any) -> dist.ProcessGroup | None:
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(f"{name} is a mesh of {group.ndim} dimensions; pass one of them, as in mesh['experts']")
        return group.get_group()
    if group is None or isinstance(group, dist.ProcessGroup):
        return group
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"this rank is not a member of {name}; pass the group that it belongs to")
    raise TypeError(f"{name} must be a process group, a DeviceMesh or None, got {type(group).__name__}")
