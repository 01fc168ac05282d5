"""The protocol that a vendor implements.

A backend is a class that is registered in the entry-point group `moe_backends.backends` and constructed with no
arguments. `Backend` and `Experts` are required, and the protocols marked "Optional" add to them. A backend holds no
weights: the layer owns them, and the core (this package) connects it to autograd and `torch.compile`.

In shapes, T is the number of tokens, H the hidden size and K the top-k. A slot is the storage for one expert's weights,
and the local slots are those of this rank. `specs.py` has the static description of a layer, and `routes.py` the ids.
"""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import torch

from moe_backends.routes import LocalRoutes, LogicalRoutes
from moe_backends.specs import ExpertsSpec, RouterSpec

Weights = Mapping[str, torch.Tensor]
"""Tensors by name. Each is indexed first by local slot, so the core can move an expert without knowing the layout."""


class BackendError(RuntimeError):
    """A backend is unknown, broken, or cannot serve this device or this layer."""


@dataclass(frozen=True)
class Capabilities:
    """What a backend can do on one device.

    Attributes:
        features: An allow-list of the strings in `ExpertsSpec.features` and `RouterSpec.features`. The core refuses
            experts that need a feature which is not listed. A router that needs one falls back to the portable router.
        summary: A short description of the device and its software, which `moe-backends doctor` prints.
    """

    features: frozenset[str]
    summary: str


class Batch(NamedTuple):
    """The tokens of one call. A backend is never given an empty batch.

    Attributes:
        x: [T, H] in the spec's dtype. It must not be modified.
        addend: A term to add to the output, such as the shared expert's: [T, H] in the spec's dtype or in float32.
            Add it to the float32 sum before the cast to the output dtype, so that the output is rounded only once.
        adapters: int32 [T], each token's LoRA adapter, or -1 for none. It is given if and only if the spec has an
            `adapter_rank`.
    """

    x: torch.Tensor
    addend: torch.Tensor | None = None
    adapters: torch.Tensor | None = None

    def rows(self, span: slice) -> "Batch":
        return Batch(self.x[span], *(None if tensor is None else tensor[span] for tensor in self[1:]))


class Routing(NamedTuple):
    """The inputs with which a `RouteAndRun` gets from router logits to local slots.

    The router has a column for each logical expert and each zero expert.

    Attributes:
        logits: [T, columns] of any float dtype.
        bias: float32 [columns], the selection bias. It affects which experts are chosen, but not their weights.
        slots: int32, the expert map. It gives each column's local slot, or `SKIP` if this rank does not run it.
        load: int64, a counter for each column. Add one in place for each route to that column, except for tokens whose
            routing weights are NaN.
    """

    logits: torch.Tensor
    bias: torch.Tensor | None
    slots: torch.Tensor
    load: torch.Tensor


class Experts(Protocol):
    """The expert computation for one spec on one device. All layers with that spec share one instance."""

    def allocate(self) -> Weights:
        """Return uninitialized weights for all local slots, in whichever layout suits `run`."""

    def load(self, weights: Weights, slot: int, expert: Mapping[str, torch.Tensor]) -> None:
        """Write one expert into a slot, in place. `expert` has some or all of `ExpertsSpec.tensors`."""

    def run(self, weights: Weights, batch: Batch, routes: LocalRoutes) -> torch.Tensor:
        """Return the weighted sum of each token's experts, plus `batch.addend`.

        The result is a new contiguous [T, H] tensor in the spec's dtype. The arguments must not be modified.
        """


class Backend(Protocol):
    """The class that an entry point names.

    Importing and constructing it must not create a device context, so that the process can still fork.

    Attributes:
        name: The name of its entry point.
        device_type: The `torch.device.type` that it runs on, or None for any.
        priority: Automatic selection tries higher priorities first. The portable backend has 0.
    """

    name: str
    device_type: str | None
    priority: int

    def probe(self, device: torch.device) -> Capabilities:
        """Return what is supported on `device`. If it is unusable, raise `BackendError` with the cause and a remedy."""

    def refusals(self, spec: ExpertsSpec, device: torch.device) -> Sequence[str]:
        """Return any reasons against `spec` that the allow-list cannot express, such as an unsupported size."""

    def build(self, spec: ExpertsSpec, device: torch.device) -> Experts:
        """Return the experts for a spec that passed the allow-list and has no refusals."""


class TopK(Protocol):
    """A router's top-k step, which turns logits into expert ids and weights."""

    def __call__(self, logits: torch.Tensor, bias: torch.Tensor | None) -> LogicalRoutes:
        """Return int64 ids and float32 weights, as `reference.route` defines them. `logits` has at least one row."""


Router = TopK
"""The name of `TopK` in release 0.1.0."""


class RouteAndRun(Protocol):
    """Routing and the experts as one step."""

    def __call__(self, weights: Weights, batch: Batch, routing: Routing) -> torch.Tensor:
        """Route the tokens, update `routing.load`, and return what `Experts.run` would for those routes."""


Addend = Callable[[torch.Tensor], torch.Tensor]
"""A function that computes `Batch.addend` from `Batch.x`. In practice it is the shared expert."""


@runtime_checkable
class OverlappingStep(Protocol):
    """Optional: a `RouteAndRun` that can overlap the routed experts with the shared one, as on a second stream."""

    def overlaps(self, x: torch.Tensor) -> bool:
        """Return whether this call should use `run_beside`. If not, the core runs the shared expert first."""

    def run_beside(self, addend: Addend, weights: Weights, batch: Batch, routing: Routing) -> torch.Tensor:
        """Return what `__call__` would, running the routed experts concurrently with `addend(batch.x)`.

        `batch.addend` is None here, and the result of `addend` takes its place.
        """


@runtime_checkable
class MappingStep(Protocol):
    """Optional: a `RouteAndRun` that also takes a caller's own routes, which saves the core's steps around `run`."""

    def run_routes(
        self, weights: Weights, batch: Batch, routes: LogicalRoutes, slots: torch.Tensor, load: torch.Tensor
    ) -> torch.Tensor:
        """Return what `__call__` would if the router had chosen `routes`. `slots` and `load` are as in `Routing`.

        The ids are int32 or int64. `SKIP` adds nothing, and any other id that is no column makes its token NaN.
        """


@runtime_checkable
class RoutingBackend(Protocol):
    """Optional: a backend that has its own top-k kernel. Other backends get the portable router."""

    def build_router(self, spec: RouterSpec, device: torch.device) -> TopK: ...


@runtime_checkable
class DiagnosingBackend(Protocol):
    """Optional: a backend that can tell `moe-backends doctor` what is missing from a machine."""

    def diagnose(self) -> str:
        """Return why torch sees no device of this backend's type, and how to fix that."""


@runtime_checkable
class FusableExperts(Protocol):
    """Optional: experts that can also do the routing. The core uses this when no tokens are sent to other ranks."""

    def fuse(self, spec: RouterSpec) -> RouteAndRun: ...


@runtime_checkable
class LinearTopK(Protocol):
    """Optional: a `TopK` that also computes the router's logits."""

    def linear(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor | None:
        """Return `x @ weight.T + bias` as contiguous float32, or None to leave this call to the portable code.

        The three may have any float dtypes, and none may be rounded: products and sums have float32's accuracy.
        """


@runtime_checkable
class DifferentiableExperts(Protocol):
    """Optional: experts that have a backward pass. Other experts get the portable one, which needs a host sync."""

    def backward(
        self, weights: Weights, batch: Batch, routes: LocalRoutes, grad_y: torch.Tensor, wanted: Set[str]
    ) -> dict[str, torch.Tensor]:
        """Return the gradients of `run`'s inputs as new tensors, each in its input's shape and dtype.

        `wanted` has names from `weights`, "x" and "route_weights". The core computes any that the result leaves out
        with the portable backward. An idle expert and a skipped route get zeros. Quantized activations pass gradients
        straight through. `batch.addend` is None, and `grad_y` is contiguous. Under `torch.compile` this runs inside a
        custom operator, where `torch.autograd.grad` does not work but `torch.func.vjp` does.
        """


@runtime_checkable
class SavingExperts(Protocol):
    """Optional: `DifferentiableExperts` that keep the pre-activation, so that the backward need not recompute it."""

    def run_for_backward(
        self, weights: Weights, batch: Batch, routes: LocalRoutes
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return what `run` does, and the output of the gate_up projection.

        That is contiguous [T * K, rows of gate_up] in the spec's dtype, in any order that suits `backward`.
        """

    def backward(
        self,
        weights: Weights,
        batch: Batch,
        routes: LocalRoutes,
        grad_y: torch.Tensor,
        wanted: Set[str],
        saved: list[torch.Tensor],
    ) -> dict[str, torch.Tensor]:
        """As in `DifferentiableExperts`. Popping the pre-activation from `saved` frees it early. Never write to it."""


@runtime_checkable
class ReadableExperts(Experts, Protocol):
    """Optional: experts in a layout of their own, which they can convert back to the canonical one.

    That gives them `read_weights`, saving, `.to()`, the portable backward, and a state dict that any backend can load.
    A tensor that stands for a canonical one must have its name.
    """

    def read(self, weights: Weights, slot: int) -> dict[str, torch.Tensor]:
        """Return all of `ExpertsSpec.tensors` for one slot, bit for bit as `load` was given them. They may be views."""


@runtime_checkable
class UpgradingExperts(Protocol):
    """Optional: `ReadableExperts` that once had no `read`, so that users hold state dicts in their own layout."""

    def upgrade(self, saved: Weights) -> Weights | None:
        """Return `saved` in the canonical layout, or None if it is not in the old one."""


class HostCall(Protocol):
    """A call of experts on the CPU that needs no Python, so that an accelerator's runtime can make it at any time.

    If it fails, it fills its output with NaN. It keeps alive all the memory that it uses.

    Attributes:
        function: The address of a C function that takes one pointer and returns nothing.
        argument: That pointer.
    """

    function: int
    argument: int

    def cancel(self) -> None:
        """Make every later call fail, and release the weights once no call is running. They have been replaced."""

    def take_error(self) -> str | None:
        """Return why a call has failed since this was last asked, or None."""


@runtime_checkable
class BindableExperts(Protocol):
    """Optional: experts on the CPU that can run inside an accelerator's graph."""

    def bind(self, weights: Weights, batch: Batch, routes: LocalRoutes, out: torch.Tensor) -> HostCall:
        """Return a call that reads these contiguous tensors when it is made, and writes what `run` returns to `out`."""


class HostLink(Protocol):
    """What offloaded experts need from one accelerator's runtime. Every method must work during a graph's capture."""

    def pinned(self, size: int) -> torch.Tensor:
        """Return `size` bytes of pinned host memory, as uint8."""

    def mapped(self, pinned: torch.Tensor) -> torch.Tensor:
        """Return a tensor on the accelerator through which kernels read and write a result of `pinned` in place."""

    def is_capturing(self) -> bool:
        """Return whether the current stream is being captured."""

    def enqueue(self, call: HostCall) -> None:
        """Make the call after the current stream's earlier work, and before its later work."""

    def synchronize(self) -> None:
        """Wait for all work on the device, unless a capture forbids that."""


@runtime_checkable
class LinkingBackend(Protocol):
    """Optional: without this, offloaded experts are not pinned, and cannot be captured in a graph."""

    def host_link(self, device: torch.device) -> HostLink: ...


class CanonicalExperts:
    """A base class for experts that keep their weights in the canonical layout, which is `ExpertsSpec.tensors`.

    Only these experts can run on tensors that others own, as in `fused_experts` (`ExpertsSpec.borrowed`) and in the
    engines. They have all that `ReadableExperts` get. A subclass has to add `run`.
    """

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
