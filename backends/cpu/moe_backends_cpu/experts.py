"""The experts: one call of the kernels for a whole layer."""

import functools
from collections.abc import Set
from typing import Any

import torch

from moe_backends.backend import Batch, CanonicalExperts, HostCall, RouteAndRun, Routing, Weights
from moe_backends.chunks import in_chunks, max_chunk_tokens
from moe_backends.portable.experts import PortableExperts
from moe_backends.routes import SKIP, STRAY, LocalRoutes, LogicalRoutes
from moe_backends.specs import ExpertsSpec, RouterSpec
from moe_backends_cpu import interface
from moe_backends_cpu.interface import FLOATS, IDS
from moe_backends_cpu.job import CpuJob
from moe_backends_cpu.library import Library
from moe_backends_cpu.router import CpuRouter
from moe_backends_cpu.weights import UnreadableError, address_of, describe_experts, views_of


class CpuExperts(CanonicalExperts):
    """Implements `backend.Experts`, `backend.FusableExperts`, `backend.SavingExperts` and `backend.BindableExperts`.

    The backward is the portable one. So is the forward for tensors that the kernels cannot read in place.
    """

    def __init__(self, spec: ExpertsSpec, device: torch.device, library: Library) -> None:
        super().__init__(spec, device)
        self._library, self._portable = library, PortableExperts(spec, device)
        self._describe = functools.lru_cache(maxsize=1024)(functools.partial(describe_experts, spec))
        self._bytes_per_token = 4 * spec.hidden_size
        self.max_tokens = max_chunk_tokens(self._bytes_per_token)

    def run(self, weights: Weights, batch: Batch, routes: LocalRoutes) -> torch.Tensor:
        try:
            return in_chunks(
                lambda *chunk: self.run_natively(interface.Call(), weights, *chunk),
                batch,
                routes,
                self._bytes_per_token,
            )
        except UnreadableError:
            return self._portable.run(weights, batch, routes)

    def run_for_backward(
        self, weights: Weights, batch: Batch, routes: LocalRoutes
    ) -> tuple[torch.Tensor, torch.Tensor]:
        spec = self.spec
        saved = batch.x.new_empty((routes.ids.numel(), spec.activation.parts, spec.intermediate_size))
        try:
            y = self.run_natively(interface.Call(saved=address_of(saved)), weights, batch, routes)
        except UnreadableError:
            return self._portable.run_for_backward(weights, batch, routes)
        return y, (saved.mT if spec.interleaved else saved).flatten(1)

    def backward(
        self,
        weights: Weights,
        batch: Batch,
        routes: LocalRoutes,
        grad_y: torch.Tensor,
        wanted: Set[str],
        saved: list[torch.Tensor],
    ) -> dict[str, torch.Tensor]:
        return self._portable.backward(weights, batch, routes, grad_y, wanted, saved)

    def fuse(self, spec: RouterSpec) -> RouteAndRun:
        return CpuStep(self, CpuRouter(spec, self._library))

    def bind(self, weights: Weights, batch: Batch, routes: LocalRoutes, out: torch.Tensor) -> HostCall:
        try:
            tensors = self._complete(call := interface.Call(), batch, routes, out)
            description = self._describe(views_of(weights))
        except UnreadableError:
            raise ValueError("these tensors do not have the shapes and dtypes that the experts need") from None
        return CpuJob(self._library, description, weights, call, tensors)

    def run_natively(
        self, call: Any, weights: Weights, batch: Batch, routes: LocalRoutes | LogicalRoutes | None = None
    ) -> torch.Tensor:
        """Complete an `interface.Call` and run it. Without `routes`, it must have a router."""
        tensors = self._complete(call, batch, routes, None)
        self._library("run_experts", self._describe(views_of(weights)), call)
        return tensors[0]

    def _complete(
        self, call: Any, batch: Batch, routes: LocalRoutes | LogicalRoutes | None, y: torch.Tensor | None
    ) -> list[torch.Tensor]:
        """Point `call` to its tensors, and return them with the output first. They must be kept until it has run."""
        spec, (x, addend, adapters) = self.spec, batch
        tokens = call.tokens = x.shape[0]
        if x.dtype != spec.dtype or x.shape != (tokens, spec.hidden_size):
            raise UnreadableError
        x = x.contiguous()
        tensors = [y := torch.empty_like(x) if y is None else y, x]
        call.x, call.y = address_of(x), address_of(y)
        call.x_type = call.y_type = FLOATS[spec.dtype]
        if routes is not None:
            ids, factors = routes.ids.contiguous(), routes.weights
            if not (ids.shape == factors.shape == (tokens, spec.top_k) and factors.dtype == torch.float32):
                raise UnreadableError
            call.ids, call.ids_type = address_of(ids), IDS[ids.dtype]
            call.weights = address_of(factors := factors.contiguous())
            tensors += ids, factors
        if addend is not None:
            if addend.shape != x.shape or addend.dtype not in FLOATS:
                raise UnreadableError
            call.addend, call.addend_type = address_of(addend := addend.contiguous()), FLOATS[addend.dtype]
            tensors.append(addend)
        if spec.adapter_rank:
            if adapters is None or adapters.shape != (tokens,):
                raise UnreadableError
            call.adapters = address_of(adapters := adapters.int().contiguous())
            tensors.append(adapters)
        return tensors


class CpuStep:
    """Implements `backend.RouteAndRun` and `backend.MappingStep`."""

    def __init__(self, experts: CpuExperts, router: CpuRouter) -> None:
        self._experts, self._router, self._columns = experts, router, router.spec.num_columns

    def __call__(self, weights: Weights, batch: Batch, routing: Routing) -> torch.Tensor:
        logits, bias, slots, load = routing
        try:
            call = self._new_call(batch, slots, load)
            _kept = self._router.add_to(call, logits, bias)
            return self._experts.run_natively(call, weights, batch)
        except UnreadableError:
            return self._in_steps(weights, batch, self._router(logits, bias), slots, load)

    def run_routes(
        self, weights: Weights, batch: Batch, routes: LogicalRoutes, slots: torch.Tensor, load: torch.Tensor
    ) -> torch.Tensor:
        try:
            return self._experts.run_natively(self._new_call(batch, slots, load), weights, batch, routes)
        except UnreadableError:
            return self._in_steps(weights, batch, routes, slots, load)

    def _new_call(self, batch: Batch, slots: torch.Tensor, load: torch.Tensor) -> Any:
        call = interface.Call(batch.x.shape[0])
        if call.tokens > self._experts.max_tokens or slots.dtype != torch.int32 or load.dtype != torch.int64:
            raise UnreadableError
        call.expert_map, call.load, call.columns = address_of(slots), address_of(load), self._columns
        return call

    def _in_steps(
        self, weights: Weights, batch: Batch, routes: LogicalRoutes, slots: torch.Tensor, load: torch.Tensor
    ) -> torch.Tensor:
        """Map and count in PyTorch, for a batch that has to be split or for tensors that the kernels cannot read."""
        ids = routes.ids.long()
        columns = ids.clamp(0, self._columns - 1)
        local = slots[columns].long().where(ids == columns, ids.where(ids == SKIP, STRAY))
        y = self._experts.run(weights, batch, LocalRoutes(local, routes.weights))
        load.scatter_add_(0, columns.flatten(), ((ids == columns) & ~routes.weights.isnan()).long().flatten())
        return y
