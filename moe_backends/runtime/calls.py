"""Direct calls of a backend, outside autograd and the compiler.

They handle empty batches and the backend's optional parts, so that neither a backend nor a caller has to.
"""

from collections.abc import Set

import torch

from moe_backends.backend import (
    Backend,
    BackendError,
    Batch,
    CanonicalExperts,
    DifferentiableExperts,
    FusableExperts,
    LinearTopK,
    Routing,
    RoutingBackend,
    SavingExperts,
    Weights,
)
from moe_backends.base.modes import without_autocast
from moe_backends.portable import router as portable_router
from moe_backends.portable.experts import PortableExperts
from moe_backends.routes import LocalRoutes, LogicalRoutes
from moe_backends.runtime.repacking import PortableOnRepacked, as_repacked
from moe_backends.specs import ExpertsSpec, RouterSpec

# A custom operator cannot take a Python object, so it looks its backend up by a key. The key is made from the specs and
# not from a layer's name, so that layers of the same shape share one compiled graph.
_BY_KEY: dict[str, "BackendCalls"] = {}


class BackendCalls:
    """One backend's experts and router for one spec and device. It holds no weights."""

    def __init__(
        self, key: str, backend: Backend, spec: ExpertsSpec, router: RouterSpec | None, device: torch.device
    ) -> None:
        self.backend, self.spec, self.router_spec, self.device = backend, spec, router, device
        self.experts = backend.build(spec, device)
        self.top_k = self.fused = None
        if router is not None and router.features <= backend.probe(device).features:
            if isinstance(backend, RoutingBackend):
                self.top_k = backend.build_router(router, device)
            if isinstance(self.experts, FusableExperts):
                self.fused = self.experts.fuse(router)
        self.linear = self.top_k.linear if isinstance(self.top_k, LinearTopK) else None
        self._saving = self.experts if isinstance(self.experts, SavingExperts) else None
        self._differentiable = self.experts if isinstance(self.experts, DifferentiableExperts) else None
        _BY_KEY[key] = self

    @property
    def saves(self) -> bool:
        return self._saving is not None

    def logits(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        logits = self.linear(x, weight, bias) if self.linear and x.numel() else None
        return portable_router.linear(x, weight, bias) if logits is None else logits

    def route(self, logits: torch.Tensor, bias: torch.Tensor | None) -> LogicalRoutes:
        assert self.top_k is not None
        assert self.router_spec is not None
        return self.top_k(logits, bias) if logits.numel() else portable_router.route(self.router_spec, logits, bias)

    def run(self, weights: Weights, batch: Batch, routes: LocalRoutes) -> torch.Tensor:
        return self.experts.run(weights, batch, routes) if batch.x.numel() else batch.x.new_empty(batch.x.shape)

    def route_and_run(self, weights: Weights, batch: Batch, routing: Routing) -> torch.Tensor:
        assert self.fused is not None
        return self.fused(weights, batch, routing) if batch.x.numel() else batch.x.new_empty(batch.x.shape)

    def run_for_backward(
        self, weights: Weights, batch: Batch, routes: LocalRoutes
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the output, and what `backward` takes as `saved`."""
        if self._saving is not None and batch.x.numel():
            return self._saving.run_for_backward(weights, batch, routes)
        return self.run(weights, batch, routes), self.allocate_saved(batch.x)

    def allocate_saved(self, x: torch.Tensor) -> torch.Tensor:
        spec = self.spec
        return x.new_empty((x.shape[0] * spec.top_k, spec.activation.parts * spec.intermediate_size * self.saves))

    def backward(
        self,
        weights: Weights,
        batch: Batch,
        routes: LocalRoutes,
        grad_y: torch.Tensor,
        wanted: Set[str],
        saved: list[torch.Tensor],
    ) -> dict[str, torch.Tensor]:
        """Return every gradient in `wanted`. If `saved` is empty, the pre-activation is computed again."""
        if not (wanted and batch.x.numel()):
            inputs = {"x": batch.x, "route_weights": routes.weights, **weights}
            return {name: torch.zeros_like(inputs[name]) for name in wanted}
        arguments, found = (weights, batch, routes, grad_y.contiguous()), {}
        with without_autocast(grad_y.device):
            if self._saving is not None:
                found = self._saving.backward(*arguments, wanted, saved or [self.run_for_backward(*arguments[:3])[1]])
            elif self._differentiable is not None:
                found = self._differentiable.backward(*arguments, wanted)
            if missing := {name for name in wanted if found.get(name) is None}:
                found = found | self.portable().backward(*arguments, missing, [])
        return found

    def check_differentiable(self) -> None:
        if self._differentiable is None:
            self.portable()

    def portable(self) -> PortableExperts | PortableOnRepacked:
        """Return experts in plain PyTorch that can read this backend's weights."""
        if repacked := as_repacked(self.experts):
            return PortableOnRepacked(repacked, self.spec, self.device)
        if not isinstance(self.experts, CanonicalExperts):
            raise BackendError(
                f"backend {self.backend.name} cannot give gradients: call the layer under torch.no_grad(), "
                'or build it with backend="portable"'
            )
        return PortableExperts(self.spec, self.device)


def calls_by_key(key: str) -> BackendCalls:
    if key not in _BY_KEY:
        raise BackendError(f"this graph was traced in another process; first build the layer that it ran: {key}")
    return _BY_KEY[key]
