"""Calling a backend's experts and router: eagerly, under `torch.compile`, or with gradients.

An eager call goes straight to the backend. Under `torch.compile`, or when gradients are needed from a backend without
autograd support, the same call goes through a custom operator. The compiler sees one opaque operator with no guard on
the token count, and the backward pass recomputes the experts with the portable backend.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from moe_backends.backend import (
    Addend,
    Backend,
    BackendError,
    Batch,
    CanonicalExperts,
    FusableExperts,
    OverlappingStep,
    Routing,
    RoutingBackend,
    Weights,
)
from moe_backends.base.modes import needs_gradients
from moe_backends.portable import router as portable_router
from moe_backends.portable.experts import PortableExperts
from moe_backends.routes import LocalRoutes, LogicalRoutes
from moe_backends.runtime.discovery import select
from moe_backends.specs import ExpertsSpec, RouterSpec

# A custom operator cannot take a Python object, so it looks its runner up by a key. The key is made from the specs and
# not from a layer's name, so that layers of the same shape share one compiled graph.
_RUNNERS: dict[str, "Runner"] = {}


class Runner:
    """One backend's experts and router for one spec and device. It holds no weights. Get one from `runner_for`."""

    def __init__(
        self, key: str, backend: Backend, spec: ExpertsSpec, router: RouterSpec | None, device: torch.device
    ) -> None:
        self.key = key
        self.backend, self.spec, self.router_spec, self.device = backend, spec, router, device
        self.experts = backend.build(spec, device)
        self._is_portable = isinstance(self.experts, PortableExperts)
        self._router = self._fused = None
        if router is not None and router.features <= backend.probe(device).features:
            if isinstance(backend, RoutingBackend):
                self._router = backend.build_router(router, device)
            if isinstance(self.experts, FusableExperts):
                self._fused = self.experts.fuse(router)
        self._overlapping = self._fused if isinstance(self._fused, OverlappingStep) else None

    def __reduce__(self) -> tuple[Any, ...]:
        return runner_for, (self.backend, self.spec, self.router_spec, self.device)

    def __deepcopy__(self, memo: object) -> "Runner":
        return self

    def logits(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """Return the router's float32 logits. The three tensors may have any float dtypes."""
        return portable_router.linear(x, weight, bias)

    def route(self, logits: torch.Tensor, bias: torch.Tensor | None) -> LogicalRoutes:
        assert self.router_spec is not None
        if self._router is None or needs_gradients(logits):
            return portable_router.route(self.router_spec, logits, bias)
        if torch.compiler.is_compiling():
            return LogicalRoutes(*_route(self.key, logits, bias, self.router_spec.top_k))
        return self._route_eagerly(logits, bias)

    def run(self, weights: Weights, batch: Batch, routes: LocalRoutes) -> torch.Tensor:
        """Return the experts' output. They run in the dtype of `batch.x`, to which dense weights are cast."""
        if batch.x.dtype != self.spec.dtype:
            key = _key_for_dtype(self.key, batch.x.dtype)
            weights = {
                name: w.to(batch.x.dtype) if _has_layer_dtype(name, self.spec) else w for name, w in weights.items()
            }
            return run_by_key(key, weights, batch, routes)
        wants_backward = needs_gradients(*batch, routes.weights, *weights.values())
        if torch.compiler.is_compiling() or (wants_backward and not (self._is_portable and len(batch.x))):
            return run_by_key(self.key, weights, batch, routes)
        return self._run_eagerly(weights, batch, routes)

    @property
    def can_fuse(self) -> bool:
        return self._fused is not None

    def route_and_run(self, weights: Weights, batch: Batch, routing: Routing, addend: Addend | None) -> torch.Tensor:
        """Route and run the experts in one backend call. It requires `can_fuse`, and gives no gradients.

        `batch.addend` must be None. The function `addend`, if given, computes it from `batch.x`.
        """
        if addend is not None:
            step = None if torch.compiler.is_compiling() else self._overlapping
            if step is not None and batch.x.numel() and step.overlaps(batch.x):
                return step.run_beside(addend, weights, batch, routing)
            batch = Batch(batch.x, addend(batch.x), batch.adapters)
        if torch.compiler.is_compiling():
            return _route_and_run(self.key, *_flatten(weights, batch), *routing)
        return self._route_and_run_eagerly(weights, batch, routing)

    # These call the backend directly. They handle empty batches, so that no backend has to.

    def _route_eagerly(self, logits: torch.Tensor, bias: torch.Tensor | None) -> LogicalRoutes:
        assert self._router is not None
        assert self.router_spec is not None
        return self._router(logits, bias) if logits.numel() else portable_router.route(self.router_spec, logits, bias)

    def _run_eagerly(self, weights: Weights, batch: Batch, routes: LocalRoutes) -> torch.Tensor:
        return self.experts.run(weights, batch, routes) if batch.x.numel() else batch.x.new_empty(batch.x.shape)

    def _route_and_run_eagerly(self, weights: Weights, batch: Batch, routing: Routing) -> torch.Tensor:
        assert self._fused is not None
        return self._fused(weights, batch, routing) if batch.x.numel() else batch.x.new_empty(batch.x.shape)


def runner_for(backend: Backend, spec: ExpertsSpec, router: RouterSpec | None, device: torch.device) -> Runner:
    """Return the cached runner for these arguments, so that layers of the same shape share their kernel launchers."""
    key = f"{backend.name} {device} {spec} {router}"
    if key not in _RUNNERS or _RUNNERS[key].backend is not backend:
        _RUNNERS[key] = Runner(key, backend, spec, router, device)
    return _RUNNERS[key]


def runner_by_key(key: str) -> Runner:
    if key not in _RUNNERS:
        raise BackendError(f"this graph was traced in another process; first build the layer that it ran: {key}")
    return _RUNNERS[key]


@torch.compiler.assume_constant_result
def _key_for_dtype(key: str, dtype: torch.dtype) -> str:
    runner = runner_by_key(key)
    spec = dataclasses.replace(runner.spec, dtype=dtype)
    return runner_for(select([spec], runner.device, runner.backend), spec, runner.router_spec, runner.device).key


def _has_layer_dtype(name: str, spec: ExpertsSpec) -> bool:
    return name.endswith(("_bias", "_lora_a", "_lora_b")) or (spec.quantization is None and "_lora_" not in name)


def run_by_key(key: str, weights: Weights, batch: Batch, routes: LocalRoutes) -> torch.Tensor:
    """Do what `Runner.run` does, through the custom operator."""
    return _run(key, *_flatten(weights, batch), routes.ids, routes.weights)


def _flatten(weights: Weights, batch: Batch) -> tuple[str, list[torch.Tensor], torch.Tensor, torch.Tensor | None]:
    named = weights if batch.adapters is None else {**weights, "adapters": batch.adapters}
    return " ".join(named), list(named.values()), batch.x, batch.addend


def _unflatten(
    names: str, tensors: Sequence[torch.Tensor], x: torch.Tensor, addend: torch.Tensor | None
) -> tuple[Weights, Batch]:
    weights = dict(zip(names.split(), tensors, strict=True))
    return weights, Batch(x, addend, weights.pop("adapters", None))


@torch.library.custom_op("moe_backends::route", mutates_args=())
def _route(key: str, logits: torch.Tensor, bias: torch.Tensor | None, top_k: int) -> tuple[torch.Tensor, torch.Tensor]:
    routes = runner_by_key(key)._route_eagerly(logits, bias)
    return routes.ids, routes.weights


@_route.register_fake
def _(key: str, logits: torch.Tensor, bias: torch.Tensor | None, top_k: int) -> tuple[torch.Tensor, torch.Tensor]:
    shape = logits.shape[0], top_k
    return logits.new_empty(shape, dtype=torch.int64), logits.new_empty(shape, dtype=torch.float32)


@torch.library.custom_op("moe_backends::route_and_run", mutates_args=["load"])
def _route_and_run(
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
    routing = Routing(logits, bias, slots, load)
    return runner_by_key(key)._route_and_run_eagerly(*_unflatten(names, tensors, x, addend), routing)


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
        return runner_by_key(key)._run_eagerly(*_unflatten(names, tensors, x, addend), LocalRoutes(ids, weights))


@_run.register_fake
@_route_and_run.register_fake
def _(key: str, names: str, tensors: list[torch.Tensor], x: torch.Tensor, *others: object) -> torch.Tensor:
    return x.new_empty(x.shape)


@torch.library.custom_op("moe_backends::run_backward", mutates_args=())
def _run_backward(
    key: str, names: str, inputs: list[torch.Tensor], wanted: list[int], ids: torch.Tensor, grad: torch.Tensor
) -> list[torch.Tensor]:
    """Return the gradients of the `inputs` at the indices `wanted`.

    `inputs` are x, the routing weights, and then the tensors that `names` lists.
    """
    if not grad.numel():
        return [inputs[index].new_zeros(inputs[index].shape) for index in wanted]
    experts = PortableExperts(runner_by_key(key).spec, grad.device)

    def recompute(*differentiated: torch.Tensor) -> torch.Tensor:
        x, weights, *tensors = (dict(enumerate(inputs)) | dict(zip(wanted, differentiated, strict=True))).values()
        return experts.run(*_unflatten(names, tensors, x, None), LocalRoutes(ids, weights))

    with torch.enable_grad():  # autograd is disabled inside a custom operator, but torch.func still works
        gradients = torch.func.vjp(recompute, *(inputs[index].detach() for index in wanted))[1](grad)
    return [gradient.detach().contiguous() for gradient in gradients]


@_run_backward.register_fake
def _(key: str, names: str, inputs: list[torch.Tensor], wanted: list[int], *others: object) -> list[torch.Tensor]:
    return [inputs[index].new_empty(inputs[index].shape) for index in wanted]


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.key, ctx.names, tensors, x, addend, ids, weights = inputs
    runner = runner_by_key(ctx.key)
    if not isinstance(runner.experts, CanonicalExperts):
        raise BackendError(
            f"backend {runner.backend.name} cannot give gradients: call the layer under torch.no_grad(), "
            'or build it with backend="portable"'
        )
    ctx.addend_dtype = None if addend is None else addend.dtype
    ctx.wanted = [index for index, tensor in enumerate([x, weights, *tensors]) if tensor.requires_grad]
    ctx.save_for_backward(ids, x, weights, *tensors)


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
    ids, *inputs = ctx.saved_tensors
    gradients = _run_backward(ctx.key, ctx.names, inputs, ctx.wanted, ids, grad) if ctx.wanted else []
    found = dict(zip(ctx.wanted, gradients, strict=True))
    x, weights, *tensors = (found.get(index) for index in range(len(inputs)))
    return (None, None, tensors, x, None if ctx.addend_dtype is None else grad.to(ctx.addend_dtype), None, weights)


_run.register_autograd(_backward, setup_context=_save)
