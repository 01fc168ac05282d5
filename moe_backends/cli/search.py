"""Timing `tuning.candidates` on random weights."""

import contextlib
import functools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from triton.runtime.errors import OutOfResources

from moe_backends import reference
from moe_backends.backend import Batch, RouteAndRun, Routing, Weights
from moe_backends.config import RouterConfig
from moe_backends.kernels.experts import TritonExperts
from moe_backends.kernels.launch.platform import Platform, TileUnavailableError
from moe_backends.kernels.launch.strategy import QuantStrategy
from moe_backends.kernels.launch.tiles import GroupedConfig, PipelineConfig, Problem
from moe_backends.kernels.launch.tuning import candidates, is_plausible
from moe_backends.routes import SKIP
from moe_backends.specs import ExpertsSpec, RouterSpec

Timer = Callable[[Sequence[Callable[[], object]]], float]  # returns the microseconds per call
_MIN_SPEEDUP = 1.02  # a smaller speedup is within the noise


@dataclass(frozen=True)
class SearchResult:
    """The fastest tiles at one batch size. `tiles` is None if the default tiles were as fast as any."""

    routes: int
    tiles: PipelineConfig | None
    default_us: float
    tuned_us: float


class Search:
    """Finds the fastest tiles for one spec. Their output must be within `tolerance` of the default tiles' output."""

    def __init__(self, spec: ExpertsSpec, weights: Weights, platform: Platform, timer: Timer, tolerance: float) -> None:
        self._spec, self._weights, self._platform = spec, weights, platform
        self._timer, self._tolerance = timer, tolerance
        self._device = weights["down"].device
        columns = max(spec.top_k, round(spec.num_local_experts / spec.local_route_fraction))
        self._router = RouterSpec(columns, columns, spec.top_k, RouterConfig())
        slots = torch.arange(columns, dtype=torch.int32, device=self._device)
        self._slots, self._load = slots.where(slots < spec.num_local_experts, SKIP), torch.zeros_like(slots).long()
        self._steps: dict[PipelineConfig, RouteAndRun] = {}

    def __call__(self, tokens: int) -> SearchResult:
        try:
            return self._find(tokens)
        except TileUnavailableError:  # the platform no longer offers that tile
            return self._find(tokens)

    def _find(self, tokens: int) -> SearchResult:
        problem = Problem(
            self._spec, tokens, True, QuantStrategy.for_gemm(self._spec, True, self._platform.instructions)
        )
        draw = functools.partial(torch.randn, tokens, device=self._device)
        batches = [
            (draw(self._spec.hidden_size, dtype=self._spec.dtype), draw(len(self._slots)))
            for _ in range(16 if tokens <= 16 else 4)
        ]

        def time(tiles: PipelineConfig) -> float:
            self._run(tiles, *batches[0])
            return self._timer([functools.partial(self._run, tiles, *batch) for batch in batches])

        default = self._platform.tiles(problem)
        times = {default: time(default)}
        for tiles in candidates(problem, self._platform):
            if tiles not in times and is_plausible(tiles, problem) and _is_promising(tiles, times):
                with contextlib.suppress(OutOfResources):  # a tile may need more shared memory than the GPU has
                    times[tiles] = time(tiles)
        best = min(times, key=times.__getitem__)
        default_us, best_us = map(statistics.median, zip(*[(time(default), time(best)) for _ in range(3)], strict=True))
        if best == default or default_us < _MIN_SPEEDUP * best_us:
            return SearchResult(problem.num_local_routes, None, default_us, default_us)
        got, want = (
            torch.cat([self._run(tiles, *batch) for batch in batches[: 1 if tokens > 16 else None]])
            for tiles in (best, default)
        )
        if not (error := reference.relative_error(got, want)) <= self._tolerance:
            raise ValueError(f"{best} changes the output by {error:.1e} at {tokens} tokens; please report this")
        return SearchResult(problem.num_local_routes, best, default_us, best_us)

    def _run(self, tiles: PipelineConfig, x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """Run the experts from logits, so that the timing credits the decode pipeline for fusing the router."""
        if tiles not in self._steps:
            self._steps[tiles] = TritonExperts(self._spec, self._device, self._platform, lambda _: tiles).fuse(
                self._router
            )
        return self._steps[tiles](self._weights, Batch(x), Routing(logits, None, self._slots, self._load))


def _is_promising(tiles: PipelineConfig, times: dict[PipelineConfig, float]) -> bool:
    """Return whether a pair is worth timing.

    The two GEMMs' times add up, so the pair must share a tile with the best pair so far that has the same `block_m`.
    """
    if not isinstance(tiles, GroupedConfig):
        return True
    rivals = [other for other in times if isinstance(other, GroupedConfig) and other.down.block_m == tiles.down.block_m]
    best = min(rivals, key=times.__getitem__, default=tiles)
    return tiles.gate_up == best.gate_up or tiles.down == best.down
