"""The grouped GEMM of both projections, with the gather, the activation and the scatter fused in."""

from typing import Protocol, runtime_checkable

import torch
import triton
import triton.language as tl

from moe_backends.backend import Weights
from moe_backends.kernels.grouped import mainloop
from moe_backends.kernels.grouped.lora import LoraOperands, lora_expand
from moe_backends.kernels.grouped.sort import Schedule
from moe_backends.kernels.launch.launcher import Launcher, ceil_div
from moe_backends.kernels.launch.platform import Platform
from moe_backends.kernels.launch.tiles import GemmConfig
from moe_backends.kernels.projection import Projection, activate, in_bounds, load_bias, weight_rows
from moe_backends.kernels.quant.activations import Activations, ActQuantKernel, InputPrep, store_prepared


@triton.jit
def _epilogue(
    acc: tl.tensor,
    row_scales: tl.tensor | None,
    factors: tl.tensor | None,
    bias: tl.tensor | None,
    lora: tl.tuple,
    preactivation: tl.tensor | None,
    matrix: tl.tuple,
    P: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Return an accumulator as [M, outputs] in the layer's dtype: scales, LoRA, route weight, bias, then activation."""
    BLOCK_N: tl.constexpr = TILE.block_n
    _weight, _qparams, expert, n_start = matrix
    acc = mainloop.finish(acc, row_scales, matrix, P, TILE)
    if P.adapter_columns > 0:
        acc = lora_expand(acc, lora, matrix, P, TILE)
    if factors is not None:
        acc *= factors[:, None]
    if bias is not None:
        row, exists = weight_rows(n_start, BLOCK_N, P, 2 if TILE.paired_n else 1)
        acc += load_bias(bias, expert, row, exists, P)[None, :]
    if preactivation is not None:
        row, exists = weight_rows(n_start, BLOCK_N, P, 2 if TILE.paired_n else 1)
        pointers = preactivation + lora[2][:, None].to(tl.int64) * (P.parts * P.size_n) + row[None, :]
        tl.store(pointers, acc.to(P.tl_dtype), lora[3][:, None] & exists[None, :])
    return (activate(acc, P) if P.activates else acc).to(P.tl_dtype)


@triton.jit
def _compute_tile(
    pointers: tl.tuple,
    expert: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    n_start: tl.tensor,
    BLOCK_M: tl.constexpr,
    P: tl.constexpr,
    TILE: tl.constexpr,
    PREP: tl.constexpr,
) -> None:
    """Compute and store one tile: up to BLOCK_M sorted rows in [start, end), for the outputs from `n_start` on."""
    inputs, weight, bias, qparams, shrunk, lora_b, route_weights, outputs, sorted_token_ids = pointers
    a, a_scales, a_desc = inputs
    out, out_scales, preactivation = outputs
    OUTPUTS: tl.constexpr = TILE.block_n // P.parts
    position = start + tl.arange(0, BLOCK_M)
    valid = position < end
    route = tl.load(sorted_token_ids + position, valid, 0)
    if P.activation is not None:  # gate_up gathers tokens and writes sorted rows
        a_row, out_row = position if P.quantizes_by_route else route // P.top_k, position
    else:  # down reads sorted rows and scatters them by route
        a_row, out_row = position, route
    STORED_K: tl.constexpr = P.size_k // P.act_pack_factor
    STORED_BLOCK_K: tl.constexpr = TILE.block_k // P.act_pack_factor
    a_rows = a + a_row[:, None].to(tl.int64) * STORED_K

    row_scales = None
    if a_scales is not None:
        row_scales = a_scales + tl.where(valid, a_row, 0).to(tl.int64) * P.act_quant.num_groups
    matrix, next_matrix = (weight, qparams, expert, n_start), (weight, qparams, expert, n_start + OUTPUTS)
    acc, next_acc = mainloop.init(BLOCK_M, P, TILE), mainloop.init(BLOCK_M, P, TILE)
    for k in range(0, P.size_k, TILE.block_k):
        if TILE.use_tma_a and TILE.block_m == BLOCK_M:
            rows = a_desc.load([start, k])  # rows past `end` may hold anything, and are not stored
        else:
            k_offsets = k // P.act_pack_factor + tl.arange(0, STORED_BLOCK_K)[None, :]
            rows = tl.load(a_rows + k_offsets, valid[:, None] & in_bounds(k_offsets, STORED_K, STORED_BLOCK_K), 0.0)
        acc = mainloop.step(acc, rows, row_scales, matrix, k, P, TILE)
        if TILE.paired_n:
            next_acc = mainloop.step(next_acc, rows, row_scales, next_matrix, k, P, TILE)

    factors = None
    if route_weights is not None:
        factors = tl.load(route_weights + route, valid, 0.0)
    lora = (shrunk, lora_b, position, valid)
    result = _epilogue(acc, row_scales, factors, bias, lora, preactivation, matrix, P, TILE)
    if TILE.paired_n:
        both = tl.join(
            result, _epilogue(next_acc, row_scales, factors, bias, lora, preactivation, next_matrix, P, TILE)
        )
        result = tl.reshape(tl.permute(both, 0, 2, 1), [BLOCK_M, 2 * OUTPUTS])
    if PREP is None:
        column = n_start + tl.arange(0, result.shape[1])[None, :]
        mask = valid[:, None] & in_bounds(column, P.size_n, result.shape[1])
        tl.store(out + out_row[:, None].to(tl.int64) * P.size_n + column, result, mask)
    else:
        store_prepared(result, out, out_scales, out_row[:, None], valid[:, None], n_start, PREP)


@triton.jit
def _grouped_gemm(
    a: tl.tensor,
    a_scales: tl.tensor | None,
    a_desc: tl.tensor | None,
    weight: tl.tensor,
    bias: tl.tensor | None,
    scale: tl.tensor | None,
    zero: tl.tensor | None,
    global_scale: tl.tensor | None,
    group_index: tl.tensor | None,
    input_scale: tl.tensor | None,
    shrunk: tl.tensor | None,
    lora_b: tl.tensor | None,
    route_weights: tl.tensor | None,
    out: tl.tensor,
    out_scales: tl.tensor | None,
    preactivation: tl.tensor | None,
    sorted_token_ids: tl.tensor,
    tiles: tl.tensor,
    P: tl.constexpr,
    TILE: tl.constexpr,
    PREP: tl.constexpr,
    GRID_N: tl.constexpr,
    PDL_WAIT: tl.constexpr,
) -> None:
    """Multiply each row of `a` [rows, size_k] by its expert's weights, into `out` [routes, size_n].

    The grid has GRID_N programs for each entry of `Schedule.tiles`. It is sized for the worst-case routing, which
    avoids a host sync on the counts. A program whose entry is unused exits at once. PREP is the next GEMM's
    `InputPrep`, if the epilogue applies it.
    """
    PDL_WAIT()
    entry = tiles + tl.program_id(0) // GRID_N * 4
    expert, first_tile, start, end = (tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3))
    if end > 0:
        band_tiles = (end - start + (TILE.block_m - 1)) // TILE.block_m
        in_band = tl.program_id(0) - first_tile * GRID_N
        start += in_band % band_tiles * TILE.block_m
        n_start = in_band // band_tiles * (TILE.total_n // P.parts)
        qparams = (scale, zero, global_scale, group_index, input_scale)
        inputs, outputs = (a, a_scales, a_desc), (out, out_scales, preactivation)
        pointers = (inputs, weight, bias, qparams, shrunk, lora_b, route_weights, outputs, sorted_token_ids)
        if TILE.halve_m and end - start <= TILE.block_m // 2:
            _compute_tile(pointers, expert, start, end, n_start, TILE.block_m // 2, P, TILE, PREP)
        else:
            _compute_tile(pointers, expert, start, end, n_start, TILE.block_m, P, TILE, PREP)


class Gemm(Protocol):
    """A grouped GEMM for one projection and one tile config."""

    def __call__(
        self,
        rows: Activations,
        weights: Weights,
        schedule: Schedule,
        lora: LoraOperands,
        route_weights: torch.Tensor | None = None,
        preactivation: torch.Tensor | None = None,
        unprepared: torch.Tensor | None = None,
    ) -> Activations:
        """Return the projection's output, prepared as the next GEMM's input.

        `route_weights` scale the input rows. `preactivation` is written if the projection `keeps_preactivation`.
        `unprepared` receives the output as it is. It is given exactly if the projection `activates` and has adapters.
        """


@runtime_checkable
class GemmProvider(Protocol):
    """Optional: a `Platform` that has a GEMM kernel of its own."""

    def native_gemm(self, projection: Projection, tile: GemmConfig, input_prep: InputPrep | None) -> Gemm | None:
        """Return the vendor's kernel for this tile, or None to use `GroupedGemm`.

        Raise `TileUnavailableError` if the kernel cannot be built.
        """


def build_gemm(projection: Projection, tile: GemmConfig, input_prep: InputPrep | None, platform: Platform) -> Gemm:
    """Return the platform's native GEMM for this tile if it has one, and the Triton GEMM otherwise."""
    native = platform.native_gemm(projection, tile, input_prep) if isinstance(platform, GemmProvider) else None
    return native or GroupedGemm(projection, tile, input_prep, platform)


class GroupedGemm:
    """Implements `Gemm` in Triton.

    `input_prep` is that of the next GEMM. The epilogue applies it if a tile holds whole scale groups and there are no
    adapters, and a separate kernel does otherwise.
    """

    def __init__(
        self, projection: Projection, tile: GemmConfig, input_prep: InputPrep | None, platform: Platform
    ) -> None:
        self._projection, self._tile, self._platform = projection, tile, platform
        outputs = tile.total_n // projection.parts
        self._grid_n = ceil_div(projection.size_n, outputs)
        can_fuse = input_prep and input_prep.min_block_k <= outputs and not projection.adapter_columns
        self._fused_prep = input_prep if can_fuse else None
        self._separate_prep = ActQuantKernel(input_prep, platform) if input_prep and not self._fused_prep else None
        registers = _register_limit(projection) if platform.spills_early else None
        options = platform.register_limit(registers) if registers else {}
        self._launch = Launcher(
            _grouped_gemm, platform, projection, tile, self._fused_prep, self._grid_n,
            num_warps=tile.num_warps, num_stages=tile.num_stages, **options,
        )  # fmt: skip

    def __call__(
        self,
        rows: Activations,
        weights: Weights,
        schedule: Schedule,
        lora: LoraOperands,
        route_weights: torch.Tensor | None = None,
        preactivation: torch.Tensor | None = None,
        unprepared: torch.Tensor | None = None,
    ) -> Activations:
        projection, tile, a = self._projection, self._tile, rows[0]
        weight = self._operand(weights["down" if projection.activation is None else "gate_up"])
        a_desc = self._platform.make_tensor_descriptor(a, [tile.block_m, tile.block_k]) if tile.use_tma_a else None
        routes = schedule.sorted_token_ids.shape[0]
        if self._fused_prep:
            out = self._fused_prep.allocate(a, routes, projection.dtype)
        elif unprepared is not None:
            out = unprepared, None
        else:
            out = a.new_empty((routes, projection.size_n), dtype=projection.dtype), None
        programs, tensors = schedule.tiles.shape[0] * self._grid_n, projection.tensors(weights)
        self._launch(
            programs, *rows, a_desc, weight, *tensors, *lora, route_weights, *out, preactivation, *schedule[:2]
        )
        return self._separate_prep(out[0]) if self._separate_prep else out

    def _operand(self, weight: torch.Tensor) -> object:
        projection, tile, weight_quant = self._projection, self._tile, self._projection.weight_quant
        block_k = tile.block_k
        if weight_quant and weight_quant.permutation:
            weight, block_k = weight.view(torch.int32), block_k // weight_quant.per_word
        elif weight_quant and weight_quant.operand and weight_quant.element == "e4m3":
            weight = weight.view(weight_quant.operand)
        if not tile.use_tma:
            return weight
        if projection.is_n_major:
            return self._platform.make_tensor_descriptor(weight.mT, [1, block_k, tile.block_n])
        # Viewing the weights as [experts * parts, size_n, size_k] lets one load fetch both gate and up.
        parts = weight.view(-1, projection.size_n, weight.shape[2])
        return self._platform.make_tensor_descriptor(
            parts, [projection.parts, tile.block_n // projection.parts, block_k]
        )


def _register_limit(projection: Projection) -> int | None:
    """Return a limit for the variants that would spill without one. Some of the others would spill with one."""
    if projection.adapter_columns:
        return 255 if projection.unpacks_weights else None
    return 192 if projection.dtype == torch.float32 and projection.keeps_preactivation else None
