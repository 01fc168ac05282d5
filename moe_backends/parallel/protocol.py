"""The dispatcher protocol: how tokens reach experts on other ranks, and how their outputs come back."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
import torch.distributed as dist

from moe_backends.backend import Batch
from moe_backends.quantization.formats import QuantArgs
from moe_backends.routes import PhysicalRoutes
from moe_backends.specs import ExpertsSpec


@dataclass(frozen=True)
class DispatchSpec:
    """The argument from which a dispatcher is built, by its class or by any other function.

    Attributes:
        slots: The physical slots on each rank of `group`.
        inputs: The experts' dynamic activation quantization, or None. If it is given, tokens may be sent quantized.
        experts: The routed experts of all ranks together, for a dispatcher that supports only some sizes.
    """

    group: dist.ProcessGroup | None
    slots: tuple[range, ...] = ()
    inputs: QuantArgs | None = None
    experts: ExpertsSpec | None = None


class Exchange(Protocol):
    """One call's tokens in flight. Each method is called once, in this order."""

    def receive(self, addend: torch.Tensor | None) -> tuple[Batch, PhysicalRoutes]:
        """Return the tokens for this rank with all their routes. The layer skips the routes to other ranks.

        If the routes were dispatched with `adapters`, those must arrive too. `addend` has a row for each token that
        this rank dispatched, and must be added to that token's output: either as `Batch.addend` or in `combine`.
        """

    def combine(self, rows: torch.Tensor) -> torch.Tensor:
        """Take this rank's output for each received token. Return a new tensor with one for each dispatched token."""


@runtime_checkable
class TrainableExchange(Exchange, Protocol):
    """An exchange that can send gradients back. Without these methods, a call that needs gradients raises an error.

    The exchange lives until the backward pass, so after `combine` it should not hold the tokens or the addend.
    """

    def combine_backward(self, grad_y: torch.Tensor) -> torch.Tensor:
        """Take the gradient of the result of `combine`. Return that of its `rows`."""

    def dispatch_backward(
        self, grad_rows: torch.Tensor, grad_weights: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Take the gradients of the received tokens and routing weights. Return those of the dispatched ones.

        Over `Dispatcher.reduce_groups`, the layer sums them.
        """


class Dispatcher(Protocol):
    """Sends tokens to the ranks that hold their experts.

    Attributes:
        reduce_groups: The groups over which the result of `combine` still needs an all-reduce. The ranks of such a
            group are given the same tokens. The layer also accepts this attribute under the name `owed`.
    """

    reduce_groups: tuple[dist.ProcessGroup, ...]

    def dispatch(self, x: torch.Tensor, routes: PhysicalRoutes, even: bool) -> Exchange:
        """Start sending x [T, H], where T may be 0. The shared expert runs before `Exchange.receive` is called.

        If `even` is true, every rank has the same T, there must be no host sync, and negative ids must reach all ranks.
        """
