"""The replicated dispatcher. Every rank already has every token, so nothing moves and an all-reduce follows."""

from dataclasses import dataclass

import torch
import torch.distributed as dist

from moe_backends.backend import Batch
from moe_backends.parallel.protocol import DispatchSpec, Exchange
from moe_backends.routes import PhysicalRoutes


class Replicated:
    reduce_groups: tuple[dist.ProcessGroup, ...]

    def __init__(self, spec: DispatchSpec) -> None:
        self.reduce_groups = (spec.group,) if spec.group is not None and spec.group.size() > 1 else ()

    def dispatch(self, x: torch.Tensor, routes: PhysicalRoutes, even: bool) -> Exchange:
        return _InPlace(x, routes)


@dataclass(frozen=True)
class _InPlace:
    x: torch.Tensor
    routes: PhysicalRoutes

    def receive(self, addend: torch.Tensor | None) -> tuple[Batch, PhysicalRoutes]:
        return Batch(self.x, addend), self.routes

    def combine(self, rows: torch.Tensor) -> torch.Tensor:
        return rows
