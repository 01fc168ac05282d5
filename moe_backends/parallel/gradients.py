"""Collectives as autograd nodes.

Backward collectives are matched by their order too. Autograd runs nodes in the reverse order of their creation, so the
ranks stay in step as long as each creates the same nodes, however many tokens it has.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from moe_backends.backend import Batch
from moe_backends.parallel.group import Group
from moe_backends.parallel.protocol import Exchange, TrainableExchange
from moe_backends.routes import PhysicalRoutes


class Replicas(NamedTuple):
    """Tables for summing the gradients of experts that have several slots. No placement changes their sizes.

    Attributes:
        sources: [redundant] For each such expert, the local slot that gets its tokens, or -1.
        targets: [n] Distinct local slots, among which are all that hold such an expert.
        rows: [n] For each of `targets`, its expert's index in `sources`, or -1 if that has a single slot.
    """

    sources: torch.Tensor
    targets: torch.Tensor
    rows: torch.Tensor


def sum_gradient(tensor: torch.Tensor, groups: Sequence[Group], scale: float = 1.0) -> torch.Tensor:
    """Return `tensor`. Its gradient will be multiplied by `scale` and all-reduced over `groups`."""
    if not (tensor.requires_grad and (len(groups) > 0 or scale != 1)):
        return tensor
    return _SumGradient.apply(tensor, tuple(groups), scale)


def sum_replica_gradients(tensor: torch.Tensor, replicas: Replicas, groups: Sequence[Group]) -> torch.Tensor:
    """Return `tensor`, [local slots, ...]. Each slot will get the gradient of all its expert's slots on `groups`."""
    return _SumReplicas.apply(tensor, tuple(groups), *replicas) if tensor.requires_grad else tensor


def sum_terms_of_ranks(term: torch.Tensor, groups: Sequence[Group]) -> torch.Tensor:
    """Return the all-reduce of `term`. Each rank must give the sum the same gradient, which is then that of `term`."""
    return _SumTerms.apply(term, tuple(groups)) if groups else term


class DifferentiableExchange:
    """Joins an exchange to autograd, which cannot follow tokens that travel as bytes.

    Args:
        exchange: It was dispatched with `x` and `weights`, both detached.
        anchor: Any tensor that requires a gradient; see `Call.anchor`. As an extra input, it makes autograd run the
            backward exchange on this rank even if `x` needs no gradient here, since another rank's may. It gets no
            gradient from the exchange.
    """

    def __init__(self, exchange: Exchange, x: torch.Tensor, weights: torch.Tensor, anchor: torch.Tensor) -> None:
        self._exchange, self._inputs = exchange, (x, weights, anchor)

    def receive(self, addend: torch.Tensor | None) -> tuple[Batch, PhysicalRoutes]:
        self._addend = addend
        batch, routes = self._exchange.receive(None if addend is None else addend.detach())
        if not isinstance(self._exchange, TrainableExchange):
            raise RuntimeError(
                "this dispatcher gives no gradients, because its exchange lacks combine_backward or dispatch_backward; "
                'call the layer under torch.no_grad(), or train with dispatch="all-to-all"'
            )
        x, weights = _Dispatch.apply(self._exchange, (batch.x, routes.weights), *self._inputs)
        return Batch(x, batch.addend, batch.adapters), PhysicalRoutes(routes.ids, weights, routes.adapters)

    def combine(self, rows: torch.Tensor) -> torch.Tensor:
        return _Combine.apply(self._exchange, rows, self._addend)


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, groups: tuple[Group, ...], scale: float) -> torch.Tensor:
        ctx.groups, ctx.scale = groups, scale
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        if ctx.scale == 0:
            return torch.zeros_like(grad), None, None
        return _all_reduce((grad * ctx.scale).contiguous(), ctx.groups), None, None


class _SumReplicas(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(
        tensor: torch.Tensor, groups: object, sources: torch.Tensor, targets: torch.Tensor, rows: torch.Tensor
    ) -> torch.Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.groups = inputs[1]
        ctx.save_for_backward(*inputs[2:])

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        (sources, targets, rows), column = ctx.saved_tensors, [-1] + [1] * (grad.dim() - 1)
        totals = _all_reduce(grad[sources].where(sources.view(column) >= 0, 0).contiguous(), ctx.groups)
        values = totals[rows].where(rows.view(column) >= 0, grad[targets])
        return grad.index_copy(0, targets.long(), values), None, None, None, None


class _SumTerms(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, term: torch.Tensor, groups: tuple[Group, ...]) -> torch.Tensor:
        total = _all_reduce(term.clone(memory_format=torch.contiguous_format), groups)
        # Dynamo in torch 2.11 gives a zero gradient to an output that is also one of the function's intermediates.
        return total.clone() if torch.compiler.is_compiling() else total

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        _check_first_order()
        return grad, None


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, exchange: TrainableExchange, received: tuple[torch.Tensor, ...], *inputs: object) -> Any:
        ctx.exchange = exchange
        return tuple(tensor.detach() for tensor in received)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        return None, None, *ctx.exchange.dispatch_backward(*grads), None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, exchange: TrainableExchange, rows: torch.Tensor, addend: torch.Tensor | None) -> torch.Tensor:
        ctx.exchange = exchange
        # Activation checkpointing recomputes from the first use of a saved tensor, and only up to the last one saved.
        # This one puts both points at the same place among the collectives on every rank.
        ctx.save_for_backward(rows.new_empty(0))
        return exchange.combine(rows.detach())

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        _check_first_order()
        _ = ctx.saved_tensors
        return None, ctx.exchange.combine_backward(grad), grad if ctx.needs_input_grad[2] else None


def _all_reduce(tensor: torch.Tensor, groups: Sequence[Group]) -> torch.Tensor:
    for group in groups:
        _check_first_order()
        tensor = group.all_reduce(tensor)
    return tensor


def _check_first_order() -> None:
    if not torch.compiler.is_compiling() and torch.is_grad_enabled():
        raise RuntimeError("a parallel layer gives only first derivatives; leave out create_graph=True")
