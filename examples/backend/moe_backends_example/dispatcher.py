"""dispatcher.py: every rank receives all tokens, and an all-reduce sums the outputs."""

import torch
import torch.distributed as dist

from moe_backends.backend import Batch
from moe_backends.parallel.protocol import DispatchSpec
from moe_backends.routes import PhysicalRoutes


class GatherDispatcher:
    reduce_groups: tuple[dist.ProcessGroup, ...] = ()  # `combine` leaves nothing to sum

    def __init__(self, spec: DispatchSpec) -> None:
        self.group = spec.group

    def dispatch(self, x: torch.Tensor, routes: PhysicalRoutes, even: bool) -> "GatherExchange":
        rank, counts = dist.get_rank(self.group), [len(x)] * dist.get_world_size(self.group)
        if not even:
            dist.all_gather_object(counts, len(x), self.group)
        own = slice(sum(counts[:rank]), sum(counts[: rank + 1]))
        return GatherExchange(self.group, own, sum(counts), x, routes)


class GatherExchange:
    def __init__(
        self, group: dist.ProcessGroup | None, own: slice, total: int, x: torch.Tensor, routes: PhysicalRoutes
    ) -> None:
        self.group, self.own, self.total = group, own, total
        adapters = None if routes.adapters is None else self._gather(routes.adapters)
        routes = PhysicalRoutes(self._gather(routes.ids), self._gather(routes.weights), adapters)
        self.arrived = [(Batch(self._gather(x)), routes)]

    def receive(self, addend: torch.Tensor | None) -> tuple[Batch, PhysicalRoutes]:
        self.addends = [addend]
        return self.arrived.pop()

    def combine(self, rows: torch.Tensor) -> torch.Tensor:
        total, addend = self._sum(rows), self.addends.pop()
        return (total if addend is None else total + addend).to(rows.dtype)

    def combine_backward(self, grad_y: torch.Tensor) -> torch.Tensor:
        return self._gather(grad_y)

    def dispatch_backward(
        self, grad_rows: torch.Tensor, grad_weights: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return self._sum(grad_rows).to(grad_rows.dtype), self._sum(grad_weights)

    def _gather(self, rows: torch.Tensor) -> torch.Tensor:
        """Return the rows of all ranks, by summing tensors that are zero outside each rank's own rows."""
        whole = rows.new_zeros(self.total, *rows.shape[1:])
        whole[self.own] = rows
        dist.all_reduce(whole, group=self.group)
        return whole

    def _sum(self, rows: torch.Tensor) -> torch.Tensor:
        """Return this rank's rows of the float32 sum over all ranks."""
        total = rows.to(torch.float32, copy=True)
        dist.all_reduce(total, group=self.group)
        return total[self.own].clone()
