"""A backend's calls as custom operators. The compiler sees each as opaque, and puts no guard on the token count."""

from typing import Any

import torch

from moe_backends.backend import Batch, Routing, Weights
from moe_backends.base.modes import needs_gradients
from moe_backends.routes import LocalRoutes
from moe_backends.runtime import autograd
from moe_backends.runtime.arguments import flatten, input_names, unflatten
from moe_backends.runtime.calls import calls_by_key


def run_by_key(key: str, weights: Weights, batch: Batch, routes: LocalRoutes) -> torch.Tensor:
    """Do what `Runner.run` does, through a custom operator."""
    if needs_gradients(batch.x, routes.weights, *weights.values()):
        return _run_for_backward(key, *flatten(weights, batch), routes.ids, routes.weights)[0]
    return _run(key, *flatten(weights, batch), routes.ids, routes.weights)


# The router.


@torch.library.custom_op("moe_backends::logits", mutates_args=())
def logits(key: str, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return calls_by_key(key).logits(x, weight, bias)


@logits.register_fake
def _(key: str, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return x.new_empty((x.shape[0], weight.shape[0]), dtype=torch.float32)


logits.register_autograd(
    autograd.Logits.backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[1:3])
)


@torch.library.custom_op("moe_backends::route", mutates_args=())
def route(key: str, logits: torch.Tensor, bias: torch.Tensor | None, top_k: int) -> tuple[torch.Tensor, torch.Tensor]:
    routes = calls_by_key(key).route(logits, bias)
    return routes.ids, routes.weights


@route.register_fake
def _(key: str, logits: torch.Tensor, bias: torch.Tensor | None, top_k: int) -> tuple[torch.Tensor, torch.Tensor]:
    shape = logits.shape[0], top_k
    return logits.new_empty(shape, dtype=torch.int64), logits.new_empty(shape, dtype=torch.float32)


route.register_autograd(
    lambda ctx, *gradients: (*autograd.Route.backward(ctx, *gradients), None),
    setup_context=lambda ctx, inputs, output: autograd.save_routes(ctx, calls_by_key(inputs[0]), inputs[1], output),
)


# The experts.


@torch.library.custom_op("moe_backends::route_and_run", mutates_args=["load"])
def route_and_run(
    key: str,
    names: str,
    tensors: list[torch.Tensor],
    x: torch.Tensor,
    addend: torch.Tensor | None,
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    slots: torch.Tensor,
    load: torch.Tensor,
) -> torch.Tensor:
    return calls_by_key(key).route_and_run(*unflatten(names, tensors, x, addend), Routing(logits, bias, slots, load))


@torch.library.custom_op("moe_backends::run", mutates_args=())
def _run(
    key: str,
    names: str,
    tensors: list[torch.Tensor],
    x: torch.Tensor,
    addend: torch.Tensor | None,
    ids: torch.Tensor,
    weights: torch.Tensor,
) -> torch.Tensor:
    with torch.no_grad():
        return calls_by_key(key).run(*unflatten(names, tensors, x, addend), LocalRoutes(ids, weights))


@_run.register_fake
@route_and_run.register_fake
def _(key: str, names: str, tensors: list[torch.Tensor], x: torch.Tensor, *others: object) -> torch.Tensor:
    return x.new_empty(x.shape)


@torch.library.custom_op("moe_backends::run_for_backward", mutates_args=())
def _run_for_backward(
    key: str,
    names: str,
    tensors: list[torch.Tensor],
    x: torch.Tensor,
    addend: torch.Tensor | None,
    ids: torch.Tensor,
    weights: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    with torch.no_grad():
        return calls_by_key(key).run_for_backward(*unflatten(names, tensors, x, addend), LocalRoutes(ids, weights))


@_run_for_backward.register_fake
def _(
    key: str, names: str, tensors: list[torch.Tensor], x: torch.Tensor, *others: object
) -> tuple[torch.Tensor, torch.Tensor]:
    return x.new_empty(x.shape), calls_by_key(key).allocate_saved(x)


@torch.library.custom_op("moe_backends::run_backward", mutates_args=())
def _run_backward(
    key: str,
    names: str,
    inputs: list[torch.Tensor],
    wanted: list[int],
    ids: torch.Tensor,
    grad: torch.Tensor,
    saved: torch.Tensor | None = None,
) -> list[torch.Tensor]:
    """Return the gradients of the `inputs` at the indices `wanted`, with the strides of `torch.empty_like`.

    `inputs` are x, the routing weights, and then the tensors that `names` lists.
    """
    (x, route_weights, *tensors), named = inputs, {input_names(names)[index]: inputs[index] for index in wanted}
    with torch.no_grad():
        found = calls_by_key(key).backward(
            *unflatten(names, tensors, x, None), LocalRoutes(ids, route_weights), grad,
            named.keys(), [] if saved is None else [saved],
        )  # fmt: skip
        return [_with_strides_of(tensor, found[name]) for name, tensor in named.items()]


@_run_backward.register_fake
def _(key: str, names: str, inputs: list[torch.Tensor], wanted: list[int], *others: object) -> list[torch.Tensor]:
    return [torch.empty_like(inputs[index]) for index in wanted]


def _with_strides_of(tensor: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    is_same = gradient.stride() == torch.empty_like(tensor, device="meta").stride()
    return gradient if is_same else torch.empty_like(tensor).copy_(gradient)


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor | tuple[torch.Tensor, torch.Tensor]) -> None:
    ctx.key, ctx.names, tensors, x, addend, ids, weights = inputs
    calls_by_key(ctx.key).check_differentiable()
    ctx.addend_dtype = None if addend is None else addend.dtype
    ctx.wanted = [index for index, tensor in enumerate([x, weights, *tensors]) if tensor.requires_grad]
    saved = output[1] if isinstance(output, tuple) else None
    if saved is not None:
        ctx.mark_non_differentiable(saved)
    ctx.save_for_backward(ids, saved, x, weights, *tensors)


def _backward(ctx: Any, grad: torch.Tensor, *_: object) -> tuple[Any, ...]:
    ids, saved, *inputs = ctx.saved_tensors
    gradients = _run_backward(ctx.key, ctx.names, inputs, ctx.wanted, ids, grad, saved) if ctx.wanted else []
    found = dict(zip(ctx.wanted, gradients, strict=True))
    x, weights, *tensors = (found.get(index) for index in range(len(inputs)))
    return (None, None, tensors, x, None if ctx.addend_dtype is None else grad.to(ctx.addend_dtype), None, weights)


_run.register_autograd(_backward, setup_context=_save)
_run_for_backward.register_autograd(_backward, setup_context=_save)
