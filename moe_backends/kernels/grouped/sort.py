"""A counting sort of routes by expert, which also schedules the GEMMs' tiles. It moves no activations.

The order within an expert comes from integer atomics and may differ between calls. No result depends on it:
each row of a GEMM is computed alike wherever it stands.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from moe_backends.kernels.launch.launcher import Launcher, ceil_div, padded
from moe_backends.kernels.launch.platform import Platform
from moe_backends.kernels.quant.activations import Pass, Rows, Staging, stage


class Schedule(NamedTuple):
    """Attributes:
    order: int32 [routes]. Flat route numbers, token * K + pick, grouped by expert. Skipped ones are left out.
    tiles: int32 [most tiles, 4]. Each tile's expert, then its band's first tile, first row and end row in
        `order`. The end is 0 for the tiles beyond those needed.
    counters: int32 [2]. A zero for each GEMM, from which it may count the tiles that it has handed out.
    """

    order: torch.Tensor
    tiles: torch.Tensor
    counters: torch.Tensor


@dataclass(frozen=True)
class _Sort:
    experts: int
    padded_experts: int
    tile_rows: int
    block: int
    # An expert's tiles form even bands of about this many. The programs of a band run together, rows first, so that
    # they share weights and tokens in the cache.
    band: int = 16


@triton.jit
def _read_block(ids: tl.tensor, routes: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    route = tl.program_id(0) * S.block + tl.arange(0, S.block)
    expert = tl.load(ids + route, route < routes, -1)
    live = (expert >= 0) & (expert < S.experts)
    return route, tl.where(live, expert, 0).to(tl.int32), live


@triton.jit
def _rank_block(counts: tl.tensor, expert: tl.tensor, live: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Number this block's routes within each expert, leaving the totals in its own row of `counts`."""
    counts += tl.program_id(0) * S.padded_experts
    tl.store(counts + tl.arange(0, S.padded_experts), 0)
    tl.debug_barrier()
    return tl.atomic_add(counts + expert, 1, live, sem="relaxed")


@triton.jit(do_not_specialize=["routes"])
def _rank(
    ids: tl.tensor, counts: tl.tensor, ranks: tl.tensor, routes: tl.tensor, S: tl.constexpr, FENCE: tl.constexpr
) -> None:
    """The first pass, where there are several blocks of routes. One program per block."""
    FENCE()
    route, expert, live = _read_block(ids, routes, S)
    tl.store(ranks + route, _rank_block(counts, expert, live, S), live)


@triton.jit
def _sum_blocks(counts: tl.tensor, blocks: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Routes to each expert: from all blocks, and from those before this one."""
    EXPERTS: tl.constexpr = S.padded_experts
    STEP: tl.constexpr = 16 if EXPERTS <= 512 else 2
    total = tl.zeros([STEP, EXPERTS], tl.int32)
    earlier = tl.zeros([STEP, EXPERTS], tl.int32)
    for first in range(0, blocks, STEP):
        block = first + tl.arange(0, STEP)[:, None]
        count = tl.load(counts + block * EXPERTS + tl.arange(0, EXPERTS)[None, :], block < blocks, 0)
        total += count
        earlier += tl.where(block < tl.program_id(0), count, 0)
    return tl.sum(total, 0), tl.sum(earlier, 0)


@triton.jit(do_not_specialize=["routes", "most_tiles", "tokens"])
def _scatter(
    ids: tl.tensor,
    counts: tl.tensor,
    ranks: tl.tensor | None,
    order: tl.tensor,
    tiles: tl.tensor,
    counters: tl.tensor,
    routes: tl.tensor,
    most_tiles: tl.tensor,
    x: tl.tensor,
    staged: tl.tensor,
    staged_scales: tl.tensor | None,
    tokens: tl.tensor,
    S: tl.constexpr,
    PASS: tl.constexpr,
    FENCE: tl.constexpr,
) -> None:
    """Write the `Schedule`. One program per block; with no `ranks` there is one block, and it ranks itself.

    Those few leave the device idle, so further programs stage the tokens meanwhile.
    """
    FENCE()
    blocks = tl.cdiv(routes, S.block)
    if PASS is not None:  # noqa: SIM102  (this test is made when compiling, the next when running)
        if tl.program_id(0) >= blocks:
            stage(x, staged, staged_scales, tokens, tl.program_id(0) - blocks, PASS)
            return
    route, expert, live = _read_block(ids, routes, S)
    if ranks is None:
        rank = _rank_block(counts, expert, live, S)
        tl.debug_barrier()
        total = tl.load(counts + tl.arange(0, S.padded_experts), volatile=True)
    else:
        rank = tl.load(ranks + route, live, 0)
        total, earlier = _sum_blocks(counts, blocks, S)
        rank += tl.gather(earlier, expert, 0)
    start = tl.gather(tl.cumsum(total, 0) - total, expert, 0)
    tl.store(order + start + rank, route, live)

    # The route in a tile's first row writes that tile's entry, so nothing has to be searched for.
    needed = (total + (S.tile_rows - 1)) // S.tile_rows
    first_tile = tl.gather(tl.cumsum(needed, 0) - needed, expert, 0)
    own = tl.gather(total, expert, 0)
    own_tiles = tl.maximum(tl.cdiv(own, S.tile_rows), 1)
    band_tiles = tl.cdiv(own_tiles, tl.maximum((own_tiles + S.band // 2) // S.band, 1))
    leads = live & (rank % S.tile_rows == 0)
    band = rank // S.tile_rows // band_tiles * band_tiles
    entry = tiles + (first_tile + rank // S.tile_rows) * 4
    tl.store(entry, expert, leads)
    tl.store(entry + 1, first_tile + band, leads)
    tl.store(entry + 2, start + band * S.tile_rows, leads)
    tl.store(entry + 3, start + tl.minimum(own, (band + band_tiles) * S.tile_rows), leads)
    tl.store(counters + route, 0, route < 2)
    spare = (route >= tl.sum(needed)) & (route < most_tiles)
    for field in tl.static_range(4):
        tl.store(tiles + route * 4 + field, 0, spare)


class Sorter:
    """ids [T, K] to a `Schedule` for tiles of `tile_rows`: one launch for up to `block` routes, else two.

    It also gives x [T, H] as the first GEMM reads it.
    """

    def __init__(self, experts: int, tile_rows: int, block: int, staging: Staging | None, platform: Platform) -> None:
        self._sort = _Sort(experts, padded(experts), tile_rows, block)
        warps = 4 if max(block, experts) <= 512 else 16
        self._pass = Pass.of(staging, 1024 if warps == 4 else 16384) if staging else None
        self._rank = Launcher(_rank, platform, self._sort, num_warps=warps)
        self._scatter = Launcher(_scatter, platform, self._sort, self._pass, num_warps=warps)

    def __call__(self, ids: torch.Tensor, x: torch.Tensor) -> tuple[Schedule, Rows]:
        sort, routes, tokens = self._sort, ids.numel(), x.shape[0]
        blocks, busy = ceil_div(routes, sort.block), min(sort.experts, routes)
        most_tiles = busy + (routes - busy) // sort.tile_rows
        counts = ids.new_empty((blocks, sort.padded_experts), dtype=torch.int32)
        schedule = Schedule(counts.new_empty(routes), counts.new_empty((most_tiles, 4)), counts.new_empty(2))
        ranks = None
        if blocks > 1:
            ranks = counts.new_empty(routes)
            self._rank(blocks, ids, counts, ranks, routes)
        rows: Rows = x, None
        if self._pass:
            rows, blocks = self._pass.staging.allocate(x, tokens, x.dtype), blocks + self._pass.programs(tokens)
        self._scatter(blocks, ids, counts, ranks, *schedule, routes, most_tiles, x, *rows, tokens)
        return schedule, rows
