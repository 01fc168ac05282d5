"""The terms of the output that do not come from routed experts: the shared expert and the zero experts."""

from collections.abc import Callable, Sequence
from typing import Self

import torch
import torch.distributed as dist
from torch import nn

from moe_backends.backend import Batch
from moe_backends.base.modes import keeping_dtype
from moe_backends.config import MoEConfig
from moe_backends.layer.experts import GroupedExperts
from moe_backends.layer.router import Router
from moe_backends.routes import SKIP, LocalRoutes, LogicalRoutes

_CACHED_TOKENS = 1024  # for longer batches, the launches that write the routes are negligible beside the experts


class SharedRoutes(nn.Module):
    """The routes that send every `stride`-th token, from number `offset`, to the shared expert.

    A backend runs the shared expert as a group of one expert, so it needs routes. They depend only on the number of
    tokens, and are cached for short batches to save two launches.
    """

    ids: torch.Tensor
    weights: torch.Tensor

    def __init__(self, offset: int, stride: int, device: torch.device) -> None:
        super().__init__()
        self._offset, self._stride = offset, stride
        routes = self._create(_CACHED_TOKENS, device)
        self.register_buffer("ids", routes.ids, persistent=False)
        self.register_buffer("weights", routes.weights, persistent=False)

    def of(self, x: torch.Tensor) -> LocalRoutes:
        tokens = x.shape[0]
        if torch.compiler.is_compiling() or tokens > _CACHED_TOKENS:  # a compiled graph's token count stays dynamic
            return self._create(tokens, x.device)
        return LocalRoutes(self.ids[:tokens], self.weights[:tokens])

    def _create(self, tokens: int, device: torch.device) -> LocalRoutes:
        ids = torch.full((tokens, 1), SKIP if self._stride > 1 else 0, dtype=torch.int32, device=device)
        if self._stride > 1:
            ids[self._offset :: self._stride].zero_()
        return LocalRoutes(ids, torch.ones_like(ids, dtype=torch.float32))

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        super()._apply(keeping_dtype(fn), recurse)
        routes = self._create(_CACHED_TOKENS, self.ids.device)  # to_empty() leaves the buffers undefined
        self.ids.data.copy_(routes.ids)  # through `.data`, because autograd may have saved them for a backward pass
        self.weights.data.copy_(routes.weights)
        return self


def shared_expert_output(x: torch.Tensor, expert: GroupedExperts, routes: SharedRoutes, router: Router) -> torch.Tensor:
    """Return this rank's term of the shared expert's output, [T, H].

    It joins the routed experts' float32 sum as `Batch.addend`. Adding it to their output would round twice.
    """
    output = expert.run_term(Batch(x), routes.of(x))
    return output * router.shared_weights(x, is_term=True) if router.has_shared_gate else output


def zero_experts_output(
    config: MoEConfig, x: torch.Tensor, routes: LogicalRoutes, reduce_groups: Sequence[dist.ProcessGroup]
) -> torch.Tensor | None:
    """Return each token times the summed weight of its routes to zero experts, or None if this rank adds nothing.

    Where ranks share the same tokens, only rank 0 adds this output, so the all-reduce counts it once.
    """
    if not config.num_zero_experts or any(group.rank() for group in reduce_groups):
        return None
    first = config.num_logical_experts
    is_zero = (routes.ids >= first) & (routes.ids < first + config.num_zero_experts)
    weight = routes.weights.where(is_zero, 0).sum(1, keepdim=True)
    return x.where(weight != 0, 0) * weight
