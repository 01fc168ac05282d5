"""Experts on the Triton kernels: picks the path for a call and bounds its scratch memory."""

import functools
from collections.abc import Callable

import torch

from moe_backends.backend import Addend, Batch, CanonicalExperts, RouteAndRun, Routing, Weights
from moe_backends.chunks import max_chunk_tokens, token_chunks
from moe_backends.kernels.decode.pipeline import FewTokenPath
from moe_backends.kernels.grouped.pipeline import GroupedPath
from moe_backends.kernels.launch.platform import FewTokenTiles, Platform, Problem, Tiles, TileWithdrawnError
from moe_backends.kernels.launch.strategy import Method
from moe_backends.kernels.launch.streams import Join, is_captured, on_branch
from moe_backends.kernels.launch.tuning import Chooser
from moe_backends.kernels.projection import projections
from moe_backends.kernels.routing import TritonRouter
from moe_backends.routes import LocalRoutes
from moe_backends.specs import ExpertsSpec, RouterSpec

_Strides = tuple[tuple[int, ...], tuple[int, ...]]
_Path = FewTokenPath | GroupedPath


class TritonExperts(CanonicalExperts):
    """Implements `backend.Experts` and `backend.FusableExperts`.

    Scratch comes from torch's allocator on each call and nothing is kept between calls, so a captured graph
    owns all that it writes, and calls on different streams cannot meet.

    `choose` takes the place of the platform's rules and of any tuning table.
    """

    def __init__(
        self,
        spec: ExpertsSpec,
        device: torch.device,
        platform: Platform,
        choose: Callable[[Problem], Tiles] | None = None,
    ) -> None:
        super().__init__(spec, device)
        self._platform = platform
        self._choose = choose or Chooser(platform)
        widths = spec.hidden_size + spec.intermediate_size * (2 if spec.quantization else 1)  # and a rounded copy
        widths += spec.adapter_columns("gate_up")
        self._bytes_per_token = spec.top_k * widths * spec.dtype.itemsize
        self._path_for_call = functools.lru_cache(maxsize=4096)(self._choose_path)
        self._path_for_tiles = functools.cache(self._build_path)

    def run(self, weights: Weights, batch: Batch, routes: LocalRoutes) -> torch.Tensor:
        return self._run(None, weights, batch, LocalRoutes(routes.ids.contiguous(), routes.weights.contiguous()))

    def fuse(self, spec: RouterSpec) -> RouteAndRun:
        return _Fused(self, TritonRouter(spec, self._platform), self._platform.branched_tokens)

    def _run(
        self,
        router: TritonRouter | None,
        weights: Weights,
        batch: Batch,
        routes: LocalRoutes | Routing,
        join: Join | None = None,
    ) -> torch.Tensor:
        """`join` is called before the addend is read."""
        x, addend, adapters = batch
        if x.is_cuda and self.device.index != torch.cuda.current_device():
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
        starts = gate_up.data_ptr() | down.data_ptr()
        if self.spec.quantization:
            for tensor in weights.values():
                starts |= tensor.data_ptr()
        layout = (gate_up.stride(), down.stride()), starts % 16 == 0
        tokens = x.shape[0]
        if tokens <= max_chunk_tokens(self._bytes_per_token):
            return self._path_for_call(router, tokens, *layout)(weights, batch, routes, None, join)
        if isinstance(routes, Routing):
            assert router is not None
            routes = router.local_routes(routes)
        out = torch.empty_like(x)
        for chunk in token_chunks(tokens, self._bytes_per_token):
            part = batch.rows(chunk)
            path = self._path_for_call(None, part.x.shape[0], *layout)
            path(weights, part, LocalRoutes(routes.ids[chunk], routes.weights[chunk]), out[chunk], join)
        return out

    def _choose_path(self, router: TritonRouter | None, tokens: int, strides: _Strides, aligned: bool) -> _Path:
        spec = self.spec
        shapes = spec.tensors["gate_up"], spec.tensors["down"]
        packed = aligned and all(
            stride == (rows * depth, depth, 1) and depth * dtype.itemsize % 16 == 0
            for stride, ((rows, depth), dtype) in zip(strides, shapes, strict=True)
        )
        method = Method.for_gemm(spec, packed, self._platform.instructions)
        problem = Problem(spec, tokens, packed, method)
        try:
            return self._path_for_tiles(router, strides, method, self._choose(problem))
        except TileWithdrawnError:
            if not isinstance(self._choose, Chooser):
                raise
            self._choose = Chooser(self._platform)  # the table may name that tile too
            return self._path_for_tiles(router, strides, method, self._choose(problem))

    def _build_path(self, router: TritonRouter | None, strides: _Strides, method: Method, tiles: Tiles) -> _Path:
        spec, platform = self.spec, self._platform
        if isinstance(tiles, FewTokenTiles):
            method = Method.for_vectors(platform.instructions)
            (rows, depth), dtype = spec.tensors["down"]
            return FewTokenPath(
                projections(spec, strides, method), tiles, router, platform, rows * depth * dtype.itemsize
            )
        return GroupedPath(projections(spec, strides, method), tiles, router, platform)


class _Fused:
    """Implements `backend.RouteAndRun` and `backend.OverlappingStep`."""

    def __init__(self, experts: TritonExperts, router: TritonRouter, branched_tokens: int) -> None:
        self._run, self._router, self._branched_tokens = experts._run, router, branched_tokens

    def __call__(self, weights: Weights, batch: Batch, routing: Routing, join: Join | None = None) -> torch.Tensor:
        if not routing.logits.is_contiguous():
            routing = routing._replace(logits=routing.logits.contiguous())
        return self._run(self._router, weights, batch, routing, join)

    def overlaps(self, x: torch.Tensor) -> bool:
        return x.shape[0] <= self._branched_tokens and is_captured(x)

    def run_beside(self, addend: Addend, weights: Weights, batch: Batch, routing: Routing) -> torch.Tensor:
        with on_branch(lambda: addend(batch.x)) as (pending, join):
            return self(weights, batch._replace(addend=pending), routing, join)
