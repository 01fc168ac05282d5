"""The pipeline for very few tokens: two launches from logits to output, with no sort and no tensor cores.

With about one row per expert, the time goes to reading weights. Many small GEMV programs keep every SM loading, whereas
a GEMM would have too few tiles to fill the device. Adapters add a third launch, which is in `lora.py`.
"""

from typing import Protocol, runtime_checkable

import torch
import triton
import triton.language as tl

from moe_backends.backend import Batch, Routing, Weights
from moe_backends.kernels.decode.gemv import gemv
from moe_backends.kernels.decode.lora import DecodeLora, down_update, owns_any, shrink
from moe_backends.kernels.decode.route_buffers import route_buffers
from moe_backends.kernels.launch.launcher import Launcher, ceil_div
from moe_backends.kernels.launch.platform import Platform
from moe_backends.kernels.launch.streams import Join
from moe_backends.kernels.launch.tiles import DecodeConfig
from moe_backends.kernels.projection import Projection, activate, load_bias, output_factor, weight_rows
from moe_backends.kernels.routing import TritonRouter, nth_slot, rank_rows, store_routes, tag_slots
from moe_backends.routes import LocalRoutes
from moe_backends.specs import ExpertsSpec

_MAX_FUSED_ROUTER_COLUMNS = 1024  # a wider row of logits does not fit one warp's registers
_NO_LORA = (None,) * 4, (None,) * 5  # the operands of the two launches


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
    scratch: tl.tensor | None,
    lora_a: tl.tensor | None,
    owners: tl.tensor | None,
    adapters: tl.tensor | None,
    tokens: tl.tensor,
    P: tl.constexpr,
    TILE: tl.constexpr,
    L: tl.constexpr,
    C: tl.constexpr,
    DOWN_BYTES: tl.constexpr,
    PREFETCH_BYTES: tl.constexpr,
    PREFETCH: tl.constexpr,
    PDL_WAIT: tl.constexpr,
) -> None:
    """Project and activate x [T, H] into out [T * K, I]. There is one program per route and block of columns.

    Given `logits`, each program finds its own expert, which is faster than waiting for a routing kernel. The grid then
    starts with T extra programs, which write the routes to `route_buffers` for the second launch.

    Given `adapters`, the result goes to `scratch` without being activated, and the grid ends with programs that
    multiply by `lora_a`.
    """
    PDL_WAIT()
    program = tl.program_id(0) if logits is None else tl.program_id(0) - tokens
    route = program % (tokens * P.top_k)
    n_start = program // (tokens * P.top_k) * TILE.block_n
    token = route // P.top_k
    if adapters is not None:
        rank_start = (n_start // TILE.block_n - tl.cdiv(P.size_n, TILE.block_n)) * L.a_tile.block_n
        if rank_start >= 0:  # noqa: SIM102  (Triton evaluates both sides of `and`)
            if not owns_any(owners, tl.load(adapters + token), rank_start, L):
                return
    if logits is not None:
        # Both kinds of program rank with the same instructions, so that they cannot disagree on a near tie.
        ranked_token = tl.zeros([1, 1], tl.int32) + tl.where(program < 0, tl.program_id(0), token)
        tagged, ranked = tag_slots(slots, C), rank_rows(logits, selection_bias, ranked_token, C)
        if program < 0:
            chosen, scores = route_buffers(out, tokens * P.top_k, P.size_n)
            store_routes(ranked, logits, slots, load, chosen, scores, ranked_token, ranked_token < tokens, C)
            return
        slot = nth_slot(ranked, tagged, route % P.top_k)
    else:
        slot = tl.load(ids + route)

    is_valid = (slot >= 0) & (slot < P.experts)
    if adapters is not None:  # noqa: SIM102
        if is_valid & (rank_start >= 0):
            shrunk = shrink(x + token * P.size_k, lora_a, slot, rank_start, L)
            if P.weight_on_input:
                shrunk *= tl.load(route_weights + route)
            rank = rank_start + tl.arange(0, L.a_tile.block_n)[None, :]
            tl.store(scratch + route * L.stride + L.shrunk_start + rank, shrunk)
            return
    if is_valid:
        one = tl.zeros([1, 1, 1], tl.int32)
        qparams = (scale, zero, global_scale, group_index, input_scale)
        chunk_sums = gemv(x + token * P.size_k + one, weight, qparams, slot + one, one == 0, n_start, P, TILE)
        acc = tl.sum(chunk_sums, 2)
        if down is not None:  # prefetch, as memory would otherwise be idle between the launches
            PROGRAM_BYTES: tl.constexpr = (PREFETCH_BYTES * TILE.block_n // P.size_n // 128 + 1) * 128
            start = n_start // TILE.block_n * PROGRAM_BYTES
            if start < PREFETCH_BYTES:
                matrix = down.to(tl.pointer_type(tl.uint8)) + slot.to(tl.int64) * DOWN_BYTES
                PREFETCH(matrix + start, tl.minimum(PROGRAM_BYTES, PREFETCH_BYTES - start))
        if P.weight_on_input:
            acc *= tl.load(route_weights + route)
        row, exists = weight_rows(n_start, TILE.block_n * P.parts, P)
        if bias is not None:
            acc += load_bias(bias, slot, row, exists, P)[None, :]
        if adapters is not None:
            tl.store(scratch + route * L.stride + row[None, :], acc, exists[None, :])
        else:
            column = n_start + tl.arange(0, TILE.block_n)[None, :]
            activated = activate(acc, P).to(out.dtype.element_ty)
            tl.store(out + route * P.size_n + column, activated, column < P.size_n)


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
    scratch: tl.tensor | None,
    lora_b: tl.tensor | None,
    owners: tl.tensor | None,
    lora_scales: tl.tensor | None,
    adapters: tl.tensor | None,
    tokens: tl.tensor,
    P: tl.constexpr,
    TILE: tl.constexpr,
    L: tl.constexpr,
    PDL_WAIT: tl.constexpr,
) -> None:
    """Project activated [T * K, I] into out [T, H]. A program sums all K routes of one token and block of columns."""
    PDL_WAIT()
    BLOCK_N: tl.constexpr = TILE.block_n
    BLOCK_ROUTES: tl.constexpr = TILE.block_routes
    TOP_K: tl.constexpr = P.top_k
    CHUNKS: tl.constexpr = TILE.block_k // P.gemv_chunk
    if ids is None:
        ids, route_weights = route_buffers(activated, tokens * P.top_k, P.size_k)
    token = tl.program_id(0) % tokens
    n_start = tl.program_id(0) // tokens * BLOCK_N
    column, exists = weight_rows(n_start, BLOCK_N, P)
    acc = tl.zeros([BLOCK_ROUTES, BLOCK_N, CHUNKS], tl.float32)
    biases = tl.zeros([BLOCK_ROUTES, BLOCK_N, 1], tl.float32)
    qparams = (scale, zero, global_scale, group_index, input_scale)
    for first_pick in tl.static_range(0, TOP_K, BLOCK_ROUTES):
        pick = first_pick + tl.arange(0, BLOCK_ROUTES)[:, None, None]
        route = token * P.top_k + pick
        slot = tl.load(ids + route, pick < P.top_k, -1)
        valid, factor = output_factor(slot, tl.load(route_weights + route, pick < P.top_k, 0.0), P)
        acc += factor * gemv(activated + route * P.size_k, weight, qparams, slot, valid, n_start, P, TILE)
        if bias is not None:
            biases += factor * load_bias(bias, slot, column[None, :, None], valid & exists[None, :, None], P)
    result = tl.sum(tl.sum(acc, 0), 1)
    if bias is not None:
        result += tl.sum(tl.sum(biases, 2), 0)
    if adapters is not None:
        lora = (scratch, lora_b, owners, lora_scales, adapters)
        result += down_update(lora, ids, route_weights, token, column, exists, P, L)
    if addend is not None:
        result += tl.load(addend + token * P.size_n + column, exists, 0.0).to(tl.float32)
    tl.store(out + token * P.size_n + column, result.to(out.dtype.element_ty), exists)


class Decode(Protocol):
    """A decode pipeline for one pair of tiles."""

    def __call__(
        self, weights: Weights, batch: Batch, routes: LocalRoutes | Routing, out: torch.Tensor | None, join: Join | None
    ) -> torch.Tensor:
        """Return the experts' output, in `out` if that is given. `join` is called before the addend is read."""


@runtime_checkable
class DecodeProvider(Protocol):
    """Optional: a `Platform` that has decode kernels of its own."""

    def native_decode(
        self,
        spec: ExpertsSpec,
        projections: tuple[Projection, Projection],
        tiles: DecodeConfig,
        router: TritonRouter | None,
    ) -> Decode | None:
        """Return the vendor's pipeline for these tiles, or None to use `DecodePipeline`.

        Raise `TileUnavailableError` if its kernels cannot be built.
        """


class DecodePipeline:
    """Implements `Decode` in Triton."""

    def __init__(
        self,
        projections: tuple[Projection, Projection],
        tiles: DecodeConfig,
        router: TritonRouter | None,
        platform: Platform,
        down_bytes: int,
    ) -> None:
        """`down_bytes` is the size of one expert's down matrix."""
        gate_up, down = projections
        self._router, self._projections = router, projections
        self._prefetches = bool(tiles.prefetch_bytes and platform.prefetch)
        self._gate_up_programs = gate_up.top_k * ceil_div(gate_up.size_n, tiles.gate_up.block_n)
        self._down_programs = ceil_div(down.size_n, tiles.down.block_n)
        self._scratch = gate_up.top_k * (gate_up.size_n + 5)  # elements per token, including `route_buffers`
        router_params = router.params if router else None
        # With `weight_on_input`, each program would need its route's weight as well as its id.
        self._routes_separately = gate_up.weight_on_input or (
            router_params and router_params.num_columns > _MAX_FUSED_ROUTER_COLUMNS
        )
        prefetch_bytes = min(tiles.prefetch_bytes // 16 * 16, down_bytes)
        self._lora = DecodeLora(gate_up, down, tiles.gate_up.num_warps, platform) if gate_up.adapter_columns else None
        lora_params = self._lora and self._lora.params
        self._gate_up = Launcher(
            _gate_up, platform, gate_up, tiles.gate_up, lora_params, router_params,
            down_bytes, prefetch_bytes, platform.prefetch, num_warps=tiles.gate_up.num_warps,
        )  # fmt: skip
        self._down = Launcher(_down, platform, down, tiles.down, lora_params, num_warps=tiles.down.num_warps)

    def __call__(
        self, weights: Weights, batch: Batch, routes: LocalRoutes | Routing, out: torch.Tensor | None, join: Join | None
    ) -> torch.Tensor:
        x, (gate_up, down) = batch.x, self._projections
        tokens, matrix = x.shape[0], weights["down"]
        programs = tokens * self._gate_up_programs
        if self._routes_separately and isinstance(routes, Routing):
            assert self._router is not None
            routes = self._router.local_routes(routes)
        given: tuple[torch.Tensor | None, ...]
        routing: tuple[torch.Tensor | None, ...]
        if isinstance(routes, Routing):
            given, routing, programs = (None, None), routes, programs + tokens
        else:
            given, routing = (routes.ids, routes.weights), (None, None, None, None)
        activated, to_prefetch = x.new_empty(tokens * self._scratch), matrix if self._prefetches else None
        lora = None if batch.adapters is None else self._lora
        first, second = lora.operands(weights, batch) if lora else _NO_LORA
        self._gate_up(
            programs + tokens * lora.shrink_programs if lora else programs,
            x, weights["gate_up"], *gate_up.tensors(weights), to_prefetch, activated, *given, *routing, *first, tokens,
        )  # fmt: skip
        if lora:
            lora.activate(weights, batch, first[0], given[0], activated)
        out = torch.empty_like(x) if out is None else out
        if join:
            join()
        self._down(
            tokens * self._down_programs,
            activated, matrix, *down.tensors(weights), batch.addend, out, *given, *second, tokens,
        )  # fmt: skip
        return out
