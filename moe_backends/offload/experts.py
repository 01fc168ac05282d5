"""A layer's routed experts in host memory: which side runs each, and the sum of the sides."""

import contextlib
import itertools
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from moe_backends.backend import BackendError, Batch, CanonicalExperts, Weights
from moe_backends.base.modes import is_transformed, needs_gradients
from moe_backends.offload import streaming
from moe_backends.offload.host import Host, host_runner
from moe_backends.offload.options import Offload
from moe_backends.offload.residents import Residents
from moe_backends.offload.subsets import subset_runner
from moe_backends.routes import LocalRoutes
from moe_backends.runtime.runner import Runner

# A compiled graph that had the host's tensors as inputs could not be captured. So its operator takes only the
# residents' table, and looks up the rest by that tensor's address. Layers of one shape then share a compiled graph.
_BY_TABLE: "weakref.WeakValueDictionary[int, OffloadedExperts]" = weakref.WeakValueDictionary()


class Source(NamedTuple):
    """A module's runner for all slots on the accelerator, and its own dictionaries of parameters and of buffers."""

    runner: Runner
    tables: Sequence[dict[str, Any]]

    @classmethod
    def of(cls, module: Any) -> "Source":
        return cls(module.runner, (module._parameters, module._buffers))

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: tensor for table in self.tables for name, tensor in table.items()}


class OffloadedExperts:
    """Runs experts whose tensors are all in host memory, in the canonical layout.

    The accelerator has copies of the residents. Since the host has every expert, a swap only copies in one direction,
    and loading and saving need not know which experts are resident.

    Args:
        slots: The local slots that start out resident. By default they are the first ones.
        earlier: The layer's offloaded experts before a conversion to another device or dtype.
    """

    def __init__(
        self,
        options: Offload,
        base: Source,
        adapters: Source | None = None,
        slots: Sequence[int] | None = None,
        earlier: "OffloadedExperts | None" = None,
    ) -> None:
        runner = base.runner
        for each in (runner, host_runner(runner)):
            if not isinstance(each.experts, CanonicalExperts):
                raise BackendError(
                    f"backend {each.backend.name} keeps these experts in a layout of its own, so they cannot be "
                    "offloaded; choose another format"
                )
        self.options, self._base, self._adapters = options, base, adapters
        self._host: Host = Host(runner, None if earlier is None else earlier._host)
        slots = range(options.resident_experts) if slots is None else slots
        with torch.inference_mode(False):
            self._residents = Residents(slots, runner.spec.num_local_experts, runner.device)
        self._streamer: streaming.Streamer | None = None  # which is made again after a swap
        torch._dynamo.mark_static_address(self._residents.table, guard=False)  # or a CUDA graph would pass a copy
        _BY_TABLE[self._residents.table.data_ptr()] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return OffloadedExperts, (self.options, self._base, self._adapters, self.resident_slots)

    @property
    def resident_slots(self) -> tuple[int, ...]:
        return self._residents.slots

    # The weights.

    def allocate(self) -> Weights:
        spec = self._base.runner.spec
        layouts = spec.tensors.items()
        return {name: self._host.empty((spec.num_local_experts, *shape), dtype) for name, (shape, dtype) in layouts}

    def follow(self, adapters: Source | None) -> None:
        """Bring the residents up to date after a change of the layer, which now has these adapters."""
        self._adapters = adapters
        self._refresh()

    @contextlib.contextmanager
    def writing(self, slots: Collection[int]) -> Iterator[None]:
        """Wrap a write to `slots`, so that no other resident has to be copied again."""
        self._refresh()
        yield
        self._residents.copy(self._residents.stale(self._base.tensors), slots)

    def swap(self, slots: Sequence[int]) -> None:
        self._refresh()
        self._streamer = None
        self._residents.swap(self._tensors(True), slots)

    def check(self) -> None:
        """Prepare for a call or a replay. Raise if an earlier replay has failed."""
        self._host.raise_failure()
        self._refresh()

    def variants(self) -> Iterator[tuple[Runner, Weights]]:
        """Yield each runner that a call can use on the accelerator, with weights for it."""
        self._refresh()
        for has_adapters in {False, self._adapters is not None}:
            whole, host = self._runner(has_adapters), self._tensors(has_adapters)
            if self.resident_slots:
                yield self._on_accelerator(whole, host)
            if self._has_others:
                yield self._streaming.fetched(whole, host, 0)

    def _refresh(self) -> None:
        if not self._residents.stale(self._tensors(True)):
            return
        if self._host.is_capturing():
            raise RuntimeError("this layer's offloaded weights have changed; call it once before capturing a graph")
        with torch.inference_mode(False):
            for table in (table for source in (self._base, self._adapters) if source for table in source.tables):
                for name, tensor in table.items():
                    if not self._host.holds(tensor):  # as after a cast or a deep copy
                        copy = self._host.empty(tensor.shape, tensor.dtype).copy_(tensor.detach())
                        table[name] = nn.Parameter(copy, False) if isinstance(tensor, nn.Parameter) else copy
            self._host.cancel_replaced(host := self._tensors(True))
            self._residents.copy(self._residents.stale(host))

    def _tensors(self, has_adapters: bool) -> Weights:
        return self._base.tensors | (self._adapters.tensors if has_adapters and self._adapters else {})

    def _runner(self, has_adapters: bool) -> Runner:
        return (self._adapters if has_adapters and self._adapters else self._base).runner

    # A call.

    def run(self, batch: Batch, routes: LocalRoutes) -> torch.Tensor:
        """Return what `Runner.run` would."""
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self._base.tensors.values()):
            raise RuntimeError(
                "offloaded experts cannot be trained; call experts.requires_grad_(False) on each MoELayer, "
                'or freeze the parameters whose names contain "layer.experts."'
            )
        if not torch.compiler.is_compiling():
            return self._run(batch, routes)
        if needs_gradients(*batch, routes.weights):
            return torch.compiler.disable(self._run)(batch, routes)
        return _run_by_table(self._residents.table, *batch, routes.ids, routes.weights)

    def _run(self, batch: Batch, routes: LocalRoutes) -> torch.Tensor:
        self.check()
        has_adapters, bare = batch.adapters is not None, batch._replace(addend=None)
        whole, host = self._runner(has_adapters), self._tensors(has_adapters)
        resident_ids, host_ids = self._residents.table[:, routes.ids]

        def residents_and_addend() -> torch.Tensor | None:
            if not self.resident_slots:
                return batch.addend
            runner, copies = self._on_accelerator(whole, host)
            return runner.run(copies, batch, LocalRoutes(resident_ids, routes.weights))

        if not self._has_others:
            return residents_and_addend()  # type: ignore[return-value]
        if needs_gradients(*batch, routes.weights) or is_transformed() or batch.x.dtype != whole.spec.dtype:
            if self._host.is_capturing():
                raise RuntimeError("a training call through offloaded experts cannot be captured")
            terms = self._streaming.differentiable_terms(whole, host, bare, routes)
            return _sum(itertools.chain([residents_and_addend()], terms), batch.x)
        if not batch.x.numel():
            return torch.empty_like(batch.x)
        if self._streams(len(batch.x)):
            with self._streaming.terms(whole, host, bare, routes) as terms:
                return _sum(itertools.chain([residents_and_addend()], terms), batch.x)
        with self._host.running(whole, host, bare, LocalRoutes(host_ids, routes.weights)) as result:
            term = residents_and_addend()
            return result() if term is None else result().add_(term)

    def _on_accelerator(self, whole: Runner, host: Weights) -> tuple[Runner, Weights]:
        return subset_runner(whole, len(self.resident_slots)), {name: self._residents.copies[name] for name in host}

    def _streams(self, tokens: int) -> bool:
        """A graph never streams, since its copies would not follow a swap."""
        runner = self._base.runner
        if self._host.is_capturing():
            return False
        if self.options.stream_tokens is not None:
            return tokens >= self.options.stream_tokens
        if tokens < streaming.MIN_TOKENS or runner.device.type == "cpu":
            return False
        return tokens >= streaming.crossover(runner, self._base.tensors)

    @property
    def _has_others(self) -> bool:
        return len(self.resident_slots) < self._base.runner.spec.num_local_experts

    @property
    def _streaming(self) -> streaming.Streamer:
        if self._streamer is None:
            with torch.inference_mode(False):
                self._streamer = streaming.Streamer(self._base.runner, self._residents.others)
        return self._streamer


def _sum(terms: Iterable[torch.Tensor | None], x: torch.Tensor) -> torch.Tensor:
    """Add the terms in float32, and return the total in the dtype of x."""
    total = x.new_zeros(x.shape, dtype=torch.float32)
    for term in terms:
        total = total if term is None else total + term
    return total.to(x.dtype)


@torch.library.custom_op("moe_backends::run_offloaded", mutates_args=())
def _run_by_table(
    table: torch.Tensor,
    x: torch.Tensor,
    addend: torch.Tensor | None,
    adapters: torch.Tensor | None,
    ids: torch.Tensor,
    weights: torch.Tensor,
) -> torch.Tensor:
    if (experts := _BY_TABLE.get(table.data_ptr())) is None or experts._residents.table.device != table.device:
        raise RuntimeError("a graph does not contain offloaded experts, so it cannot be saved or run without its layer")
    with torch.no_grad():
        return experts._run(Batch(x, addend, adapters), LocalRoutes(ids, weights))


@_run_by_table.register_fake
def _(table: torch.Tensor, x: torch.Tensor, *others: object) -> torch.Tensor:
    return x.new_empty(x.shape)
