"""The path for very few tokens: two launches from logits to output, with no sort and no tensor cores.

With about one row per expert the work is reading weights. Thin matrix-vector programs keep every
multiprocessor loading, where a GEMM would have too few tiles to fill the device.
"""

import torch
import triton
import triton.language as tl

from moe_backends.backend import Batch, Routing, Weights
from moe_backends.kernels.decode.gemv import matrix_vector
from moe_backends.kernels.launch.launcher import Launcher, ceil_div
from moe_backends.kernels.launch.platform import FewTokenTiles, Platform
from moe_backends.kernels.launch.streams import Join
from moe_backends.kernels.projection import Projection, activate, load_bias, output_factor, weight_rows
from moe_backends.kernels.routing import TritonRouter, nth_slot, rank_rows, store_routes, tag_slots
from moe_backends.routes import LocalRoutes

_MOST_COLUMNS_REDONE = 1024  # a wider row of logits does not fit one warp's registers


@triton.jit
def _routes_behind(activated: tl.tensor, routes: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Ids and weights that share the activated rows' allocation, since the host takes microseconds over each."""
    ids = (activated + routes * ((WIDTH + 1) // 2 * 2)).to(tl.pointer_type(tl.int32))
    return ids, (ids + routes).to(tl.pointer_type(tl.float32))


@triton.jit(do_not_specialize=["tokens"])
def _gate_up(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    scale: tl.tensor | None,
    zero: tl.tensor | None,
    global_scale: tl.tensor | None,
    group_index: tl.tensor | None,
    input_scale: tl.tensor | None,
    down: tl.tensor | None,
    out: tl.tensor,
    ids: tl.tensor | None,
    route_weights: tl.tensor | None,
    logits: tl.tensor | None,
    selection_bias: tl.tensor | None,
    slots: tl.tensor | None,
    load: tl.tensor | None,
    tokens: tl.tensor,
    P: tl.constexpr,
    TILE: tl.constexpr,
    C: tl.constexpr,
    DOWN_BYTES: tl.constexpr,
    AHEAD: tl.constexpr,
    PREFETCH: tl.constexpr,
    FENCE: tl.constexpr,
) -> None:
    """x [T, H] to activated out [T * K, I]. One program per route and block of columns.

    Given `logits`, each program finds its own expert, which costs less than waiting for a routing kernel. The
    grid then starts with T more programs, which write the routes behind `out` for the second launch.
    """
    FENCE()
    program = tl.program_id(0) if logits is None else tl.program_id(0) - tokens
    route = program % (tokens * P.top_k)
    first = program // (tokens * P.top_k) * TILE.columns
    token = route // P.top_k
    if logits is not None:
        # Both kinds of program rank by the same instructions, so that they cannot round a near tie apart.
        own = tl.zeros([1, 1], tl.int32) + tl.where(program < 0, tl.program_id(0), token)
        tagged, ranked = tag_slots(slots, C), rank_rows(logits, selection_bias, own, C)
        if program < 0:
            chosen, scores = _routes_behind(out, tokens * P.top_k, P.width)
            store_routes(ranked, logits, slots, load, chosen, scores, own, own < tokens, C)
            return
        slot = nth_slot(ranked, tagged, route % P.top_k)
    else:
        slot = tl.load(ids + route)

    if (slot >= 0) & (slot < P.experts):
        one = tl.zeros([1, 1, 1], tl.int32)
        tables = (scale, zero, global_scale, group_index, input_scale)
        runs = matrix_vector(x + token * P.depth + one, weight, tables, slot + one, one == 0, first, P, TILE)
        total = tl.sum(runs, 2)
        if down is not None:  # memory would be idle between the launches
            SHARE: tl.constexpr = (AHEAD * TILE.columns // P.width // 128 + 1) * 128
            start = first // TILE.columns * SHARE
            if start < AHEAD:
                matrix = down.to(tl.pointer_type(tl.uint8)) + slot.to(tl.int64) * DOWN_BYTES
                PREFETCH(matrix + start, tl.minimum(SHARE, AHEAD - start))
        if P.weight_on_input:
            total *= tl.load(route_weights + route)
        if bias is not None:
            row, exists = weight_rows(first, TILE.columns * P.parts, P)
            total += load_bias(bias, slot, row, exists, P)[None, :]
        column = first + tl.arange(0, TILE.columns)[None, :]
        activated = activate(total, P).to(out.dtype.element_ty)
        tl.store(out + route * P.width + column, activated, column < P.width)


@triton.jit(do_not_specialize=["tokens"])
def _down(
    activated: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    scale: tl.tensor | None,
    zero: tl.tensor | None,
    global_scale: tl.tensor | None,
    group_index: tl.tensor | None,
    input_scale: tl.tensor | None,
    addend: tl.tensor | None,
    out: tl.tensor,
    ids: tl.tensor | None,
    route_weights: tl.tensor | None,
    tokens: tl.tensor,
    P: tl.constexpr,
    TILE: tl.constexpr,
    FENCE: tl.constexpr,
) -> None:
    """activated [T * K, I] to out [T, H]. One program per token and block of columns sums all K routes."""
    FENCE()
    COLUMNS: tl.constexpr = TILE.columns
    ROUTES: tl.constexpr = TILE.routes
    TOP_K: tl.constexpr = P.top_k
    RUNS: tl.constexpr = TILE.depth // P.vector_run
    if ids is None:
        ids, route_weights = _routes_behind(activated, tokens * P.top_k, P.depth)
    token = tl.program_id(0) % tokens
    first = tl.program_id(0) // tokens * COLUMNS
    column, exists = weight_rows(first, COLUMNS, P)
    total = tl.zeros([ROUTES, COLUMNS, RUNS], tl.float32)
    biases = tl.zeros([ROUTES, COLUMNS, 1], tl.float32)
    tables = (scale, zero, global_scale, group_index, input_scale)
    for first_pick in tl.static_range(0, TOP_K, ROUTES):
        pick = first_pick + tl.arange(0, ROUTES)[:, None, None]
        route = token * P.top_k + pick
        slot = tl.load(ids + route, pick < P.top_k, -1)
        live, factor = output_factor(slot, tl.load(route_weights + route, pick < P.top_k, 0.0), P)
        total += factor * matrix_vector(activated + route * P.depth, weight, tables, slot, live, first, P, TILE)
        if bias is not None:
            biases += factor * load_bias(bias, slot, column[None, :, None], live & exists[None, :, None], P)
    result = tl.sum(tl.sum(total, 0), 1)
    if bias is not None:
        result += tl.sum(tl.sum(biases, 2), 0)
    if addend is not None:
        result += tl.load(addend + token * P.width + column, exists, 0.0).to(tl.float32)
    tl.store(out + token * P.width + column, result.to(out.dtype.element_ty), exists)


class FewTokenPath:
    def __init__(
        self,
        projections: tuple[Projection, Projection],
        tiles: FewTokenTiles,
        router: TritonRouter | None,
        platform: Platform,
        down_bytes: int,
    ) -> None:
        """`down_bytes` are those of one expert's matrix."""
        gate_up, down = projections
        self._router, self._projections, self._prefetches = (
            router,
            projections,
            bool(tiles.prefetched and platform.prefetch),
        )
        self._gate_up_programs = gate_up.top_k * ceil_div(gate_up.width, tiles.gate_up.columns)
        self._down_programs = ceil_div(down.width, tiles.down.columns)
        self._scratch = gate_up.top_k * (gate_up.width + 5)  # for each token, with room for `_routes_behind`
        choice = router.choice if router else None
        # With the weight on the input, each program would need a weight too, not only an id.
        self._routes_first = gate_up.weight_on_input or (choice and choice.columns > _MOST_COLUMNS_REDONE)
        self._gate_up = Launcher(
            _gate_up, platform, gate_up, tiles.gate_up, choice,
            down_bytes, min(tiles.prefetched // 16 * 16, down_bytes), platform.prefetch, num_warps=tiles.gate_up.warps,
        )  # fmt: skip
        self._down = Launcher(_down, platform, down, tiles.down, num_warps=tiles.down.warps)

    def __call__(
        self, weights: Weights, batch: Batch, routes: LocalRoutes | Routing, out: torch.Tensor | None, join: Join | None
    ) -> torch.Tensor:
        x, (gate_up, down) = batch.x, self._projections
        tokens, matrix = x.shape[0], weights["down"]
        programs = tokens * self._gate_up_programs
        if self._routes_first and isinstance(routes, Routing):
            assert self._router is not None
            routes = self._router.local_routes(routes)
        given: tuple[torch.Tensor | None, ...]
        routing: tuple[torch.Tensor | None, ...]
        if isinstance(routes, Routing):
            given, routing, programs = (None, None), routes, programs + tokens
        else:
            given, routing = (routes.ids, routes.weights), (None, None, None, None)
        activated, ahead = x.new_empty(tokens * self._scratch), matrix if self._prefetches else None
        self._gate_up(
            programs, x, weights["gate_up"], *gate_up.tensors(weights), ahead, activated, *given, *routing, tokens
        )
        out = torch.empty_like(x) if out is None else out
        if join:
            join()
        self._down(
            tokens * self._down_programs, activated, matrix, *down.tensors(weights), batch.addend, out, *given, tokens
        )
        return out
