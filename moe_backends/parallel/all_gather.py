"""The all-gather dispatcher. Each rank has its own tokens and receives all. A reduce-scatter sums the outputs."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from moe_backends.backend import Batch
from moe_backends.parallel.group import Group
from moe_backends.parallel.message import Message
from moe_backends.parallel.protocol import DispatchSpec, Exchange
from moe_backends.routes import PhysicalRoutes


class AllGather:
    reduce_groups: tuple[dist.ProcessGroup, ...] = ()

    def __init__(self, spec: DispatchSpec) -> None:
        self._group = Group(spec.group)

    def dispatch(self, x: torch.Tensor, routes: PhysicalRoutes, even: bool) -> Exchange:
        counts = [len(x)] * self._group.size if even else self._group.all_gather_counts(len(x), x.device)
        return AllGatherExchange(self._group, Message(x, routes, None), counts)


class AllGatherExchange:
    def __init__(self, group: Group, message: Message, counts: Sequence[int]) -> None:
        self._group, self._message, self._counts = group, message, counts
        self._arrival = group.all_gather(message.rows, counts)

    def receive(self, addend: torch.Tensor | None) -> tuple[Batch, PhysicalRoutes]:
        self._addend = addend
        x, routes = self._message.read(self._arrival())
        del self._message, self._arrival
        return Batch(x), routes

    def combine(self, rows: torch.Tensor) -> torch.Tensor:
        addend, self._addend = self._addend, None
        return self._reduce_scatter(rows, addend)

    def combine_backward(self, grad_y: torch.Tensor) -> torch.Tensor:
        return self._group.all_gather(grad_y, self._counts)()

    def dispatch_backward(
        self, grad_rows: torch.Tensor, grad_weights: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return self._reduce_scatter(grad_rows, None), self._reduce_scatter(grad_weights, None)

    def _reduce_scatter(self, rows: torch.Tensor, addend: torch.Tensor | None) -> torch.Tensor:
        """Do an all-to-all and a local sum. That moves as many bytes as a ring, and sums in float32."""
        ranks, own = self._group.size, self._counts[self._group.rank]
        terms = self._group.all_to_all(rows, self._counts, [own] * ranks)()
        return sum_terms(terms.unflatten(0, (ranks, own)), addend)


def sum_terms(terms: torch.Tensor, addend: torch.Tensor | None) -> torch.Tensor:
    """Sum terms [n, T, H] and `addend` in float32, and round once to [T, H]."""
    total = terms.sum(0, dtype=torch.float32)
    return (total if addend is None else total + addend).to(terms.dtype)
