"""Sending the experts that are not resident through the accelerator, for batches too long for the CPU."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence

import torch
from torch.utils.checkpoint import checkpoint

from moe_backends.backend import Batch, Weights
from moe_backends.base.modes import is_transformed
from moe_backends.offload.host import host_runner, side_stream
from moe_backends.offload.subsets import copy_slots, id_table, subset_runner, subset_shape
from moe_backends.routes import LocalRoutes
from moe_backends.runtime.runner import Runner
from moe_backends.specs import ExpertsSpec

MIN_TOKENS, _MAX_TOKENS = 16, 2**14  # the range in which the CPU is compared with streaming
_GROUPS = 8  # only the last group's matmuls do not overlap a copy
_MIN_GROUP_BYTES, _MAX_GROUP_BYTES = 2**25, 2**28  # a smaller group is copied faster than its kernels are launched
_CROSSOVERS: dict[tuple[Runner, int], int] = {}


def group_size(spec: ExpertsSpec, count: int) -> int:
    """Return how many of `count` experts are copied at once. A call has buffers for two such groups."""
    size = max(-(-count // _GROUPS), _MIN_GROUP_BYTES // spec.expert_bytes)
    return max(1, min(count, size, _MAX_GROUP_BYTES // spec.expert_bytes))


class Streamer:
    """Runs `slots` on the accelerator in groups. Each group's output is one term of the layer's sum."""

    def __init__(self, whole: Runner, slots: Sequence[int]) -> None:
        self._device, self._size = whole.device, group_size(whole.spec, len(slots))
        self._groups = [slots[first : first + self._size] for first in range(0, len(slots), self._size)]
        tables = [id_table(enumerate(group), whole.spec.num_local_experts) for group in self._groups]
        self._tables = torch.tensor(tables, dtype=torch.int32, device=self._device)

    def fetched(self, whole: Runner, host: Weights, index: int) -> tuple[Runner, Weights]:
        """Return the runner for a group, and a new copy of its weights."""
        copy_slots(host, buffer := self._allocate(host), enumerate(self._groups[index]))
        return subset_runner(whole, self._size), buffer

    @contextlib.contextmanager
    def terms(
        self, whole: Runner, host: Weights, batch: Batch, routes: LocalRoutes
    ) -> Iterator[Iterator[torch.Tensor]]:
        """Start the copies, and yield the groups' outputs. One group is copied while another is computed."""
        module, runner = torch.get_device_module(self._device), subset_runner(whole, self._size)
        main, side = module.current_stream(self._device), side_stream(self._device)
        buffers, arrived = [self._allocate(host) for _ in self._groups[:2]], []

        def fetch(index: int) -> None:
            side.wait_stream(main)  # which may still be reading this buffer
            with module.stream(side):
                copy_slots(host, buffers[index % 2], enumerate(self._groups[index]), non_blocking=True)
            arrived.append(module.Event())
            arrived[index].record(side)

        def outputs() -> Iterator[torch.Tensor]:
            for index, ids in enumerate(self._tables[:, routes.ids]):
                arrived[index].wait(main)
                output = runner.run(buffers[index % 2], batch, LocalRoutes(ids, routes.weights))
                if index + 2 < len(self._groups):
                    fetch(index + 2)
                yield output

        try:
            for index in range(len(buffers)):
                fetch(index)
            yield outputs()
        finally:
            main.wait_stream(side)  # the buffers return to the main stream's pool

    def differentiable_terms(
        self, whole: Runner, host: Weights, batch: Batch, routes: LocalRoutes
    ) -> Iterator[torch.Tensor]:
        """Yield what `terms` does. The backward pass copies each group again, so no weights are kept until then."""
        versions = [tensor._version for tensor in host.values()]

        def run(index: int, x: torch.Tensor, ids: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
            if versions != [tensor._version for tensor in host.values()]:
                raise RuntimeError("offloaded experts were modified between the forward pass and the backward pass")
            runner, weights = self.fetched(whole, host, index)
            return runner.run(weights, batch._replace(x=x.to(batch.x.dtype)), LocalRoutes(ids, factors))

        call = functools.partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)
        x = batch.x.float()  # so that the groups' gradients are summed in float32
        for index, ids in enumerate(self._tables[:, routes.ids]):
            yield (run if is_transformed() else call)(index, x, ids, routes.weights)

    def _allocate(self, host: Weights) -> Weights:
        """The last group may not fill it, and a backend may read a group index in a slot that has no routes."""
        shapes = {name: subset_shape(name, tensor, self._size) for name, tensor in host.items()}
        return {name: self._tables.new_zeros(shape, dtype=host[name].dtype) for name, shape in shapes.items()}


def crossover(whole: Runner, host: Weights) -> int:
    """Return the tokens from which the CPU takes longer than a copy of the weights. It is measured once per shape."""
    if (key := (whole, torch.get_num_threads())) not in _CROSSOVERS:
        copy, tokens = _copy_seconds(whole, host), MIN_TOKENS
        while tokens < _MAX_TOKENS and _host_seconds(whole, host, tokens) < copy:
            tokens = min(tokens * 3 // 2, _MAX_TOKENS)
        _CROSSOVERS.setdefault(key, tokens)
    return _CROSSOVERS[key]


def _copy_seconds(whole: Runner, host: Weights) -> float:
    total = whole.spec.num_local_experts
    size = group_size(whole.spec, total)
    torch.get_device_module(whole.device).synchronize(whole.device)
    return _least_seconds(lambda: [tensor[:size].to(whole.device) for tensor in host.values()]) * total / size


def _host_seconds(whole: Runner, host: Weights, tokens: int) -> float:
    spec, runner = whole.spec, host_runner(whole)
    ids = torch.randint(spec.num_local_experts, (tokens, spec.top_k), generator=torch.Generator(), device="cpu")
    batch = Batch(ids.new_ones((tokens, spec.hidden_size), dtype=spec.dtype))
    routes = LocalRoutes(ids, torch.ones_like(ids, dtype=torch.float32))
    return _least_seconds(lambda: runner.run(host, batch, routes))


def _least_seconds(run: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)
