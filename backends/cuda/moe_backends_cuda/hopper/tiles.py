"""The kernel's tiles for each of its loops, and when they beat the Triton kernels. The rules come from sweeps."""

from dataclasses import replace

from moe_backends.kernels.launch.launcher import ceil_div
from moe_backends.kernels.launch.platform import GroupedTiles, Problem
from moe_backends_cuda.hopper.plan import HopperTile, product_of

_ENOUGH_JOBS = 64  # half the multiprocessors. With fewer, Triton's narrower tiles keep more of them loading.
_DEEP = 4096  # over such sums there is little epilogue to hide, and Triton's wider instruction reads less shared memory
_WIDE = 6144  # from here on a sorted copy of the tokens costs less than gathering them for every tile
_MOST_VECTOR_WEIGHTS = 2**27


def _heights(problem: Problem) -> list[HopperTile]:
    product = product_of(problem.spec) if problem.packed else None
    if product == "unpacked":
        return [HopperTile(32, 128, 256, resident=2), HopperTile(64, 128, 128, resident=2), HopperTile(128, 256, 128)]
    if product == "blocks":
        return [HopperTile(rows, 256, 128, grain=64) for rows in (64, 128)]
    if product == "whole":
        return [HopperTile(rows, 256, 128 if problem.spec.quantization else 64) for rows in (64, 128)]
    return []


def offered_tiles(problem: Problem) -> list[GroupedTiles]:
    """All that can run these experts."""
    tiles = _heights(problem)
    return [*(GroupedTiles(tile, tile) for tile in tiles), *map(_presorted, tiles[-1:])]


def choose_tiles(problem: Problem) -> GroupedTiles | None:
    """The lowest tile that holds nearly every expert's rows, or a lower one if that leaves too few jobs."""
    spec, per_expert, offered = problem.spec, problem.rows_per_expert, _heights(problem)
    is_deep = min(spec.hidden_size, spec.intermediate_size) >= _DEEP
    if product_of(spec) == "whole" and is_deep and per_expert > 128:
        return None
    if spec.quantization is None and per_expert <= 8:  # Triton's many small programs read about 2% faster
        return None
    widths = [matrix.parts * matrix.width for matrix in spec.matrices.values()]
    busy = [t for t in offered if problem.programs(t.rows, ceil_div(min(widths), t.columns)) >= _ENOUGH_JOBS]
    if not busy:
        return None
    tile = next((tile for tile in busy if per_expert <= 0.7 * tile.rows), busy[-1])
    is_wide = product_of(spec) == "blocks" and spec.intermediate_size >= _WIDE
    return _presorted(tile) if is_wide and tile == offered[-1] else GroupedTiles(tile, tile)


def outgrows_vectors(problem: Problem) -> bool:
    """The path for few tokens saves three launches, but falls behind memory as it unpacks and rounds."""
    spec = problem.spec
    weights = problem.live_routes * sum(m.parts * m.width * m.depth for m in spec.matrices.values())
    return spec.quantization is not None and problem.tokens > 1 and weights > _MOST_VECTOR_WEIGHTS


def _presorted(tile: HopperTile) -> GroupedTiles:
    return GroupedTiles(replace(tile, presorted=True), tile)
