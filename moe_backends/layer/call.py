"""The arguments of one forward call, checked and flattened to one row for each token."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from moe_backends.base.checks import FLOATS, INTEGERS, as_rows, check_tensor, check_type
from moe_backends.base.modes import is_free_to_read
from moe_backends.config import MoEConfig
from moe_backends.layer.adapter_pool import AdapterPool, check_slots
from moe_backends.layer.router import Router
from moe_backends.layer.unloaded import Unloaded
from moe_backends.routes import SKIP, LogicalRoutes, check_id_range, checked_routes


@dataclass(slots=True)
class Call:
    """One call. It has either `routes` or `logits`.

    Attributes:
        x: [T, H], in the dtype in which the experts run.
        original: `x` in the shape and the dtype in which the caller passed it.
        routes: The caller's routes, if it gave any.
        logits: [T, E + zero experts], or None if there are `routes`.
        bias: The selection bias that goes with `logits`.
        adapter_ids: int32 [T], or None if the call uses no adapters.
        invalid: bool [T], the tokens whose output must be NaN, or None.
        add_shared: Whether the layer has a shared expert and is to run it.
        anchor: None if the call needs no gradients. Otherwise it is any one parameter or input that requires a
            gradient. Its values are never read: an exchange takes it as an extra input, so that autograd runs the
            exchange's backward on every rank.
        padding: bool [T, 1], the tokens whose output must be zero, or None. Their logits are NaN, or their routes skip.
    """

    x: torch.Tensor
    original: torch.Tensor
    routes: LogicalRoutes | None
    logits: Any
    bias: torch.Tensor | None
    adapter_ids: torch.Tensor | None
    invalid: torch.Tensor | None
    capacity: int | None
    add_shared: bool
    anchor: torch.Tensor | None
    padding: torch.Tensor | None

    def output(self, y: torch.Tensor) -> torch.Tensor:
        """Return y [T, H] in the shape and the dtype of the caller's input."""
        if self.invalid is not None:
            y = y.masked_fill(self.invalid[:, None], math.nan)
        if self.padding is not None:
            y = y.masked_fill_(self.padding, 0) if self.anchor is None else y.masked_fill(self.padding, 0)
        if y.dtype != self.original.dtype:
            y = y.to(self.original.dtype)
        if self.anchor is not None:
            return as_output(y, self.original.shape)
        return y if self.original.dim() == 2 else y.view(self.original.shape)


def as_output(tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Reshape a result that no backward reads, without a copy, to a tensor that autograd does not take for a view.

    FSDP hooks a module's output, and a view loses its hooks when it is changed in place.
    """
    return torch.ops.aten._unsafe_view.default(tensor, shape)


def logits_for(x: torch.Tensor, given: torch.Tensor | None, router: Router, unloaded: Unloaded) -> torch.Tensor:
    """Return the caller's logits if it gave any, and otherwise the router's, as [T, E + zero experts]."""
    if given is None:
        unloaded.require(("router", "router_bias"), ", or pass router_logits= or routes=")
        return router.logits(x if x.dim() == 2 else x.reshape(-1, x.shape[-1]))
    check_tensor("router_logits", given, FLOATS, x.device)
    return as_rows("router_logits", given, x, router.columns, "logical + zero experts")


def checked_padding(token_mask: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """Return `Call.padding`."""
    check_tensor("token_mask", token_mask, (torch.bool,), x.device)
    _check_one_per_token("token_mask", token_mask, x)
    return ~token_mask.reshape(-1, 1)


def without_padding(routes: LogicalRoutes, padding: torch.Tensor | None, skip: int = SKIP) -> LogicalRoutes:
    """Return the routes with those of padding tokens skipped, whatever their values."""
    if padding is None:
        return routes
    return LogicalRoutes(routes.ids.masked_fill(padding, skip), routes.weights.masked_fill(padding, 0))


def checked_logical_routes(
    routes: LogicalRoutes,
    router_logits: torch.Tensor | None,
    x: torch.Tensor,
    config: MoEConfig,
    padding: torch.Tensor | None = None,
) -> LogicalRoutes:
    """Return the caller's routes as [T, K], with the weights in float32."""
    if router_logits is not None:
        raise ValueError("pass router_logits or routes, not both")
    check_type("routes", routes, LogicalRoutes)
    routes = without_padding(LogicalRoutes(*checked_routes(routes.ids, routes.weights, x, config.top_k)), padding)
    check_id_range(routes.ids, config.num_logical_experts + config.num_zero_experts)
    return routes


def checked_adapter_ids(
    ids: torch.Tensor | None,
    x: torch.Tensor,
    pool: AdapterPool | None,
    moves_tokens: bool,
    padding: torch.Tensor | None = None,
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """Return `Call.adapter_ids` and `Call.invalid`."""
    if ids is None:
        if pool is None or not moves_tokens:
            return None, None
        # Another rank may use adapters, and all ranks must send rows of the same width.
        return x.new_full([x.shape[:-1].numel()], -1, dtype=torch.int32), None
    check_tensor("adapter_ids", ids, INTEGERS, x.device)
    _check_one_per_token("adapter_ids", ids, x)
    if padding is not None:
        ids = ids.flatten().masked_fill(padding[:, 0], -1)
    if is_free_to_read(ids):
        check_slots(pool, set(ids.unique().tolist()) - {-1})
    elif ids.is_cuda and pool and not torch.compiler.is_compiling():
        pool.is_captured |= torch.cuda.is_current_stream_capturing()
    if pool is None:
        # No adapter is loaded, so any id but -1 is invalid. Checking would need a host sync, so those tokens get NaN.
        return None, ids.flatten() != -1
    return ids.flatten() if ids.dtype == torch.int32 else ids.flatten().long().clamp(-2, 2**30).int(), None


def _check_one_per_token(name: str, values: torch.Tensor, x: torch.Tensor) -> None:
    if values.shape != x.shape[:-1] and values.shape != (x.shape[:-1].numel(),):
        raise ValueError(f"{name} has shape {list(values.shape)}; it needs one for each token, {list(x.shape[:-1])}")
