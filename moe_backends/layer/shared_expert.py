"""The routes to the shared expert, which depend on nothing but the number of tokens."""

from collections.abc import Callable
from typing import Self

import torch
from torch import nn

from moe_backends.base.modes import keeping_dtype
from moe_backends.routes import SKIP, LocalRoutes

_KEPT_TOKENS = 1024  # beyond, the launches that write routes are nothing beside the experts' time


class SharedRoutes(nn.Module):
    """Every `turns`-th token from number `turn` goes to it. Those of short batches are kept, to save their launches."""

    ids: torch.Tensor
    weights: torch.Tensor

    def __init__(self, turn: int, turns: int, device: torch.device) -> None:
        super().__init__()
        self._turn, self._turns = turn, turns
        routes = self._written(_KEPT_TOKENS, device)
        self.register_buffer("ids", routes.ids, persistent=False)
        self.register_buffer("weights", routes.weights, persistent=False)

    def of(self, x: torch.Tensor) -> LocalRoutes:
        tokens = x.shape[0]
        if torch.compiler.is_compiling() or tokens > _KEPT_TOKENS:  # a compiled graph's token count must stay free
            return self._written(tokens, x.device)
        return LocalRoutes(self.ids[:tokens], self.weights[:tokens])

    def _written(self, tokens: int, device: torch.device) -> LocalRoutes:
        ids = torch.full((tokens, 1), SKIP if self._turns > 1 else 0, dtype=torch.int32, device=device)
        if self._turns > 1:
            ids[self._turn :: self._turns].zero_()
        return LocalRoutes(ids, torch.ones_like(ids, dtype=torch.float32))

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        super()._apply(keeping_dtype(fn), recurse)
        routes = self._written(_KEPT_TOKENS, self.ids.device)  # to_empty() leaves them undefined
        self.ids.data.copy_(routes.ids)  # unseen by autograd, which may have saved them
        self.weights.data.copy_(routes.weights)
        return self
