"""Trying the tiles of a `tuning.menu` on random weights."""

import functools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from moe_backends import reference
from moe_backends.backend import Batch, RouteAndRun, Routing, Weights
from moe_backends.config import RouterConfig
from moe_backends.kernels.experts import TritonExperts
from moe_backends.kernels.launch.platform import GroupedTiles, Platform, Problem, Tiles, TileWithdrawnError
from moe_backends.kernels.launch.strategy import Method
from moe_backends.kernels.launch.tuning import menu, suits
from moe_backends.routes import SKIP
from moe_backends.specs import ExpertsSpec, RouterSpec

Timer = Callable[[Sequence[Callable[[], object]]], float]  # the microseconds that one of these calls takes
_LEAST_GAIN = 1.02  # less is within the noise


@dataclass(frozen=True)
class Finding:
    """`tiles` is None where the rules' own were as quick as any."""

    routes: int
    tiles: Tiles | None
    default_us: float
    tuned_us: float


class Search:
    """`tolerance` is how far the output with other tiles may be from that with the rules' own."""

    def __init__(self, spec: ExpertsSpec, weights: Weights, platform: Platform, timer: Timer, tolerance: float) -> None:
        self._spec, self._weights, self._platform = spec, weights, platform
        self._timer, self._tolerance = timer, tolerance
        self._device = weights["down"].device
        columns = max(spec.top_k, round(spec.num_local_experts / spec.local_route_fraction))
        self._router = RouterSpec(columns, columns, spec.top_k, RouterConfig())
        slots = torch.arange(columns, dtype=torch.int32, device=self._device)
        self._slots, self._load = slots.where(slots < spec.num_local_experts, SKIP), torch.zeros_like(slots).long()
        self._layers: dict[Tiles, RouteAndRun] = {}

    def __call__(self, tokens: int) -> Finding:
        try:
            return self._find(tokens)
        except TileWithdrawnError:  # the menu is shorter now
            return self._find(tokens)

    def _find(self, tokens: int) -> Finding:
        problem = Problem(self._spec, tokens, True, Method.for_gemm(self._spec, True, self._platform.instructions))
        draw = functools.partial(torch.randn, tokens, device=self._device)
        batches = [
            (draw(self._spec.hidden_size, dtype=self._spec.dtype), draw(len(self._slots)))
            for _ in range(16 if tokens <= 16 else 4)
        ]

        def time(tiles: Tiles) -> float:
            self._run(tiles, *batches[0])
            return self._timer([functools.partial(self._run, tiles, *batch) for batch in batches])

        default = self._platform.tiles(problem)
        times = {default: time(default)}
        for tiles in menu(problem, self._platform):
            if tiles not in times and suits(tiles, problem) and _is_promising(tiles, times):
                times[tiles] = time(tiles)
        best = min(times, key=times.__getitem__)
        default_us, best_us = map(statistics.median, zip(*[(time(default), time(best)) for _ in range(3)], strict=True))
        if best == default or default_us < _LEAST_GAIN * best_us:
            return Finding(problem.live_routes, None, default_us, default_us)
        got, want = (
            torch.cat([self._run(tiles, *batch) for batch in batches[: 1 if tokens > 16 else None]])
            for tiles in (best, default)
        )
        if not (error := reference.relative_error(got, want)) <= self._tolerance:
            raise ValueError(f"{best} changes the output by {error:.1e} at {tokens} tokens; please report this")
        return Finding(problem.live_routes, best, default_us, best_us)

    def _run(self, tiles: Tiles, x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """From logits, since the path for few tokens saves the router's launch."""
        if tiles not in self._layers:
            self._layers[tiles] = TritonExperts(self._spec, self._device, self._platform, lambda _: tiles).fuse(
                self._router
            )
        return self._layers[tiles](self._weights, Batch(x), Routing(logits, None, self._slots, self._load))


def _is_promising(tiles: Tiles, times: dict[Tiles, float]) -> bool:
    """The two GEMMs' times add up, so a pair must keep one tile of the best so far that has its rows."""
    if not isinstance(tiles, GroupedTiles):
        return True
    rivals = [other for other in times if isinstance(other, GroupedTiles) and other.down.rows == tiles.down.rows]
    best = min(rivals, key=times.__getitem__, default=tiles)
    return tiles.gate_up == best.gate_up or tiles.down == best.down
