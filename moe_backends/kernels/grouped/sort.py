"""A counting sort of routes by expert, which also schedules the GEMMs' tiles. It moves no activations.

In inference, the order within an expert comes from integer atomics and may differ between calls. No result depends on
it, because a GEMM computes a row in the same way at any position. A weight's gradient is a sum over those rows, so
training uses a stable sort. That also lets the backward pass find the forward's order again by sorting again.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from moe_backends.kernels.launch.launcher import Launcher, ceil_div, next_power_of_2
from moe_backends.kernels.launch.platform import Platform
from moe_backends.kernels.quant.activations import Activations, InputPrep, PrepGrid, prepare_block

_SCATTER_BLOCK = 256  # placing a route takes several scattered stores, so they are spread over many programs


class Schedule(NamedTuple):
    """The sorted routes, and the GEMM tiles that cover them.

    An expert's tiles are split into bands of consecutive tiles. A band's programs run together, M first, so that they
    share weights and tokens in the cache, as with `GROUP_SIZE_M` in Triton's matmul.

    Attributes:
        sorted_token_ids: int32 [routes]. Flat route indices, token * K + pick, grouped by expert. Skipped routes are
            left out.
        tiles: int32 [max tiles, 4]. Each tile's expert, then its band's first tile, first row and end row in
            `sorted_token_ids`. The end row is 0 for unused tiles.
        counters: int32 [2]. One zeroed counter for each GEMM, which a persistent kernel may use to hand out tiles.
        offsets: int32 [experts + 1], each expert's first row and then the end of the last. Only a stable sort has it.
    """

    sorted_token_ids: torch.Tensor
    tiles: torch.Tensor
    counters: torch.Tensor
    offsets: torch.Tensor | None


@dataclass(frozen=True)
class _SortParams:
    experts: int
    padded_experts: int
    block_m: int
    block: int  # the routes that one program counts
    scatter_block: int  # the routes that one program of the second pass places
    # An expert's tiles are split evenly into bands of about this many.
    band: int = 16
    span: int = 64  # the routes that one program of a stable sort ranks


@triton.jit
def _read_block(
    ids: tl.tensor, routes: tl.tensor, BLOCK: tl.constexpr, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    route = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    expert = tl.load(ids + route, route < routes, -1)
    valid = (expert >= 0) & (expert < S.experts)
    return route, tl.where(valid, expert, 0).to(tl.int32), valid


@triton.jit
def _rank_block(counts: tl.tensor, expert: tl.tensor, valid: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Return each route's index among this block's routes to its expert. Write the totals to a row of `counts`."""
    counts += tl.program_id(0) * S.padded_experts
    tl.store(counts + tl.arange(0, S.padded_experts), 0)
    tl.debug_barrier()
    return tl.atomic_add(counts + expert, 1, valid, sem="relaxed")


@triton.jit(do_not_specialize=["routes"])
def _rank(
    ids: tl.tensor, counts: tl.tensor, ranks: tl.tensor, routes: tl.tensor, S: tl.constexpr, PDL_WAIT: tl.constexpr
) -> None:
    """Run the first pass, which is needed only with several blocks of routes. There is one program per block."""
    PDL_WAIT()
    route, expert, valid = _read_block(ids, routes, S.block, S)
    tl.store(ranks + route, _rank_block(counts, expert, valid, S), valid)


@triton.jit(do_not_specialize=["routes"])
def _stable_rank(
    ids: tl.tensor,
    counts: tl.tensor,
    ranks: tl.tensor,
    sorted_token_ids: tl.tensor,
    routes: tl.tensor,
    S: tl.constexpr,
    PDL_WAIT: tl.constexpr,
) -> None:
    """Do what `_rank` does, by comparing each route with those before it in its block.

    The first programs count one block each. Each later one ranks `S.span` routes, and zeroes as many of
    `sorted_token_ids`, so that the entries after the last route are valid indices.
    """
    PDL_WAIT()
    SPAN: tl.constexpr = S.span
    blocks = tl.cdiv(routes, S.block)
    if tl.program_id(0) < blocks:
        _route, expert, valid = _read_block(ids, routes, S.block, S)
        _rank_block(counts, expert, valid, S)
    else:
        first = (tl.program_id(0) - blocks) * SPAN
        route = first + tl.arange(0, SPAN)
        own = tl.load(ids + route, route < routes, -1).to(tl.int32)
        matches = tl.zeros([SPAN, SPAN], tl.int32)
        for start in range(first // S.block * S.block, first, SPAN):
            matches += (own[:, None] == tl.load(ids + start + tl.arange(0, SPAN)).to(tl.int32)[None, :]).to(tl.int32)
        matches += ((own[:, None] == own[None, :]) & (route[None, :] < route[:, None])).to(tl.int32)
        tl.store(ranks + route, tl.sum(matches, 1), route < routes)
        tl.store(sorted_token_ids + route, 0, route < routes)


@triton.jit
def _sum_blocks(counts: tl.tensor, blocks: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the number of routes to each expert from all blocks, and from the blocks before this one."""
    EXPERTS: tl.constexpr = S.padded_experts
    STEP: tl.constexpr = max(1, min(8, 512 // EXPERTS))
    UNROLL: tl.constexpr = 8 if EXPERTS <= 2048 else 2
    total = tl.zeros([STEP, EXPERTS], tl.int32)
    earlier = tl.zeros([STEP, EXPERTS], tl.int32)
    for first in range(0, blocks, UNROLL * STEP):
        for index in tl.static_range(UNROLL):
            block = first + index * STEP + tl.arange(0, STEP)[:, None]
            count = tl.load(counts + block * EXPERTS + tl.arange(0, EXPERTS)[None, :], block < blocks, 0)
            total += count
            earlier += tl.where(block < tl.program_id(0) // (S.block // S.scatter_block), count, 0)
    return tl.sum(total, 0), tl.sum(earlier, 0)


@triton.jit(do_not_specialize=["routes", "max_tiles", "tokens"])
def _scatter(
    ids: tl.tensor,
    counts: tl.tensor,
    ranks: tl.tensor | None,
    sorted_token_ids: tl.tensor,
    tiles: tl.tensor,
    counters: tl.tensor,
    offsets: tl.tensor | None,
    routes: tl.tensor,
    max_tiles: tl.tensor,
    x: tl.tensor,
    prepared: tl.tensor,
    prepared_scales: tl.tensor | None,
    tokens: tl.tensor,
    S: tl.constexpr,
    PREP_GRID: tl.constexpr,
    PDL_WAIT: tl.constexpr,
) -> None:
    """Write the `Schedule`, with a program for each `scatter_block`. Without `ranks` there is one, which ranks itself.

    So few programs would leave the device idle, so extra programs prepare the first GEMM's input at the same time.
    """
    PDL_WAIT()
    programs = tl.cdiv(routes, S.scatter_block)
    if PREP_GRID is not None:  # noqa: SIM102  (this is a compile-time test, and the next a run-time one)
        if tl.program_id(0) >= programs:
            prepare_block(x, prepared, prepared_scales, tokens, tl.program_id(0) - programs, PREP_GRID)
            return
    route, expert, valid = _read_block(ids, routes, S.scatter_block, S)
    if ranks is None:
        rank = _rank_block(counts, expert, valid, S)
        tl.debug_barrier()
        total = tl.load(counts + tl.arange(0, S.padded_experts), volatile=True)
    else:
        rank = tl.load(ranks + route, valid, 0)
        total, earlier = _sum_blocks(counts, tl.cdiv(routes, S.block), S)
        rank += tl.gather(earlier, expert, 0)
    start = tl.gather(tl.cumsum(total, 0) - total, expert, 0)
    tl.store(sorted_token_ids + start + rank, route, valid)
    if offsets is not None:
        index = tl.arange(0, S.padded_experts)
        tl.store(offsets + 1 + index, tl.cumsum(total, 0), (index < S.experts) & (tl.program_id(0) == 0))
        tl.store(offsets + route, 0, route == 0)

    # The route in a tile's first row writes that tile's entry, so nothing has to be searched for.
    needed = (total + (S.block_m - 1)) // S.block_m
    first_tile = tl.gather(tl.cumsum(needed, 0) - needed, expert, 0)
    expert_rows = tl.gather(total, expert, 0)
    expert_tiles = tl.maximum(tl.cdiv(expert_rows, S.block_m), 1)
    band_tiles = tl.cdiv(expert_tiles, tl.maximum((expert_tiles + S.band // 2) // S.band, 1))
    is_first_row = valid & (rank % S.block_m == 0)
    band = rank // S.block_m // band_tiles * band_tiles
    entry = tiles + (first_tile + rank // S.block_m) * 4
    tl.store(entry, expert, is_first_row)
    tl.store(entry + 1, first_tile + band, is_first_row)
    tl.store(entry + 2, start + band * S.block_m, is_first_row)
    tl.store(entry + 3, start + tl.minimum(expert_rows, (band + band_tiles) * S.block_m), is_first_row)
    tl.store(counters + route, 0, route < 2)
    unused = (route >= tl.sum(needed)) & (route < max_tiles)
    for field in tl.static_range(4):
        tl.store(tiles + route * 4 + field, 0, unused)


class Sorter:
    """Sorts ids [T, K] into a `Schedule` for tiles of `block_m`, in two launches.

    A sort that is not `stable` needs only one for a few routes. A call also returns x [T, H]
    prepared as the first GEMM's input.
    """

    def __init__(
        self,
        experts: int,
        block_m: int,
        block: int,
        input_prep: InputPrep | None,
        platform: Platform,
        stable: bool = False,
    ) -> None:
        self._sort = _SortParams(experts, next_power_of_2(experts), block_m, block, min(block, _SCATTER_BLOCK))
        self._prep_grid = PrepGrid.of(input_prep, 1024 if block <= _SCATTER_BLOCK else 4096) if input_prep else None
        self._is_stable = stable
        rank_warps = 4 if stable or max(block, experts) <= 512 else 16
        self._rank = Launcher(_stable_rank if stable else _rank, platform, self._sort, num_warps=rank_warps)
        is_wide = experts > 512 or (self._prep_grid is not None and self._prep_grid.block_k > 8192)
        self._scatter = Launcher(_scatter, platform, self._sort, self._prep_grid, num_warps=16 if is_wide else 4)

    def __call__(self, ids: torch.Tensor, x: torch.Tensor) -> tuple[Schedule, Activations]:
        sort, routes, tokens = self._sort, ids.numel(), x.shape[0]
        blocks, active_experts = ceil_div(routes, sort.block), min(sort.experts, routes)
        max_tiles = active_experts + (routes - active_experts) // sort.block_m
        counts = ids.new_empty((blocks, sort.padded_experts), dtype=torch.int32)
        offsets = counts.new_empty(sort.experts + 1) if self._is_stable else None
        schedule = Schedule(counts.new_empty(routes), counts.new_empty((max_tiles, 4)), counts.new_empty(2), offsets)
        ranks, programs = None, ceil_div(routes, sort.scatter_block)
        if self._is_stable:
            ranks = counts.new_empty(routes)
            self._rank(blocks + ceil_div(routes, sort.span), ids, counts, ranks, schedule.sorted_token_ids, routes)
        elif programs > 1:
            ranks = counts.new_empty(routes)
            self._rank(blocks, ids, counts, ranks, routes)
        rows: Activations = x, None
        if self._prep_grid:
            rows = self._prep_grid.input_prep.allocate(x, tokens, x.dtype)
            programs += self._prep_grid.num_programs(tokens)
        self._scatter(programs, ids, counts, ranks, *schedule, routes, max_tiles, x, *rows, tokens)
        return schedule, rows
