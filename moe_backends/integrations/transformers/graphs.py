"""Replaying a layer's decode steps from CUDA graphs.

Decoding in a model that is not compiled is bound by the CPU, and a replay takes a fraction of the CPU time of a call.
It runs the same kernels on the same weights, so it gives the same bits.

No graph contains a cuBLAS matmul. That would tie it to a workspace which `torch.compile` may free at any time.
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
from torch.nn.modules.module import _has_any_global_hook

from moe_backends.integrations.transformers.lenders import StockTensor, is_plain
from moe_backends.kernels.launch.tiles import router_suits_gemv
from moe_backends.layer import MoELayer
from moe_backends.offload.experts import OffloadedExperts
from moe_backends.routes import LogicalRoutes

_MAX_TOKENS = 16
_CALLS_BEFORE = 2  # a shape that is seen no more often than this is probably a prompt's
# A device's graphs share their scratch memory. That is safe because they are replayed one at a time, on one stream.
_replaying = threading.Lock()
_alive: "weakref.WeakKeyDictionary[torch.cuda.CUDAGraph, torch.device]" = weakref.WeakKeyDictionary()


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Sequence[torch.Tensor]
    output: torch.Tensor

    def replay(self, x: torch.Tensor) -> torch.Tensor:
        with _replaying:
            self.inputs[0].copy_(x)
            self.graph.replay()
            return self.output.clone()


class Graphs:
    """The graphs of one layer. A copy has none. After any change to the layer, call `refresh` before using them."""

    def __init__(self, enabled: bool = True) -> None:
        self.enabled = enabled
        self._known: dict[object, _Captured | int] = {}  # a graph, or the number of calls so far
        self._state: list[object] = []
        self._offloaded: OffloadedExperts | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Graphs, (self.enabled,)

    def refresh(self, layer: MoELayer, borrowed: Sequence[StockTensor]) -> None:
        """Drop the graphs if a tensor that they read has been replaced, moved or cast. Writes in place do no harm."""
        self._offloaded = layer.experts.offloaded
        state: list[object] = [layer.config, layer.unloaded.names]
        state += [(t.data_ptr(), t.dtype, t.stride()) for t in [each.get() for each in borrowed] if is_plain(t)]
        for part in layer.modules():
            state += [t.data_ptr() for t in (*part._parameters.values(), *part._buffers.values()) if is_plain(t)]
        if state != self._state:
            with _replaying:
                self._known, self._state = {}, state

    def find(self, add_shared: bool, x: torch.Tensor) -> _Captured | None:
        """Return the graph that `run` would replay for tokens alone, if the layer has no hooks."""
        known = self._known.get((add_shared, (x.shape, x.dtype, x.get_device())))
        if type(known) is not _Captured or not _is_ordinary_call(x):
            return None
        if self._offloaded is not None:
            self._offloaded.check()
        return known

    def run(self, layer: MoELayer, add_shared: bool, *inputs: torch.Tensor) -> torch.Tensor:
        """Call the layer, from a graph if possible.

        `inputs` are the tokens, and then their logits, or their ids and weights, or nothing if `avoids_cublas`.
        """
        if not (self.enabled and _can_capture(layer, inputs[0])):
            return call(layer, add_shared, *inputs)
        key = add_shared, *[(each.shape, each.dtype, each.get_device()) for each in inputs]
        with _replaying:
            known = self._known.get(key, 0)
            if isinstance(known, _Captured):
                if self._offloaded is not None:
                    self._offloaded.check()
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


def avoids_cublas(layer: MoELayer, x: torch.Tensor) -> bool:
    """Whether the Triton kernels compute the router's logits for x, so that a graph can contain that step too."""
    return x.dtype == torch.bfloat16 or router_suits_gemv(x.shape[:-1].numel(), x.shape[-1] * layer.router.columns)


def router_logits(layer: MoELayer, x: torch.Tensor) -> torch.Tensor:
    return layer.router.logits(x.reshape(-1, x.shape[-1]))


def _can_capture(layer: MoELayer, x: torch.Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and x.is_cuda
        and 0 < x.numel() <= _MAX_TOKENS * layer.config.hidden_size
        and not (layer.routing_override or layer._forward_hooks or layer._forward_pre_hooks)
        and _is_ordinary_call(x)
        and layer.backend.name == "cuda"
    )


def _is_ordinary_call(x: torch.Tensor) -> bool:
    """Whether no gradient is needed, no dispatch mode or global hook is watching, and nobody can be capturing."""
    return (
        not (x.dtype == torch.float32 and torch.is_autocast_enabled("cuda"))  # the call might use another dtype
        and not (torch.is_grad_enabled() or torch._C._len_torch_dispatch_stack() or _has_any_global_hook())
        and torch._C._cuda_getCurrentRawStream(x.get_device()) == 0  # the default stream cannot be captured
    )


def _capture(layer: MoELayer, add_shared: bool, given: Sequence[torch.Tensor]) -> tuple[torch.Tensor, _Captured | None]:
    """Return the output and a graph. The warm-up call gives the output, so the load is counted once."""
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
        if gc.isenabled():  # collecting another graph meanwhile would invalidate the capture
            gc.disable()
            stack.callback(gc.enable)
        graph.capture_begin(None if sibling is None else sibling.pool(), capture_error_mode="thread_local")
        stack.callback(graph.capture_end)
        yield


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
