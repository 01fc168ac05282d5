"""The protocol that a vendor implements.

A backend is a class, built with no arguments, that is named in the entry-point group `moe_backends.backends`.
It keeps no weights: the layer owns them, and the core sees to gradients and to `torch.compile`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import torch

from moe_backends.routes import LocalRoutes, LogicalRoutes
from moe_backends.specs import ExpertsSpec, RouterSpec

Weights = Mapping[str, torch.Tensor]
"""Tensors by name. Each has the local slot as its first dimension, so an expert moves by moving its rows."""


class BackendError(RuntimeError):
    """A backend is unknown, broken, or cannot serve this device or this layer."""


@dataclass(frozen=True)
class Capabilities:
    """What a backend can do on one device.

    Attributes:
        features: An allow-list. Experts with a feature that is not named here are refused, and a router with
            one gets the portable router. See `ExpertsSpec.features` and `RouterSpec.features`.
        summary: A few words on the device and the software, for people.
    """

    features: frozenset[str]
    summary: str


class Batch(NamedTuple):
    """The tokens of one call, of which there is at least one.

    Attributes:
        x: [T, H] in the spec's dtype. Never written to.
        addend: [T, H] in that dtype or float32, to join the float32 sum before it is rounded.
        adapters: int32 [T], each token's adapter or -1. Given if, and only if, the spec has an `adapter_rank`.
    """

    x: torch.Tensor
    addend: torch.Tensor | None = None
    adapters: torch.Tensor | None = None

    def rows(self, span: slice) -> "Batch":
        return Batch(self.x[span], *(None if tensor is None else tensor[span] for tensor in self[1:]))


class Routing(NamedTuple):
    """What it takes to get from logits to local slots on one rank.

    Attributes:
        logits: [T, columns] of any float dtype.
        bias: [columns] float32, the selection bias.
        slots: int32, the local slot for each column.
        load: int64, to be raised by one for each route to a column, except in rows whose weights are NaN.
    """

    logits: torch.Tensor
    bias: torch.Tensor | None
    slots: torch.Tensor
    load: torch.Tensor


class Experts(Protocol):
    """The experts of one spec on one device. Layers of the same spec share one such object."""

    def allocate(self) -> Weights:
        """Room for every local slot, in whatever layout `run` likes."""

    def load(self, weights: Weights, slot: int, expert: Mapping[str, torch.Tensor]) -> None:
        """Write some or all of one expert's `ExpertsSpec.tensors` into a slot, in place."""

    def run(self, weights: Weights, batch: Batch, routes: LocalRoutes) -> torch.Tensor:
        """The weighted sum over each token's experts, as a new contiguous [T, H] tensor. It writes to no argument."""


class Backend(Protocol):
    """Importing and building one must not create a device context, so that the process can still fork.

    Attributes:
        name: The same as its entry point's.
        device_type: As in `torch.device.type`; None for any.
        priority: Automatic selection tries higher ones first. The portable backend has 0.
    """

    name: str
    device_type: str | None
    priority: int

    def probe(self, device: torch.device) -> Capabilities:
        """Raise `BackendError` with the cause and the cure if this device cannot be used."""

    def refusals(self, spec: ExpertsSpec, device: torch.device) -> Sequence[str]:
        """Reasons beyond the allow-list, such as a size, why `spec` cannot be built."""

    def build(self, spec: ExpertsSpec, device: torch.device) -> Experts: ...


class TopK(Protocol):
    def __call__(self, logits: torch.Tensor, bias: torch.Tensor | None) -> LogicalRoutes:
        """int64 ids and float32 weights for at least one row of logits, as `reference.route` gives them."""


Router = TopK
"""The name of `TopK` in release 0.1.0."""


class RouteAndRun(Protocol):
    def __call__(self, weights: Weights, batch: Batch, routing: Routing) -> torch.Tensor: ...


Addend = Callable[[torch.Tensor], torch.Tensor]
"""From `Batch.x` to `Batch.addend`."""


@runtime_checkable
class OverlappingStep(Protocol):
    """Optional: a `RouteAndRun` that can start on the routed experts while the shared one runs."""

    def overlaps(self, x: torch.Tensor) -> bool:
        """Whether to take `run_beside` for these tokens, now."""

    def run_beside(self, addend: Addend, weights: Weights, batch: Batch, routing: Routing) -> torch.Tensor:
        """As a call, with a batch that still lacks its addend."""


@runtime_checkable
class RoutingBackend(Protocol):
    """Optional: a backend with a router of its own."""

    def build_router(self, spec: RouterSpec, device: torch.device) -> TopK: ...


@runtime_checkable
class DiagnosingBackend(Protocol):
    """Optional: a backend that can tell `doctor` what a machine lacks."""

    def diagnose(self) -> str:
        """Why torch shows no device for this backend, and the cure."""


@runtime_checkable
class FusableExperts(Protocol):
    """Optional: experts that can route as well, in one step, when no exchange lies in between."""

    def fuse(self, spec: RouterSpec) -> RouteAndRun: ...


class CanonicalExperts:
    """A base for experts that keep the canonical layout. Only these give gradients, convert or borrow weights."""

    def __init__(self, spec: ExpertsSpec, device: torch.device) -> None:
        self.spec = spec
        self.device = device

    def allocate(self) -> Weights:
        return {
            name: torch.empty(self.spec.num_local_experts, *shape, dtype=dtype, device=self.device)
            for name, (shape, dtype) in self.spec.tensors.items()
        }

    def load(self, weights: Weights, slot: int, expert: Mapping[str, torch.Tensor]) -> None:
        for name, tensor in expert.items():
            weights[name][slot].copy_(tensor)
