"""Choosing how to call a backend: directly, through autograd (`autograd.py`), or compiled (`operators.py`)."""

import dataclasses
from typing import Any

import torch

from moe_backends.backend import Addend, Backend, Batch, MappingStep, OverlappingStep, Routing, Weights
from moe_backends.base.modes import is_transformed, needs_gradients
from moe_backends.portable import router as portable_router
from moe_backends.routes import LocalRoutes, LogicalRoutes
from moe_backends.runtime import autograd, operators
from moe_backends.runtime.arguments import flatten
from moe_backends.runtime.calls import BackendCalls
from moe_backends.runtime.discovery import select
from moe_backends.specs import ExpertsSpec, RouterSpec

_RUNNERS: dict[str, "Runner"] = {}


class Runner:
    """One backend's experts and router for one spec and device. It holds no weights. Get one from `runner_for`."""

    def __init__(
        self, key: str, backend: Backend, spec: ExpertsSpec, router: RouterSpec | None, device: torch.device
    ) -> None:
        self.key = key
        self.backend, self.spec, self.router_spec, self.device = backend, spec, router, device
        self._calls = calls = BackendCalls(key, backend, spec, router, device)
        self.experts, self.can_fuse, self._dtype = calls.experts, calls.fused is not None, spec.dtype
        self._has_top_k, self._has_linear = calls.top_k is not None, calls.linear is not None
        self._overlapping = calls.fused if isinstance(calls.fused, OverlappingStep) else None
        self.mapping_step = calls.fused if isinstance(calls.fused, MappingStep) else None

    def __reduce__(self) -> tuple[Any, ...]:
        return runner_for, (self.backend, self.spec, self.router_spec, self.device)

    def __deepcopy__(self, memo: object) -> "Runner":
        return self

    def logits(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """Return the router's float32 logits. The three tensors may have any float dtypes."""
        if self._has_linear and torch.compiler.is_compiling():
            return operators.logits(self.key, x, weight, bias)
        if not self._has_linear or is_transformed():
            return portable_router.linear(x, weight, bias)
        if needs_gradients(x, weight, bias):
            return autograd.Logits.apply(self._calls, x, weight, bias)
        return self._calls.logits(x, weight, bias)

    def route(self, logits: torch.Tensor, bias: torch.Tensor | None) -> LogicalRoutes:
        assert self.router_spec is not None
        if self._has_top_k and torch.compiler.is_compiling():
            return LogicalRoutes(*operators.route(self.key, logits, bias, self.router_spec.top_k))
        if not self._has_top_k or is_transformed():
            return portable_router.route(self.router_spec, logits, bias)
        if needs_gradients(logits):
            return LogicalRoutes(*autograd.Route.apply(self._calls, logits, bias))
        return self._calls.route(logits, bias)

    def run(self, weights: Weights, batch: Batch, routes: LocalRoutes) -> torch.Tensor:
        """Return the experts' output. They run in the dtype of `batch.x`, to which dense weights are cast."""
        key, dtype = self.key, batch.x.dtype
        if dtype != self._dtype:
            key = _key_for_dtype(key, dtype)
            weights = {name: w.to(dtype) if _has_layer_dtype(name, self.spec) else w for name, w in weights.items()}
        if torch.compiler.is_compiling():
            return operators.run_by_key(key, weights, batch, routes)
        calls = self._calls if key is self.key else _RUNNERS[key]._calls
        if is_transformed() and batch.x.numel():
            return calls.portable().run(weights, batch, routes)
        if needs_gradients(*batch, routes.weights, *weights.values()):
            names, tensors, x, addend = flatten(weights, batch)
            return autograd.Experts.apply(calls, names, routes.ids, addend, x, routes.weights, *tensors)
        return calls.run(weights, batch, routes)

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
            return operators.route_and_run(self.key, *flatten(weights, batch), *routing)
        return self._calls.route_and_run(weights, batch, routing)


def runner_for(backend: Backend, spec: ExpertsSpec, router: RouterSpec | None, device: torch.device) -> Runner:
    """Return the cached runner for these arguments, so that layers of the same shape share their kernel launchers."""
    key = f"{backend.name} {device} {spec} {router}"
    if key not in _RUNNERS or _RUNNERS[key].backend is not backend:
        _RUNNERS[key] = Runner(key, backend, spec, router, device)
    return _RUNNERS[key]


_KEYS_BY_DTYPE: dict[tuple[Runner, torch.dtype], str] = {}


@torch.compiler.assume_constant_result
def _key_for_dtype(key: str, dtype: torch.dtype) -> str:
    """Return the key of the runner for the same experts in another dtype."""
    runner = _RUNNERS[key]
    if (runner, dtype) not in _KEYS_BY_DTYPE:
        spec = dataclasses.replace(runner.spec, dtype=dtype)
        backend = select([spec], runner.device, runner.backend)
        _KEYS_BY_DTYPE[runner, dtype] = runner_for(backend, spec, runner.router_spec, runner.device).key
    return _KEYS_BY_DTYPE[runner, dtype]


def _has_layer_dtype(name: str, spec: ExpertsSpec) -> bool:
    return name.endswith(("_bias", "_lora_a", "_lora_b")) or (spec.quantization is None and "_lora_" not in name)
