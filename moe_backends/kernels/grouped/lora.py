"""LoRA in the grouped pipeline: a shrink kernel multiplies by every adapter's A, and the main GEMM's epilogue by B."""

import bisect

import torch
import triton
import triton.language as tl

from moe_backends.backend import Weights
from moe_backends.kernels.grouped.sort import Schedule
from moe_backends.kernels.launch.launcher import Launcher, ceil_div, next_power_of_2
from moe_backends.kernels.launch.platform import Platform
from moe_backends.kernels.launch.tiles import GemmConfig
from moe_backends.kernels.projection import Projection, in_bounds, weight_rows

LoraOperands = tuple[torch.Tensor | None, torch.Tensor | None]  # the shrink kernel's output, and B

_MAX_ROWS = 12, 24, 96  # the mean rows per expert at which `LoraShrink` changes to its next block size
_DEEP_PIPELINE_BYTES = 200 * 1024  # the shared memory that two programs need for four stages of 64 rows


@triton.jit
def _shrink(
    source: tl.tensor,
    lora_a: tl.tensor,
    owners: tl.tensor,
    scales: tl.tensor,
    adapters: tl.tensor,
    out: tl.tensor,
    sorted_token_ids: tl.tensor,
    tiles: tl.tensor,
    P: tl.constexpr,
    TILE_M: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL_WAIT: tl.constexpr,
) -> None:
    """Multiply source [rows, size_k] by A, into out [routes, adapter columns] in sorted order.

    A row gets 0 in the columns of other adapters. There is one program for each BLOCK_M of the TILE_M rows of an entry
    of `Schedule.tiles`, and each BLOCK_N columns. A program does not read A if none of its rows uses an adapter in
    those columns.
    """
    PDL_WAIT()
    GRID_N: tl.constexpr = P.adapter_columns // BLOCK_N
    GRID_M: tl.constexpr = (TILE_M + BLOCK_M - 1) // BLOCK_M
    # Programs that are likely to have work come first, so that they spread over the device.
    count = tl.num_programs(0) // (GRID_M * GRID_N)
    tile, part = tl.program_id(0) % count, tl.program_id(0) // count
    entry = tiles + tile * 4
    expert, first_tile, start, end = (tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3))
    column = part // GRID_M * BLOCK_N + tl.arange(0, BLOCK_N)
    column_owners, column_scales = tl.load(owners + column), tl.load(scales + column)
    start += (tile - first_tile) * TILE_M
    start, end = start + part % GRID_M * BLOCK_M, tl.minimum(end, start + TILE_M)
    if (end > 0) & (start < end):
        position = start + tl.arange(0, BLOCK_M)
        valid = position < end
        token = tl.load(sorted_token_ids + position, valid, 0) // P.top_k
        adapter = tl.load(adapters + token, valid, -1)
        if P.activates:
            found = (adapter == -1).to(tl.int32)
            for first in range(0, P.adapter_columns, 32):
                owner_ids = tl.load(owners + first + tl.arange(0, 32))
                found |= tl.max((adapter[:, None] == owner_ids[None, :]).to(tl.int32), 1)
        owned = adapter[:, None] == column_owners[None, :]
        acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        if tl.max(owned.to(tl.int32)) > 0:
            rows = source + (token if P.activation is not None else position)[:, None].to(tl.int64) * P.size_k
            matrix = lora_a + (expert.to(tl.int64) * P.adapter_columns + column[None, :]) * P.size_k
            for k in range(0, P.size_k, BLOCK_K):
                k_offsets = k + tl.arange(0, BLOCK_K)
                is_inside = in_bounds(k_offsets, P.size_k, BLOCK_K)
                inputs = tl.load(rows + k_offsets[None, :], valid[:, None] & is_inside[None, :], 0.0)
                block = tl.load(matrix + k_offsets[:, None], is_inside[:, None], 0.0)
                acc = tl.dot(inputs, block, acc, input_precision="ieee")
        acc = tl.where(owned, acc * column_scales[None, :], 0.0)
        if P.activates:  # an unknown adapter id gives NaN, so that it is not mistaken for -1
            acc = tl.where(found[:, None] > 0, acc, float("nan"))
        pointers = out + position[:, None].to(tl.int64) * P.adapter_columns + column[None, :]
        tl.store(pointers, acc.to(out.dtype.element_ty), valid[:, None])


@triton.jit
def lora_expand(acc: tl.tensor, lora: tl.tuple, matrix: tl.tuple, P: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Return float32 `acc` [M, N] plus the LoRA update. `lora` is `_shrink`'s output, B, the rows and their mask."""
    shrunk, lora_b, position, valid = lora
    _weight, _qparams, expert, n_start = matrix
    BLOCK_N: tl.constexpr = TILE.block_n
    BLOCK_RANK: tl.constexpr = 32
    row, exists = weight_rows(n_start, BLOCK_N, P, 2 if TILE.paired_n else 1)
    rows = shrunk + position[:, None].to(tl.int64) * P.adapter_columns
    factors = lora_b + (expert.to(tl.int64) * (P.parts * P.size_n) + row[None, :]) * P.adapter_columns
    for k in range(0, P.adapter_columns, BLOCK_RANK):
        column = k + tl.arange(0, BLOCK_RANK)
        block = tl.load(factors + column[:, None], exists[None, :], 0.0)
        acc = tl.dot(tl.load(rows + column[None, :], valid[:, None], 0.0), block, acc, input_precision="ieee")
    return acc


class LoraShrink:
    def __init__(self, projection: Projection, tile: GemmConfig, platform: Platform) -> None:
        self._name, self._columns = "down" if projection.activation is None else "gate_up", projection.adapter_columns
        is_regular = projection.size_k % 8 == 0 and projection.dtype.itemsize == 2
        max_block_k = 256 if platform.shared_memory > 2**16 else 128  # Radeon's registers hold no more

        def build(block_m: int, block_k: int, **options: int) -> tuple[Launcher, int]:
            """Return the kernel, and its programs for each entry of the schedule."""
            block_m = min(block_m, next_power_of_2(tile.block_m))
            block_n = 64 if block_m > 32 and self._columns % 64 == 0 and self._columns > 64 else 32
            block_k = max(16, min(next_power_of_2(projection.size_k), block_k if is_regular else 32, max_block_k))
            launch = Launcher(
                _shrink,
                platform,
                projection,
                tile.block_m,
                block_m,
                block_n,
                block_k,
                num_warps=8 if block_m > 64 else 4,
                **options,
            )
            return launch, ceil_div(tile.block_m, block_m) * (self._columns // block_n)

        # A masked row costs as much to load as a real one, so the block follows the rows per expert.
        middle = build(64, 128, num_stages=4) if platform.shared_memory >= _DEEP_PIPELINE_BYTES else build(32, 128)
        self._experts, self._by_size = projection.experts, (build(16, 256), build(32, 128), middle, build(128, 64))

    def __call__(
        self, rows: torch.Tensor, weights: Weights, adapters: torch.Tensor, schedule: Schedule
    ) -> LoraOperands:
        lora_a, lora_b, owners, scales = (
            weights[f"{self._name}_lora_{suffix}"] for suffix in ("a", "b", "owners", "scales")
        )
        routes = schedule.sorted_token_ids.shape[0]
        out = rows.new_empty((routes, self._columns))
        launch, programs = self._by_size[bisect.bisect_left(_MAX_ROWS, routes / self._experts)]
        launch(schedule.tiles.shape[0] * programs, rows, lora_a, owners, scales, adapters, out, *schedule[:2])
        return out, lora_b
