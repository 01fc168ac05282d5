"""Running experts on the CPU for tokens on an accelerator, while the accelerator goes on with other work."""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from moe_backends.backend import Batch, BindableExperts, HostCall, LinkingBackend, Weights
from moe_backends.routes import LocalRoutes
from moe_backends.runtime.discovery import select_for_host
from moe_backends.runtime.runner import Runner, runner_for

_CPU = torch.device("cpu")

Result = Callable[[], torch.Tensor]
"""Returns the host's output on the accelerator. Work that is issued before it is called overlaps the host's."""


@functools.cache
def host_runner(whole: Runner) -> Runner:
    return runner_for(select_for_host(whole.spec), whole.spec, None, _CPU)


@functools.cache
def side_stream(device: torch.device) -> Any:
    """Return the stream for copies between the host and `device`. It has priority, since the CPU waits for them."""
    module = torch.get_device_module(device)
    return module.Stream() if device.type == "cpu" else module.Stream(device, priority=-1)


class _Captured(NamedTuple):
    """A call that a graph may replay at any time, and the addresses of the weights that it reads."""

    call: HostCall
    addresses: dict[str, int]


class Host:
    """The CPU's side of one layer. An eager call runs on the calling thread, and a captured one in a host callback."""

    def __init__(self, runner: Runner, earlier: "Host | None" = None) -> None:
        """`earlier` is the layer's host before a conversion. Its calls must last as long as their graphs."""
        self._device, self._module = runner.device, torch.get_device_module(runner.device)
        backend = runner.backend
        self._link = backend.host_link(runner.device) if isinstance(backend, LinkingBackend) else None
        self._captured: list[_Captured] = [] if earlier is None else [*earlier._captured]
        if self._link is not None:
            weakref.finalize(self, _wait_for, self._link.synchronize, self._captured)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Return a host tensor, which is pinned if the backend can do that."""
        if self._link is None or not math.prod(shape):
            return torch.empty(*shape, dtype=dtype, device=_CPU)
        return self._link.pinned(math.prod(shape) * dtype.itemsize).view(dtype).view(*shape).detach()

    def holds(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor is like one from `empty`, and has a version counter."""
        is_placed = self._link is None or self._device.type == "cpu" or not tensor.numel() or tensor.is_pinned()
        return tensor.is_cpu and tensor.is_contiguous() and is_placed and not tensor.is_inference()

    def is_capturing(self) -> bool:
        return self._link is not None and self._link.is_capturing()

    def raise_failure(self) -> None:
        """Raise, once, if a replay has failed on the CPU."""
        for call, _ in self._captured:
            if error := call.take_error():
                raise RuntimeError(f"a replay of a graph gave NaN for this layer's offloaded experts, because {error}")

    def cancel_replaced(self, weights: Weights) -> None:
        """Make the captured calls fail whose weights are no longer the layer's."""
        for call, addresses in self._captured:
            if any(name not in weights or weights[name].data_ptr() != old for name, old in addresses.items()):
                call.cancel()
                addresses.clear()

    def running(
        self, whole: Runner, weights: Weights, batch: Batch, routes: LocalRoutes
    ) -> contextlib.AbstractContextManager[Result]:
        """Return a context in which the CPU runs these routes. `batch.addend` is not added."""
        inputs = [routes.ids, routes.weights, *([] if batch.adapters is None else [batch.adapters]), batch.x]
        return (self._in_graph if self.is_capturing() else self._eagerly)(host_runner(whole), weights, inputs)

    @contextlib.contextmanager
    def _eagerly(self, runner: Runner, weights: Weights, inputs: list[torch.Tensor]) -> Iterator[Result]:
        copies, arrived = [tensor.to(_CPU, non_blocking=True) for tensor in inputs], self._module.Event()
        arrived.record(self._module.current_stream(self._device))

        def result() -> torch.Tensor:
            arrived.synchronize()
            return runner.run(weights, *_arguments(copies)).to(self._device)

        yield result

    @contextlib.contextmanager
    def _in_graph(self, runner: Runner, weights: Weights, inputs: list[torch.Tensor]) -> Iterator[Result]:
        assert self._link is not None
        if not isinstance(runner.experts, BindableExperts):
            raise RuntimeError(
                f"offloaded experts that run on the {runner.backend.name} backend cannot be captured in a graph; "
                "`moe-backends doctor` says why the cpu backend is not used"
            )
        x, sizes = inputs[-1], [tensor.nbytes for tensor in inputs]
        sent, received = self._link.pinned(sum(sizes)), self._link.pinned(x.nbytes)
        staged = [_as_like(part, tensor) for part, tensor in zip(sent.split(sizes), inputs, strict=True)]
        call = runner.experts.bind(weights, *_arguments(staged), _as_like(received, x))
        self._captured.append(_Captured(call, {name: tensor.data_ptr() for name, tensor in weights.items()}))
        main, side = self._module.current_stream(self._device), side_stream(self._device)
        # Kernels write and read the host's memory themselves, since a copy engine takes 10 us or more to start.
        outgoing, incoming = self._link.mapped(sent), _as_like(self._link.mapped(received), x)
        torch.cat([tensor.contiguous().view(-1).view(torch.uint8) for tensor in inputs], out=outgoing)

        def result() -> torch.Tensor:
            main.wait_stream(side)
            return incoming * 1

        side.wait_stream(main)
        try:
            with self._module.stream(side):
                self._link.enqueue(call)
            yield result
        except BaseException:
            main.wait_stream(side)  # or ending the capture would fail and hide this error
            raise


def _as_like(data: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    return data.view(tensor.dtype).view(tensor.shape)


def _arguments(inputs: Sequence[torch.Tensor]) -> tuple[Batch, LocalRoutes]:
    ids, factors, *adapters, x = inputs  # x is last, so that the 32-bit values are aligned when all are joined
    return Batch(x, None, *adapters), LocalRoutes(ids, factors)


def _wait_for(synchronize: Callable[[], None], captured: list[_Captured]) -> None:
    """Let the replays that are under way finish before their calls are freed."""
    if captured:
        synchronize()
