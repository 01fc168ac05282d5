"""LoRA in the decode pipeline, for the price of one small launch between its two.

Extra programs of the gate_up launch multiply by A, beside those that multiply by the weights. `_lora_activate` adds B's
product, activates, and multiplies by down's A. The down launch adds the product of its B. Each step reads only the
blocks of columns that a token's adapter owns, so the cost hardly depends on how many adapters are loaded.
"""

from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl

from moe_backends.backend import Batch, Weights
from moe_backends.kernels.decode.gemv import gemv
from moe_backends.kernels.decode.route_buffers import route_buffers
from moe_backends.kernels.launch.launcher import Launcher, ceil_div, next_power_of_2
from moe_backends.kernels.launch.platform import Platform
from moe_backends.kernels.launch.tiles import GemvConfig
from moe_backends.kernels.projection import Projection, activate, in_bounds, output_factor, weight_rows

_Operands = tuple[torch.Tensor | None, ...]

_MAX_BLOCK_N = 256
_MAX_PARTIAL_SUMS = 64  # that a down program loads at once for each column, over all of its routes


@dataclass(frozen=True)
class DecodeLoraParams:
    """The compile-time description of the adapters' steps.

    Attributes:
        a, a_tile: Gate_up's A as a dense projection, and the tile of the programs that multiply by it.
        block_n: The activations that one program of `_lora_activate` computes.
        num_blocks: The number of those programs for each route. Each gives a partial sum of down's A product.
        block_routes, block_sums: The routes, and the partial sums of each, that a down program loads at once.
        stride: The float32 scratch values of each route. They are the pre-activation, then gate_up's A product from
            `shrunk_start` on, and then the partial sums [num_blocks, down's columns] from `sums_start` on.
    """

    a: Projection
    a_tile: GemvConfig
    block_n: int
    num_blocks: int
    block_routes: int
    block_sums: int
    shrunk_start: int
    sums_start: int
    stride: int

    @classmethod
    def of(cls, gate_up: Projection, down: Projection, num_warps: int) -> "DecodeLoraParams":
        columns, size_k = gate_up.adapter_columns, gate_up.size_k
        a = replace(
            gate_up, parts=1, size_n=columns, interleaved=False, weight_quant=None, static_act_quant=False,
            expert_stride=columns * size_k, row_stride=size_k, k_stride=1,
        )  # fmt: skip
        a_tile = GemvConfig(2, max(8, min(next_power_of_2(size_k), 256 * num_warps)), num_warps, unroll=4)
        block_n = max(8, min(next_power_of_2(gate_up.size_n), _MAX_BLOCK_N))
        num_blocks, block_routes = ceil_div(gate_up.size_n, block_n), next_power_of_2(gate_up.top_k)
        block_sums = min(next_power_of_2(num_blocks), ceil_div(_MAX_PARTIAL_SUMS, block_routes))
        shrunk_start = ceil_div(gate_up.parts * gate_up.size_n, 32) * 32
        sums_start = shrunk_start + columns
        stride = sums_start + num_blocks * down.adapter_columns
        return cls(a, a_tile, block_n, num_blocks, block_routes, block_sums, shrunk_start, sums_start, stride)


@triton.jit
def owns_any(owners: tl.tensor, adapter: tl.tensor, n_start: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """Return whether `adapter` owns any of the columns that `shrink` computes from `n_start` on."""
    return tl.max((tl.load(owners + n_start + tl.arange(0, L.a_tile.block_n)) == adapter).to(tl.int32)) > 0


@triton.jit
def shrink(vector: tl.tensor, lora_a: tl.tensor, slot: tl.tensor, n_start: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """Return the product of a token and a block of gate_up's A, as float32 [1, N]."""
    A: tl.constexpr = L.a
    TILE: tl.constexpr = L.a_tile
    one = tl.zeros([1, 1, 1], tl.int32)
    qparams = (None, None, None, None, None)
    return tl.sum(gemv(vector + one, lora_a, qparams, slot + one, one == 0, n_start, A, TILE), 2)


@triton.jit
def _owned_blocks(
    owners: tl.tensor, adapter: tl.tensor, COLUMNS: tl.constexpr, BLOCK_RANK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the range of blocks of BLOCK_RANK columns that holds all of the adapter's. It may be empty.

    Loops over it count from 0, since Triton 3.9 does not vectorize the loads of a loop that starts at a computed value.
    """
    first, last = tl.full([32], COLUMNS, tl.int32), tl.full([32], 0, tl.int32)
    for start in tl.range(0, COLUMNS, 32, loop_unroll_factor=4):
        column = start + tl.arange(0, 32)
        owned = tl.load(owners + column) == adapter
        first, last = tl.minimum(first, tl.where(owned, column, COLUMNS)), tl.where(owned, column + BLOCK_RANK, last)
    return tl.min(first) // BLOCK_RANK, tl.max(last) // BLOCK_RANK


@triton.jit(do_not_specialize=["tokens"])
def _lora_activate(
    scratch: tl.tensor,
    lora_b: tl.tensor,
    owners: tl.tensor,
    scales: tl.tensor,
    down_a: tl.tensor,
    down_owners: tl.tensor,
    adapters: tl.tensor,
    ids: tl.tensor | None,
    out: tl.tensor,
    tokens: tl.tensor,
    P: tl.constexpr,
    DOWN_COLUMNS: tl.constexpr,
    L: tl.constexpr,
    PDL_WAIT: tl.constexpr,
) -> None:
    """Add the update to the pre-activation in `scratch`, activate it into out [T * K, I], and multiply by down's A.

    There is one program for each route and block of activations.
    """
    PDL_WAIT()
    BLOCK_N: tl.constexpr = L.block_n
    BLOCK_RANK: tl.constexpr = 16 * P.parts
    if ids is None:
        ids, _ = route_buffers(out, tokens * P.top_k, P.size_n)
    route, block = tl.program_id(0) // L.num_blocks, tl.program_id(0) % L.num_blocks
    slot, adapter = tl.load(ids + route), tl.load(adapters + route // P.top_k)
    first, end = _owned_blocks(owners, adapter, P.adapter_columns, BLOCK_RANK)
    down_first, down_end = _owned_blocks(down_owners, adapter, DOWN_COLUMNS, 16)
    if (slot >= 0) & (slot < P.experts):
        scratch += route * L.stride
        row, exists = weight_rows(block * BLOCK_N, BLOCK_N * P.parts, P)
        acc = tl.load(scratch + row, exists, 0.0)
        factors = lora_b + (slot.to(tl.int64) * (P.parts * P.size_n) + row[:, None]) * P.adapter_columns
        for index in range(end - first):
            column = (first + index) * BLOCK_RANK + tl.arange(0, BLOCK_RANK)[None, :]
            shrunk = tl.load(scratch + L.shrunk_start + column) * tl.load(scales + column)
            shrunk = tl.where(tl.load(owners + column) == adapter, shrunk, 0.0)
            acc += tl.sum(tl.load(factors + column, exists[:, None], 0.0).to(tl.float32) * shrunk, 1)
        # An unknown adapter id gives NaN, so that it is not mistaken for -1.
        acc = tl.where((first < end) | (adapter == -1), acc, float("nan"))
        k_offsets = block * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        is_inside = in_bounds(k_offsets, P.size_n, BLOCK_N)
        activated = activate(acc[None, :], P).to(out.dtype.element_ty)
        tl.store(out + route * P.size_n + k_offsets, activated, is_inside)

        inputs = tl.where(is_inside, activated.to(tl.float32), 0.0)
        for index in range(down_end - down_first):
            rank = (down_first + index) * 16 + tl.arange(0, 16)
            rows = down_a + (slot.to(tl.int64) * DOWN_COLUMNS + rank[:, None]) * P.size_n
            partial = tl.sum(tl.load(rows + k_offsets, is_inside, 0.0).to(tl.float32) * inputs, 1)
            tl.store(scratch + L.sums_start + block * DOWN_COLUMNS + rank, partial)


@triton.jit
def down_update(
    lora: tl.tuple,
    ids: tl.tensor,
    route_weights: tl.tensor,
    token: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    P: tl.constexpr,
    L: tl.constexpr,
) -> tl.tensor:
    """Return the update of a token's outputs `row`, weighted and summed over its routes, as float32 [N].

    `lora` is the scratch memory, then down's B, owners and scales, and the tokens' adapter ids.
    """
    BLOCK_ROUTES: tl.constexpr = L.block_routes
    BLOCK_SUMS: tl.constexpr = L.block_sums
    scratch, lora_b, owners, scales, adapters = lora
    pick = tl.arange(0, BLOCK_ROUTES)[:, None, None]
    route = token * P.top_k + pick
    slot, adapter = tl.load(ids + route, pick < P.top_k, -1), tl.load(adapters + token)
    valid, factor = output_factor(slot, tl.load(route_weights + route, pick < P.top_k, 0.0), P)
    factors = lora_b + (slot.to(tl.int64) * P.size_n + row[None, :, None]) * P.adapter_columns
    acc = tl.zeros([BLOCK_ROUTES, row.shape[0], 16], tl.float32)
    first, end = _owned_blocks(owners, adapter, P.adapter_columns, 16)
    for index in range(end - first):
        column = (first + index) * 16 + tl.arange(0, 16)[None, None, :]
        matrix = tl.load(factors + column, valid & exists[None, :, None], 0.0)
        sums = tl.zeros([BLOCK_ROUTES, BLOCK_SUMS, 16], tl.float32)
        for start in range(0, L.num_blocks, BLOCK_SUMS):
            block = start + tl.arange(0, BLOCK_SUMS)[None, :, None]
            offsets = route * L.stride + L.sums_start + block * P.adapter_columns + column
            sums += tl.load(scratch + offsets, valid & (block < L.num_blocks), 0.0)
        shrunk = tl.sum(sums, 1, keep_dims=True) * tl.load(scales + column)
        acc += matrix.to(tl.float32) * tl.where(valid & (tl.load(owners + column) == adapter), shrunk, 0.0)
    return tl.sum(tl.sum(acc * factor, 2), 0)


class DecodeLora:
    """The middle launch, and the operands that adapters add to the other two."""

    def __init__(self, gate_up: Projection, down: Projection, num_warps: int, platform: Platform) -> None:
        self.params = params = DecodeLoraParams.of(gate_up, down, num_warps)
        self.shrink_programs = gate_up.top_k * gate_up.adapter_columns // params.a_tile.block_n  # for each token
        self._top_k = gate_up.top_k
        self._launch = Launcher(_lora_activate, platform, gate_up, down.adapter_columns, params, num_warps=16)

    def operands(self, weights: Weights, batch: Batch) -> tuple[_Operands, _Operands]:
        """Return the arguments of the gate_up launch and of the down launch. Both start with new scratch memory."""
        x, _, adapters = batch
        scratch = x.new_empty(x.shape[0] * self._top_k * self.params.stride, dtype=torch.float32)
        return (
            (scratch, weights["gate_up_lora_a"], weights["gate_up_lora_owners"], adapters),
            (scratch, weights["down_lora_b"], weights["down_lora_owners"], weights["down_lora_scales"], adapters),
        )

    def activate(
        self, weights: Weights, batch: Batch, scratch: torch.Tensor | None, ids: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        """Launch `_lora_activate`. Without `ids`, the routes are in `route_buffers` of `out`."""
        tokens = batch.x.shape[0]
        self._launch(
            tokens * self._top_k * self.params.num_blocks, scratch,
            weights["gate_up_lora_b"], weights["gate_up_lora_owners"], weights["gate_up_lora_scales"],
            weights["down_lora_a"], weights["down_lora_owners"], batch.adapters, ids, out, tokens,
        )  # fmt: skip
