"""The gradient of a weight (wgrad): for each expert, a GEMM that sums over that expert's routes."""

from dataclasses import dataclass, replace
from typing import Protocol

import torch
import triton
import triton.language as tl

from moe_backends.kernels.grouped.sort import Schedule
from moe_backends.kernels.launch.launcher import Launcher, ceil_div, next_power_of_2
from moe_backends.kernels.launch.platform import Platform
from moe_backends.kernels.launch.tiles import GemmConfig
from moe_backends.kernels.projection import in_bounds


@dataclass(frozen=True)
class WgradShape:
    """The product of `left` [rows, size_m] transposed and `right` [rows, size_n], over each expert's routes.

    An operand that is gathered has a row for each token. The others have a sorted row for each route.
    """

    experts: int
    top_k: int
    dtype: torch.dtype
    size_m: int
    size_n: int
    gathers_left: bool
    gathers_right: bool


class Wgrad(Protocol):
    def __call__(self, left: torch.Tensor, right: torch.Tensor, schedule: Schedule) -> torch.Tensor:
        """Return contiguous [experts, size_m, size_n], with zeros for an idle expert."""


@triton.jit
def _load_rows(
    source: tl.tensor, row: tl.tensor, valid: tl.tensor, start: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    column = start + tl.arange(0, BLOCK)[None, :]
    return tl.load(
        source + row[:, None].to(tl.int64) * SIZE + column, valid[:, None] & in_bounds(column, SIZE, BLOCK), 0.0
    )


@triton.jit
def _wgrad(
    left: tl.tensor,
    right: tl.tensor,
    out: tl.tensor,
    sorted_token_ids: tl.tensor,
    offsets: tl.tensor,
    S: tl.constexpr,
    TILE: tl.constexpr,
    PDL_WAIT: tl.constexpr,
) -> None:
    """Compute one tile of one expert in each program. It sums in sorted order, so there are no atomics.

    Adjacent programs advance along the gathered operand, which has the fewer bytes and so stays in the cache.
    """
    PDL_WAIT()
    BLOCK_M: tl.constexpr = TILE.block_m
    BLOCK_N: tl.constexpr = TILE.block_n
    SIZE_M: tl.constexpr = S.size_m
    SIZE_N: tl.constexpr = S.size_n
    GRID_M: tl.constexpr = (SIZE_M + BLOCK_M - 1) // BLOCK_M
    GRID_N: tl.constexpr = (SIZE_N + BLOCK_N - 1) // BLOCK_N
    expert, tile = tl.program_id(0) // (GRID_M * GRID_N), tl.program_id(0) % (GRID_M * GRID_N)
    m_start = (tile % GRID_M if S.gathers_left else tile // GRID_N) * BLOCK_M
    n_start = (tile // GRID_M if S.gathers_left else tile % GRID_N) * BLOCK_N
    end = tl.load(offsets + expert + 1)
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(tl.load(offsets + expert), end, TILE.block_k):
        position = start + tl.arange(0, TILE.block_k)
        valid = position < end
        token = tl.load(sorted_token_ids + position, valid, 0) // S.top_k
        a = _load_rows(left, token if S.gathers_left else position, valid, m_start, SIZE_M, BLOCK_M)
        b = _load_rows(right, token if S.gathers_right else position, valid, n_start, SIZE_N, BLOCK_N)
        acc = tl.dot(tl.trans(a), b, acc, input_precision="ieee")
    row, column = m_start + tl.arange(0, BLOCK_M)[:, None], n_start + tl.arange(0, BLOCK_N)[None, :]
    mask = in_bounds(row, SIZE_M, BLOCK_M) & in_bounds(column, SIZE_N, BLOCK_N)
    tl.store(out + (expert.to(tl.int64) * SIZE_M + row) * SIZE_N + column, acc.to(out.dtype.element_ty), mask)


class TritonWgrad:
    """Implements `Wgrad`. The tile shrinks to fit a narrow operand, such as a LoRA factor."""

    def __init__(self, shape: WgradShape, tile: GemmConfig, platform: Platform) -> None:
        block_m, block_n = (
            min(block, max(16, next_power_of_2(size)))
            for block, size in ((tile.block_m, shape.size_m), (tile.block_n, shape.size_n))
        )
        num_warps = tile.num_warps if block_m * block_n > 128 * 64 else 4
        self._size = shape.experts, shape.size_m, shape.size_n
        self._programs = shape.experts * ceil_div(shape.size_m, block_m) * ceil_div(shape.size_n, block_n)
        self._launch = Launcher(
            _wgrad, platform, shape, replace(tile, block_m=block_m, block_n=block_n),
            num_warps=num_warps, num_stages=tile.num_stages,
        )  # fmt: skip

    def __call__(self, left: torch.Tensor, right: torch.Tensor, schedule: Schedule) -> torch.Tensor:
        out = left.new_empty(self._size)
        self._launch(self._programs, left, right, out, schedule.sorted_token_ids, schedule.offsets)
        return out
