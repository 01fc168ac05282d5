"""Experts on the Triton kernels: choosing a call's pipeline, and chunking long batches to bound scratch memory."""

import functools
from collections.abc import Callable

import torch

from moe_backends.backend import Addend, Batch, CanonicalExperts, RouteAndRun, Routing, Weights
from moe_backends.chunks import max_chunk_tokens, token_chunks
from moe_backends.kernels.decode.pipeline import DecodePipeline
from moe_backends.kernels.grouped.pipeline import GroupedPipeline
from moe_backends.kernels.launch.platform import Platform, TileUnavailableError
from moe_backends.kernels.launch.strategy import QuantStrategy
from moe_backends.kernels.launch.streams import Join, is_captured, on_aux_stream
from moe_backends.kernels.launch.tiles import DecodeConfig, PipelineConfig, Problem
from moe_backends.kernels.launch.tuning import TileSelector
from moe_backends.kernels.projection import projections
from moe_backends.kernels.routing import TritonRouter
from moe_backends.routes import LocalRoutes
from moe_backends.specs import ExpertsSpec, RouterSpec

_Strides = tuple[tuple[int, ...], tuple[int, ...]]
_Pipeline = DecodePipeline | GroupedPipeline


class TritonExperts(CanonicalExperts):
    """Implements `backend.Experts` and `backend.FusableExperts`.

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

    def run(self, weights: Weights, batch: Batch, routes: LocalRoutes) -> torch.Tensor:
        return self._run(None, weights, batch, LocalRoutes(routes.ids.contiguous(), routes.weights.contiguous()))

    def fuse(self, spec: RouterSpec) -> RouteAndRun:
        return _FusedStep(self, TritonRouter(spec, self._platform), self._platform.max_overlap_tokens)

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
        if self.spec.quantization:
            weights = {name: w.contiguous() for name, w in weights.items()}
        elif self.spec.bias:
            weights = {name: w.contiguous() if w.dim() == 2 else w for name, w in weights.items()}
        gate_up, down = weights["gate_up"], weights["down"]
        addresses = gate_up.data_ptr() | down.data_ptr()
        if self.spec.quantization:
            for tensor in weights.values():
                addresses |= tensor.data_ptr()
        layout = (gate_up.stride(), down.stride()), addresses % 16 == 0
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

    def _choose_pipeline(
        self, router: TritonRouter | None, tokens: int, strides: _Strides, starts_aligned: bool
    ) -> _Pipeline:
        spec = self.spec
        shapes = spec.tensors["gate_up"], spec.tensors["down"]
        aligned = starts_aligned and all(
            stride == (rows * size_k, size_k, 1) and size_k * dtype.itemsize % 16 == 0
            for stride, ((rows, size_k), dtype) in zip(strides, shapes, strict=True)
        )
        strategy = QuantStrategy.for_gemm(spec, aligned, self._platform.instructions)
        problem = Problem(spec, tokens, aligned, strategy)
        try:
            return self._pipeline_for_tiles(router, strides, strategy, self._choose(problem))
        except TileUnavailableError:
            if not isinstance(self._choose, TileSelector):
                raise
            self._choose = TileSelector(self._platform)  # the tuning table may name that tile too
            return self._pipeline_for_tiles(router, strides, strategy, self._choose(problem))

    def _build_pipeline(
        self, router: TritonRouter | None, strides: _Strides, strategy: QuantStrategy, tiles: PipelineConfig
    ) -> _Pipeline:
        spec, platform = self.spec, self._platform
        if isinstance(tiles, DecodeConfig):
            strategy = QuantStrategy.for_gemv(platform.instructions)
            (rows, size_k), dtype = spec.tensors["down"]
            return DecodePipeline(
                projections(spec, strides, strategy), tiles, router, platform, rows * size_k * dtype.itemsize
            )
        return GroupedPipeline(projections(spec, strides, strategy), tiles, router, platform)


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
