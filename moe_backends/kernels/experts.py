"""Experts on the Triton kernels: choosing a call's pipeline, and chunking long batches to bound scratch memory."""

import dataclasses
import functools
from collections.abc import Callable, Set

import torch

from moe_backends.backend import Addend, Batch, CanonicalExperts, RouteAndRun, Routing, Weights
from moe_backends.chunks import max_chunk_tokens, token_chunks
from moe_backends.kernels.backward.pipeline import BackwardPipeline
from moe_backends.kernels.decode.pipeline import Decode, DecodePipeline, DecodeProvider
from moe_backends.kernels.grouped.pipeline import GroupedPipeline
from moe_backends.kernels.launch.platform import Platform, TileUnavailableError
from moe_backends.kernels.launch.strategy import QuantStrategy
from moe_backends.kernels.launch.streams import Join, is_captured, on_aux_stream
from moe_backends.kernels.launch.tiles import BackwardConfig, GroupedConfig, PipelineConfig, Problem
from moe_backends.kernels.launch.tuning import MAX_GEMV_TOKENS, TileSelector
from moe_backends.kernels.projection import projections
from moe_backends.kernels.routing import TritonRouter
from moe_backends.routes import LocalRoutes
from moe_backends.specs import ExpertsSpec, RouterSpec

_Strides = tuple[tuple[int, ...], tuple[int, ...]]
_Layout = tuple[_Strides, bool]  # and whether every tensor starts on 16 bytes
_Pipeline = Decode | GroupedPipeline


class TritonExperts(CanonicalExperts):
    """Implements `backend.Experts`, `backend.FusableExperts` and `backend.SavingExperts`.

    Every call takes its scratch memory from torch's allocator and keeps none. A captured CUDA graph therefore owns all
    the memory that it writes, and calls on different streams cannot race.

    `choose`, if given, replaces both the platform's heuristics and any tuning table.
    """

    def __init__(
        self,
        spec: ExpertsSpec,
        device: torch.device,
        platform: Platform,
        choose: Callable[[Problem], PipelineConfig] | None = None,
    ) -> None:
        super().__init__(spec, device)
        self._platform = platform
        self._choose = choose or TileSelector(platform)
        widths = spec.hidden_size + spec.intermediate_size * (2 if spec.quantization else 1)  # and a quantized copy
        widths += spec.adapter_columns("gate_up")
        self._bytes_per_token = spec.top_k * widths * spec.dtype.itemsize
        self._pipeline_for_call = functools.lru_cache(maxsize=4096)(self._choose_pipeline)
        self._pipeline_for_tiles = functools.cache(self._build_pipeline)
        self._backward_for_call = functools.lru_cache(maxsize=4096)(self._choose_backward)
        self._backward_for_tiles = functools.cache(self._build_backward)

    def run(self, weights: Weights, batch: Batch, routes: LocalRoutes) -> torch.Tensor:
        return self._run(None, weights, batch, LocalRoutes(routes.ids.contiguous(), routes.weights.contiguous()))

    def fuse(self, spec: RouterSpec) -> RouteAndRun:
        return _FusedStep(self, TritonRouter(spec, self._platform), self._platform.max_overlap_tokens)

    def run_for_backward(
        self, weights: Weights, batch: Batch, routes: LocalRoutes
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """A long batch is not chunked, because the backward pass sums over all of an expert's rows at once."""
        (weights, layout), (batch, routes) = self._prepared(weights), _contiguous(batch, routes)
        with torch.cuda.device(batch.x.get_device()):
            pipeline = self._grouped_pipeline(batch.x.shape[0], layout, True)
            saved = batch.x.new_empty((routes.ids.numel(), self.spec.activation.parts * self.spec.intermediate_size))
            return pipeline(weights, batch, routes, None, None, saved), saved

    def backward(
        self,
        weights: Weights,
        batch: Batch,
        routes: LocalRoutes,
        grad_y: torch.Tensor,
        wanted: Set[str],
        saved: list[torch.Tensor],
    ) -> dict[str, torch.Tensor]:
        (weights, layout), (batch, routes) = self._prepared(weights), _contiguous(batch, routes)
        tokens = batch.x.shape[0]
        with torch.cuda.device(batch.x.get_device()):
            return self._backward_for_call(tokens, *layout)(
                weights, batch, routes, grad_y, wanted, saved,
                lambda: self._grouped_pipeline(tokens, layout, False).expert_outputs(weights, batch, routes),
            )  # fmt: skip

    def _run(
        self,
        router: TritonRouter | None,
        weights: Weights,
        batch: Batch,
        routes: LocalRoutes | Routing,
        join: Join | None = None,
    ) -> torch.Tensor:
        """Return the experts' output, [T, H]. `join` is called before the addend is read."""
        x, addend, adapters = batch
        if x.is_cuda and self.device.index != torch._C._cuda_getDevice():  # the public function is slower
            with torch.cuda.device(self.device):
                return self._run(router, weights, batch, routes, join)
        if addend is not None or adapters is not None or not x.is_contiguous():
            batch = Batch(
                x := x.contiguous(),
                addend if addend is None else addend.contiguous(),
                adapters if adapters is None else adapters.contiguous(),
            )
        weights, layout = self._prepared(weights)
        tokens = x.shape[0]
        if tokens == 1 or tokens <= max_chunk_tokens(self._bytes_per_token):
            return self._pipeline_for_call(router, tokens, *layout)(weights, batch, routes, None, join)
        if isinstance(routes, Routing):
            assert router is not None
            routes = router.local_routes(routes)
        out = torch.empty_like(x)
        for chunk in token_chunks(tokens, self._bytes_per_token):
            part = batch.rows(chunk)
            pipeline = self._pipeline_for_call(None, part.x.shape[0], *layout)
            pipeline(weights, part, LocalRoutes(routes.ids[chunk], routes.weights[chunk]), out[chunk], join)
        return out

    def _prepared(self, weights: Weights) -> tuple[Weights, _Layout]:
        """Return the weights with everything but a dense matrix contiguous, and their layout."""
        if self.spec.quantization or len(weights) > 2:
            strided = () if self.spec.quantization else ("gate_up", "down")
            weights = {name: w if name in strided else w.contiguous() for name, w in weights.items()}
        gate_up, down = weights["gate_up"], weights["down"]
        addresses = gate_up.data_ptr() | down.data_ptr()
        if self.spec.quantization:
            for tensor in weights.values():
                addresses |= tensor.data_ptr()
        return weights, ((gate_up.stride(), down.stride()), addresses % 16 == 0)

    def _problem(self, tokens: int, strides: _Strides, starts_aligned: bool, transposed_too: bool = False) -> Problem:
        spec = self.spec

        def is_aligned(name: str, stride: tuple[int, ...]) -> bool:
            (rows, size_k), dtype = spec.tensors[name]
            if transposed_too and not spec.quantization:
                is_dense = stride in ((rows * size_k, size_k, 1), (rows * size_k, 1, rows))
                return is_dense and size_k * dtype.itemsize % 16 == rows * dtype.itemsize % 16 == 0
            return stride == (rows * size_k, size_k, 1) and size_k * dtype.itemsize % 16 == 0

        aligned = starts_aligned and all(map(is_aligned, spec.matrices, strides))
        return Problem(spec, tokens, aligned, QuantStrategy.for_gemm(spec, aligned, self._platform.instructions))

    def _choose_pipeline(
        self, router: TritonRouter | None, tokens: int, strides: _Strides, starts_aligned: bool, saves: bool = False
    ) -> _Pipeline:
        problem = self._problem(tokens, strides, starts_aligned)
        try:
            return self._pipeline_for_tiles(router, strides, problem.strategy, self._choose(problem), saves)
        except TileUnavailableError:
            if not isinstance(self._choose, TileSelector):
                raise
            self._choose = TileSelector(self._platform)  # the tuning table may name that tile too
            return self._pipeline_for_tiles(router, strides, problem.strategy, self._choose(problem), saves)

    def _grouped_pipeline(self, tokens: int, layout: _Layout, saves: bool) -> GroupedPipeline:
        pipeline = self._pipeline_for_call(None, max(tokens, MAX_GEMV_TOKENS + 1), *layout, saves)
        assert isinstance(pipeline, GroupedPipeline)
        return pipeline

    def _build_pipeline(
        self,
        router: TritonRouter | None,
        strides: _Strides,
        strategy: QuantStrategy,
        tiles: PipelineConfig,
        saves: bool,
    ) -> _Pipeline:
        spec, platform = self.spec, self._platform
        if isinstance(tiles, GroupedConfig):
            gate_up, down = projections(spec, strides, strategy)
            return GroupedPipeline(
                (dataclasses.replace(gate_up, keeps_preactivation=saves), down), tiles, router, platform
            )
        both = projections(spec, strides, QuantStrategy.for_gemv(platform.instructions))
        native = platform.native_decode(spec, both, tiles, router) if isinstance(platform, DecodeProvider) else None
        (rows, size_k), dtype = spec.tensors["down"]
        return native or DecodePipeline(both, tiles, router, platform, rows * size_k * dtype.itemsize)

    def _choose_backward(self, tokens: int, strides: _Strides, starts_aligned: bool) -> BackwardPipeline:
        problem = self._problem(tokens, strides, starts_aligned, transposed_too=True)
        try:
            return self._backward_for_tiles(strides, problem.strategy, self._platform.backward_tiles(problem))
        except TileUnavailableError:
            return self._backward_for_tiles(strides, problem.strategy, self._platform.backward_tiles(problem))

    def _build_backward(self, strides: _Strides, strategy: QuantStrategy, tiles: BackwardConfig) -> BackwardPipeline:
        return BackwardPipeline(projections(self.spec, strides, strategy), tiles, self._platform)


def _contiguous(batch: Batch, routes: LocalRoutes) -> tuple[Batch, LocalRoutes]:
    x, addend, adapters = (tensor if tensor is None else tensor.contiguous() for tensor in batch)
    assert x is not None
    return Batch(x, addend, adapters), LocalRoutes(routes.ids.contiguous(), routes.weights.contiguous())


class _FusedStep:
    """Implements `backend.RouteAndRun` and `backend.OverlappingStep`."""

    def __init__(self, experts: TritonExperts, router: TritonRouter, max_overlap_tokens: int) -> None:
        self._run, self._router, self._max_overlap_tokens = experts._run, router, max_overlap_tokens

    def __call__(self, weights: Weights, batch: Batch, routing: Routing, join: Join | None = None) -> torch.Tensor:
        if not routing.logits.is_contiguous():
            routing = routing._replace(logits=routing.logits.contiguous())
        return self._run(self._router, weights, batch, routing, join)

    def overlaps(self, x: torch.Tensor) -> bool:
        return x.shape[0] <= self._max_overlap_tokens and is_captured(x)

    def run_beside(self, addend: Addend, weights: Weights, batch: Batch, routing: Routing) -> torch.Tensor:
        with on_aux_stream(lambda: addend(batch.x)) as (pending, join):
            return self(weights, batch._replace(addend=pending), routing, join)
