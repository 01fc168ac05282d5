"""Replaying a layer's decoding steps from CUDA graphs.

An uncompiled model that decodes is bound by its host, and a replay takes a fraction of the host time of a call. It runs
the same kernels on the same weights, so it gives the same bits.

No graph holds a product by cuBLAS, which would tie it to a workspace that `torch.compile` frees when it likes.
"""

import contextlib
import functools
import gc
import threading
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from moe_backends.integrations.transformers.lenders import StockTensor
from moe_backends.layer import MoELayer
from moe_backends.routes import LogicalRoutes

_MAX_TOKENS, _MAX_THIN_TERMS = 16, 2**21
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

    def run(
        self, layer: MoELayer, borrowed: Sequence[StockTensor], add_shared: bool, *inputs: torch.Tensor
    ) -> torch.Tensor:
        """Call the layer, from a graph if possible.

        `inputs` are the tokens, and then their logits, or their ids and weights, or nothing if the router `is_thin`.
        """
        if not (self.enabled and _suits(layer, inputs[0])):
            return call(layer, add_shared, *inputs)
        key = add_shared, *[(each.shape, each.dtype, each.device) for each in inputs]
        state = _state(layer, borrowed)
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
                output, captured = _capture(layer, add_shared, inputs)
                self._known[key], self.enabled = captured or 0, captured is not None
                return output
            self._known[key] = known + 1
        return call(layer, add_shared, *inputs)


def call(
    layer: MoELayer, add_shared: bool, x: torch.Tensor, *choice: torch.Tensor, adapter_ids: torch.Tensor | None = None
) -> torch.Tensor:
    if len(choice) == 2:
        return layer(x, routes=LogicalRoutes(*choice), adapter_ids=adapter_ids, add_shared=add_shared)
    return layer(x, choice[0] if choice else router_logits(layer, x), adapter_ids=adapter_ids, add_shared=add_shared)


def is_thin(layer: MoELayer, x: torch.Tensor) -> bool:
    """Whether the router's product is small enough to be done element by element."""
    config = layer.config
    columns = config.num_logical_experts + config.num_zero_experts
    return not torch.compiler.is_compiling() and x.is_cuda and x.numel() * columns <= _MAX_THIN_TERMS


def router_logits(layer: MoELayer, x: torch.Tensor) -> torch.Tensor:
    router, rows = layer.router, x.reshape(-1, x.shape[-1])
    if not is_thin(layer, x):
        return router.logits(rows)
    weight, bias = router.in_float32("router"), router.in_float32("router_bias")
    assert weight is not None
    logits = (rows[:, None] * weight).sum(2)
    return logits if bias is None else logits + bias


def _suits(layer: MoELayer, x: torch.Tensor) -> bool:
    """No hook or dispatch mode may be watching the call, and no gradient wanted."""
    return (
        not torch.compiler.is_compiling()
        and x.is_cuda
        and 0 < x.numel() <= _MAX_TOKENS * layer.config.hidden_size
        and not (torch.is_grad_enabled() or layer.routing_override or layer._forward_hooks or layer._forward_pre_hooks)
        and torch._C._cuda_getCurrentRawStream(x.get_device()) == 0  # the default one, on which nobody can be capturing
        and not (torch._C._len_torch_dispatch_stack() or torch.nn.modules.module._has_any_global_hook())
        and layer.backend.name == "cuda"
    )


def _state(layer: MoELayer, borrowed: Sequence[StockTensor]) -> list[object]:
    """What a graph depends on. Loading and rebalancing change none of it; moving, casting and assigning do."""
    state: list[object] = [layer.config, layer.unloaded.names]
    state += [(t.data_ptr(), t.dtype, t.stride()) for t in [each.get() for each in borrowed]]
    parts = [*layer._modules.values()]
    for part in filter(None, parts):  # `parameters()` and `buffers()` would take several times as long
        parts += part._modules.values()
        state += [t.data_ptr() for t in (*part._parameters.values(), *part._buffers.values()) if t is not None]
    return state


def _capture(layer: MoELayer, add_shared: bool, given: Sequence[torch.Tensor]) -> tuple[torch.Tensor, _Captured | None]:
    """The call that warms the stream up is the real one, so the load is counted once."""
    device = given[0].device
    main, side, graph = torch.cuda.current_stream(device), _side_stream(device), torch.cuda.CUDAGraph()
    sibling = next((other for other, place in _alive.items() if place == device), None)
    with torch.inference_mode(False), torch.no_grad():  # or the graph could not be replayed outside that mode
        inputs = [each.clone(memory_format=torch.contiguous_format) for each in given]
        side.wait_stream(main)
        with torch.cuda.device(device), torch.cuda.stream(side):
            first = call(layer, add_shared, *inputs)
            main.wait_stream(side)
            try:
                with _capturing(graph, sibling):
                    captured = _Captured(graph, inputs, call(layer, add_shared, *inputs))
                _alive[graph] = device
            except RuntimeError as error:
                captured = None
                message = (
                    f"moe_backends runs a layer without a graph, since capturing failed: {error.__context__ or error}"
                )
                warnings.warn(message, RuntimeWarning, stacklevel=2)
    return first.clone(), captured


@contextlib.contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, sibling: torch.cuda.CUDAGraph | None) -> Iterator[None]:
    """Unlike `torch.cuda.graph`, this neither waits for the device nor empties the allocator's cache."""
    with contextlib.ExitStack() as stack:
        if gc.isenabled():  # collecting another graph meanwhile would spoil the capture
            gc.disable()
            stack.callback(gc.enable)
        graph.capture_begin(None if sibling is None else sibling.pool(), capture_error_mode="thread_local")
        stack.callback(graph.capture_end)
        yield


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
