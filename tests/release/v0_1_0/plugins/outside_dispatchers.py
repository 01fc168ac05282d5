"""A third party's token dispatchers, written against release 0.1.0. Never edit this file."""

import torch
import torch.distributed as dist

from moe_backends.backend import Batch
from moe_backends.parallel.protocol import Dispatcher, DispatchSpec, Exchange
from moe_backends.quantization.formats import Grid
from moe_backends.routes import PhysicalRoutes


class LocalDispatcher(Dispatcher):
    """Every rank is given the same tokens, so nothing is sent and the layer must all-reduce the output."""

    def __init__(self, spec: DispatchSpec) -> None:
        self.owed = (spec.group,)

    def dispatch(self, x: torch.Tensor, routes: PhysicalRoutes, even: bool) -> Exchange:
        return LocalExchange(x, routes)


class LocalExchange:
    def __init__(self, x: torch.Tensor, routes: PhysicalRoutes) -> None:
        self.x, self.routes = x, routes

    def receive(self, addend: torch.Tensor | None) -> tuple[Batch, PhysicalRoutes]:
        return Batch(x=self.x, addend=addend), self.routes

    def combine(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.clone()


class GatheringDispatcher:
    """Each rank has its own tokens. They are all-gathered, and `combine` sums the outputs itself."""

    owed = ()

    def __init__(self, spec: DispatchSpec) -> None:
        assert len(spec.slots) == spec.group.size()
        assert sum(map(len, spec.slots)) == spec.experts.num_local_experts
        assert spec.experts.live_share == 1
        assert spec.inputs is None or isinstance(spec.inputs, Grid)
        self.group, grid = spec.group, spec.inputs
        self.input_format = grid and (grid.element, grid.group_size, grid.scale, grid.group_rows)

    def dispatch(self, x: torch.Tensor, routes: PhysicalRoutes, even: bool) -> Exchange:
        messages = [None] * self.group.size()
        dist.all_gather_object(messages, (x, routes.ids, routes.weights, routes.adapters), self.group)
        assert not even or all(len(message[0]) == len(x) for message in messages)
        return GatheringExchange(self.group, messages)


class GatheringExchange:
    def __init__(self, group: dist.ProcessGroup, messages: list) -> None:
        self.group, self.messages = group, messages

    def receive(self, addend: torch.Tensor | None) -> tuple[Batch, PhysicalRoutes]:
        self.addend = addend
        x, ids, weights, adapters = (
            None if parts[0] is None else torch.cat(parts) for parts in zip(*self.messages, strict=True)
        )
        return Batch(x), PhysicalRoutes(ids=ids, weights=weights, adapters=adapters)

    def combine(self, rows: torch.Tensor) -> torch.Tensor:
        total = rows.to(torch.float32, copy=True)
        dist.all_reduce(total, group=self.group)
        own = total.split([len(message[0]) for message in self.messages])[self.group.rank()]
        return (own if self.addend is None else own + self.addend).to(rows.dtype)
