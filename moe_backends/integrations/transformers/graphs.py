"""Replaying a layer's decoding steps from CUDA graphs.

An uncompiled model that decodes is bound by its host, and a replay takes a fraction of the host time of a call. It runs
the same kernels on the same weights, so it gives the same bits.

The router's product stays outside. cuBLAS would tie a graph to a workspace that `torch.compile` frees when it likes.
"""

import functools
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from moe_backends.layer import MoELayer
from moe_backends.routes import LogicalRoutes

_MOST_TOKENS = 16
_CALLS_BEFORE = 2  # a shape that comes no more often is a prompt's
# A device's graphs share their scratch memory, which is safe since they take turns on one stream.
_turn = threading.Lock()
_alive: "weakref.WeakKeyDictionary[torch.cuda.CUDAGraph, torch.device]" = weakref.WeakKeyDictionary()


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Sequence[torch.Tensor]
    output: torch.Tensor


class Graphs:
    """Those of one layer. A copy has none."""

    def __init__(self, enabled: bool = True) -> None:
        self.enabled = enabled
        self._known: dict[object, _Captured | int] = {}
        self._state: list[object] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Graphs, (self.enabled,)

    def run(self, layer: MoELayer, *inputs: torch.Tensor) -> torch.Tensor:
        """`inputs` are the tokens, then their logits or else their ids and weights."""
        if not (self.enabled and _suits(layer, inputs[0])):
            return _call(layer, *inputs)
        key, state = tuple([(each.shape, each.dtype, each.device) for each in inputs]), _state(layer)
        with _turn:
            if state != self._state:
                self._known, self._state = {}, state
            known = self._known.get(key, 0)
            if isinstance(known, _Captured):
                for own, given in zip(known.inputs, inputs, strict=True):
                    own.copy_(given)
                known.graph.replay()
                return known.output.clone()
            # Some CUDA calls fail on other threads during a capture, so a server's workers start none.
            if known >= _CALLS_BEFORE and threading.current_thread() is threading.main_thread():
                output, self._known[key] = _capture(layer, inputs)
                return output
            self._known[key] = known + 1
        return _call(layer, *inputs)


def _call(layer: MoELayer, x: torch.Tensor, *choice: torch.Tensor) -> torch.Tensor:
    return layer(x, *choice) if len(choice) == 1 else layer(x, routes=LogicalRoutes(*choice))


def _suits(layer: MoELayer, x: torch.Tensor) -> bool:
    """Nothing may be watching the call, or wanting more from it than its output."""
    return (
        not torch.compiler.is_compiling()
        and x.is_cuda
        and 0 < x.numel() <= _MOST_TOKENS * layer.config.hidden_size
        and not (torch.is_grad_enabled() or layer._steer or layer._forward_hooks or layer._forward_pre_hooks)
        and torch._C._cuda_getCurrentRawStream(x.get_device()) == 0  # the default one, on which nobody can be capturing
        and not torch._C._len_torch_dispatch_stack()
        and layer.backend.name == "cuda"
    )


def _state(layer: MoELayer) -> list[object]:
    """What a graph depends on. Loading and rebalancing change none of it; moving, casting and assigning do."""
    state: list[object] = [layer.config, layer._unloaded]
    for part in filter(None, layer._modules.values()):
        state += [t.data_ptr() for t in (*part._parameters.values(), *part._buffers.values()) if t is not None]
    return state


def _capture(layer: MoELayer, given: Sequence[torch.Tensor]) -> tuple[torch.Tensor, _Captured]:
    """The call that warms the stream up is the real one, so the load is counted once."""
    device = given[0].device
    main, side, graph = torch.cuda.current_stream(device), _side_stream(device), torch.cuda.CUDAGraph()
    sibling = next((other for other, place in _alive.items() if place == device), None)
    with torch.inference_mode(False), torch.no_grad():  # or the graph could not be replayed outside that mode
        inputs = [each.clone(memory_format=torch.contiguous_format) for each in given]
        side.wait_stream(main)
        with torch.cuda.device(device), torch.cuda.stream(side):
            first = _call(layer, *inputs)
            graph.capture_begin(None if sibling is None else sibling.pool(), capture_error_mode="thread_local")
            try:
                output = _call(layer, *inputs)
            finally:
                graph.capture_end()
        main.wait_stream(side)
    _alive[graph] = device
    return first.clone(), _Captured(graph, inputs, output)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
