"""The grid of ranks that share a layer, and operations that succeed on all of them or raise on all."""

import contextlib
import itertools
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self, cast

import torch
import torch.distributed as dist

from moe_backends.base.checks import check_type
from moe_backends.parallel import recovery
from moe_backends.parallel.group import Group
from moe_backends.parallel.options import Parallel


@dataclass
class LayerId:
    """A name for a layer that is the same on all ranks, and tells it from other layers with the same config."""

    name: str
    copies: int = 0

    def __deepcopy__(self, memo: object) -> "LayerId":
        self.copies += 1
        return LayerId(f"{self.name}, copy {self.copies}")


class Ranks:
    """This rank's expert-parallel, tensor-parallel and replica groups.

    Attributes:
        is_alone: Whether the layer was built without any process group.
        axes: Those of the three groups that have more than one rank.
        groups: The process groups of `axes`.
        members: The global ranks of the whole grid. They are known after the first `together`.
    """

    def __init__(self, parallel: Parallel | None) -> None:
        self.options = Parallel() if parallel is None else parallel
        check_type("parallel", self.options, Parallel)
        self.expert = Group(cast(dist.ProcessGroup | None, self.options.expert_group))
        self.tensor = Group(cast(dist.ProcessGroup | None, self.options.tensor_group))
        self.replica = Group(cast(dist.ProcessGroup | None, self.options.replica_group))
        self.is_alone = all(group.process_group is None for group in (self.expert, self.tensor, self.replica))
        self.axes = [group for group in (self.expert, self.tensor, self.replica) if group.size > 1]
        self.groups = [group.process_group for group in self.axes if group.process_group]
        self.members = frozenset[int]()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def gather(self, value: object, device: torch.device) -> list[Any]:
        """Return every rank's `value`, ordered by replica, then by expert rank and then by tensor rank."""
        recovery.check_in_step(self.groups)
        try:
            rows = self.expert.all_gather_json(self.tensor.all_gather_json(value, device), device)
            grids = self.replica.all_gather_json(rows, device)
        except BaseException:
            recovery.report_failed_collective(self.groups)
            raise
        return [each for rows in grids for row in rows for each in row]

    @contextlib.contextmanager
    def together(self, action: str, device: torch.device) -> Iterator[dict[str, object]]:
        """Run a `with` block that must succeed on every rank. If it raises on one rank, all of them raise.

        The block may put values that must be equal on all ranks in the yielded dict. If one differs, all ranks raise
        an error that names its key. `action` names the operation in errors.
        """
        recovery.begin_call(self.groups, action)
        facts: dict[str, object] = {"what they are doing": action}
        grid = self.replica, self.expert, self.tensor
        own = {"rank": 0 if self.is_alone else dist.get_rank(), "place": [group.rank for group in grid]}
        try:
            yield facts
        except Exception as error:
            self.gather(own | {"error": f"{type(error).__name__}: {error}"}, device)
            raise
        except BaseException:  # Ctrl-C must not wait for the other ranks, so this rank skips the gather.
            recovery.report_error(self.groups, action, recovery.Progress())
            raise
        reports = self.gather(own | {"facts": {name: str(fact) for name, fact in facts.items()}}, device)
        places = [list(place) for place in itertools.product(*(range(group.size) for group in grid))]
        if [report["place"] for report in reports] != places or len({r["rank"] for r in reports}) < len(reports):
            axes = "replica_group, expert_group and tensor_group must be the three"
            raise ValueError(
                f"{axes if self.replica.size > 1 else 'expert_group and tensor_group must be the two'} "
                "axes of one grid of ranks, as in a DeviceMesh; "
                f"these give the grid {[report['rank'] for report in reports]}"
            )
        self.members = frozenset(report["rank"] for report in reports)
        for report in reports:
            if "error" in report:
                raise RuntimeError(f"{action} failed on rank {report['rank']}: {report['error']}")
        for name in reports[0]["facts"]:
            for report in reports:
                if report["facts"].get(name) != reports[0]["facts"][name]:
                    first, other = (_quote(each, name) for each in (reports[0], report))
                    raise ValueError(f"the ranks disagree on {name}: {first}, but {other}")


def _quote(report: dict[str, Any], name: str) -> str:
    return f"rank {report['rank']} has {textwrap.shorten(str(report['facts'].get(name)), 300)}"
