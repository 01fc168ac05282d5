"""A backend's logits, top-k and experts as autograd functions, for eager calls.

Each saves as little as its backward needs: no float32 copy of the tokens, and no tensor of [T * K, H].
"""

from collections.abc import Sequence
from typing import Any

import torch

from moe_backends.portable import router_backward
from moe_backends.routes import LocalRoutes
from moe_backends.runtime.arguments import input_names, unflatten
from moe_backends.runtime.calls import BackendCalls


class Logits(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, calls: BackendCalls, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        return calls.logits(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        return None, *router_backward.linear(x, weight, grad, ctx.needs_input_grad[1:])


class Route(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, calls: BackendCalls, logits: torch.Tensor, bias: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        routes = calls.route(logits, bias)
        ctx.set_materialize_grads(False)  # or each backward pass would fill zeros for the ids
        save_routes(ctx, calls, logits, (routes.ids, routes.weights))
        return routes.ids, routes.weights

    @staticmethod
    def backward(ctx: Any, _: object, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, None if grad is None else router_backward.route(ctx.spec, grad, *ctx.saved_tensors), None


def save_routes(ctx: Any, calls: BackendCalls, logits: torch.Tensor, routes: Sequence[torch.Tensor]) -> None:
    assert calls.router_spec is not None
    ctx.spec = calls.router_spec
    ctx.save_for_backward(*routes, logits if router_backward.needs_logits(calls.router_spec) else None)


class Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        calls: BackendCalls,
        names: str,
        ids: torch.Tensor,
        addend: torch.Tensor | None,
        x: torch.Tensor,
        route_weights: torch.Tensor,
        *tensors: torch.Tensor,
    ) -> torch.Tensor:
        calls.check_differentiable()
        y, saved = calls.run_for_backward(*unflatten(names, tensors, x, addend), LocalRoutes(ids, route_weights))
        ctx.calls, ctx.names = calls, names
        ctx.save_for_backward(ids, x, route_weights, *tensors, saved)
        return y

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        ids, *inputs = ctx.saved_tensors
        saved, names = [inputs.pop()], input_names(ctx.names)
        wanted = {name for name, is_wanted in zip(names, ctx.needs_input_grad[4:], strict=True) if is_wanted}
        if torch.is_grad_enabled() and grad.numel() and wanted:
            found = _differentiable_gradients(ctx.calls, ctx.names, ids, inputs, wanted, grad)
        else:
            ctx.maybe_clear_saved_tensors()  # unless the graph is retained, the backend can now free the pre-activation
            weights, batch = unflatten(ctx.names, inputs[2:], inputs[0], None)
            found = ctx.calls.backward(weights, batch, LocalRoutes(ids, inputs[1]), grad, wanted, saved)
        return None, None, None, grad if ctx.needs_input_grad[3] else None, *map(found.get, names)


def _differentiable_gradients(
    calls: BackendCalls, names: str, ids: torch.Tensor, inputs: list[torch.Tensor], wanted: set[str], grad: torch.Tensor
) -> dict[str, torch.Tensor]:
    """Return the gradients for `create_graph=True`, by running the experts again in plain PyTorch."""
    named = dict(zip(input_names(names), inputs, strict=True))

    def run(differentiated: dict[str, torch.Tensor]) -> torch.Tensor:
        x, route_weights, *tensors = (named | differentiated).values()
        return calls.portable().run(*unflatten(names, tensors, x, None), LocalRoutes(ids, route_weights))

    return torch.func.vjp(run, {name: named[name] for name in wanted})[1](grad)[0]
