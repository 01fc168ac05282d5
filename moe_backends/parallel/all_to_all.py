"""The all-to-all dispatcher. Each rank has its own tokens, and sends each once to every rank that needs it."""

import torch
import torch.distributed as dist
import torch.nn.functional as F

from moe_backends.backend import Batch
from moe_backends.parallel.all_gather import AllGatherExchange, sum_terms
from moe_backends.parallel.group import Group
from moe_backends.parallel.message import Message
from moe_backends.parallel.protocol import DispatchSpec, Exchange
from moe_backends.routes import SKIP, PhysicalRoutes


class AllToAll:
    reduce_groups: tuple[dist.ProcessGroup, ...] = ()

    def __init__(self, spec: DispatchSpec) -> None:
        self._group, self._inputs, self._ends = Group(spec.group), spec.inputs, [slots.stop for slots in spec.slots]

    def dispatch(self, x: torch.Tensor, routes: PhysicalRoutes, even: bool) -> Exchange:
        group, message = self._group, Message(x, routes, self._inputs)
        if even:  # Without counts on the host, every rank must be able to receive every token.
            return AllGatherExchange(group, message, [len(x)] * group.size)
        # An id that is out of range goes to rank 0, which returns NaN for its token.
        owners = torch.bucketize(routes.ids.long(), torch.tensor(self._ends, device=x.device), right=True)
        wanted = torch.zeros((group.size + 1, len(x)), dtype=torch.bool, device=x.device)
        wanted.scatter_(0, owners.masked_fill(routes.ids == SKIP, group.size).T, True)
        return _AllToAllExchange(group, message, wanted[:-1], routes.ids.shape[1])


class _AllToAllExchange:
    """An exchange of uneven size. `wanted`, bool [ranks, T], says which ranks need each token."""

    def __init__(self, group: Group, message: Message, wanted: torch.Tensor, top_k: int) -> None:
        self._group, self._message = group, message
        counts, ones = wanted.sum(1), [1] * group.size
        self._sent, self._received = torch.stack([counts, group.all_to_all(counts, ones, ones)()]).tolist()
        total = sum(self._sent)
        # `nonzero` has a second host sync, but an NPU would run `nonzero_static` on the CPU.
        self._tokens = (wanted.nonzero_static(size=total) if wanted.is_cuda else wanted.nonzero())[:, 1]
        self._arrival = group.all_to_all(message.rows[self._tokens], self._sent, self._received)
        # The index of each token's terms among the returned rows, in rank order. Index `total` is a row of zeros.
        places = (wanted.flatten().cumsum(0) - 1).view(wanted.shape).where(wanted, total)
        self._places = places.topk(min(top_k, group.size), 0, largest=False).values

    def receive(self, addend: torch.Tensor | None) -> tuple[Batch, PhysicalRoutes]:
        self._addend = addend
        x, routes = self._message.read(self._arrival())
        del self._message, self._arrival
        return Batch(x), routes

    def combine(self, rows: torch.Tensor) -> torch.Tensor:
        addend, self._addend = self._addend, None
        return self._send_back(rows, addend)

    def combine_backward(self, grad_y: torch.Tensor) -> torch.Tensor:
        return self._group.all_to_all(grad_y[self._tokens], self._sent, self._received)()

    def dispatch_backward(
        self, grad_rows: torch.Tensor, grad_weights: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return self._send_back(grad_rows, None), self._send_back(grad_weights, None)

    def _send_back(self, rows: torch.Tensor, addend: torch.Tensor | None) -> torch.Tensor:
        """Return each received row to its token's rank, which sums them."""
        terms = self._group.all_to_all(rows, self._received, self._sent)()
        return sum_terms(F.pad(terms, (0, 0, 0, 1))[self._places], addend)
