"""What a dispatcher is: the way that tokens reach experts on other ranks, and that their outputs come back."""

from dataclasses import dataclass
from typing import Protocol

import torch
import torch.distributed as dist

from moe_backends.backend import Batch
from moe_backends.quantization.formats import Grid
from moe_backends.routes import PhysicalRoutes
from moe_backends.specs import ExpertsSpec


@dataclass(frozen=True)
class DispatchSpec:
    """A dispatcher is built from one of these, by its class or by any other function.

    Attributes:
        slots: The physical slots on each rank of `group`.
        inputs: How the experts round each token, if all do so alike. Tokens may then travel rounded.
        experts: The routed experts of all ranks together, for a dispatcher that takes only some sizes.
    """

    group: dist.ProcessGroup | None
    slots: tuple[range, ...] = ()
    inputs: Grid | None = None
    experts: ExpertsSpec | None = None


class Exchange(Protocol):
    """One call's tokens, under way. Each method is called once, in this order."""

    def receive(self, addend: torch.Tensor | None) -> tuple[Batch, PhysicalRoutes]:
        """The tokens for this rank, with all their routes; the layer skips those to other ranks.

        The routes' `adapters`, if they were sent with any, must arrive too. `addend` has a row for each token that was
        dispatched here. It must join that token's sum, in the batch or in `combine`.
        """

    def combine(self, rows: torch.Tensor) -> torch.Tensor:
        """From this rank's output for each received token to a new tensor of outputs for the dispatched ones."""


class Dispatcher(Protocol):
    """Attributes:
    owed: The groups over which the result of `combine` must still be summed. Their ranks are given the same tokens.
    """

    owed: tuple[dist.ProcessGroup, ...]

    def dispatch(self, x: torch.Tensor, routes: PhysicalRoutes, even: bool) -> Exchange:
        """Start sending x [T, H], where T may be 0. The shared expert runs before `Exchange.receive` is called.

        With `even` every rank has the same T, the host must not wait, and negative ids must reach all ranks.
        """
