"""The native GEMM as a step of the forward or the backward pipeline."""

import functools

import torch

from moe_backends.backend import Weights
from moe_backends.kernels.backward.activation import DownGradients
from moe_backends.kernels.grouped.lora import LoraOperands
from moe_backends.kernels.grouped.sort import Schedule
from moe_backends.kernels.launch.launcher import ceil_div
from moe_backends.kernels.launch.platform import Platform
from moe_backends.kernels.quant.activations import Activations, ActQuantKernel
from moe_backends_cuda.hopper.cache import cubin
from moe_backends_cuda.hopper.driver import MAP_BYTES, Kernel, checked_addresses, tensor_map
from moe_backends_cuda.hopper.plan import CONSUMER_N, LINE, Plan
from moe_backends_cuda.hopper.presorting import Presorter
from moe_backends_cuda.hopper.toolchain import find_toolchain

_NO_MAP = bytes(MAP_BYTES)
_MIN_PROMOTED_K = 2048


@functools.cache
def _load(plan: Plan, device: int) -> Kernel:
    return Kernel(cubin(find_toolchain(), plan.header), b"grouped_gemm", plan.threads, plan.shared_bytes)


class HopperGemm:
    """Implements `kernels.grouped.gemm.Gemm`."""

    def __init__(self, plan: Plan, platform: Platform) -> None:
        self._plan, self._projection = plan, (projection := plan.projection)
        self._name, self._gathers = "down" if projection.activation is None else "gate_up", plan.gathers
        self._presort = None
        if projection.activation is not None and not plan.gathers:
            groups = projection.act_quant.num_groups if projection.act_quant else 0
            self._presort = Presorter(projection.top_k, plan.tile.block_m, projection.size_k, groups, platform)
        self._fused_prep = plan.input_prep if plan.stored in ("permuted", "e4m3") else None
        self._separate_prep = (
            ActQuantKernel(plan.input_prep, platform) if plan.input_prep and not self._fused_prep else None
        )
        self.grid_n, self._step_bytes = ceil_div(plan.projection.size_n, plan.outputs), plan.weight_bytes
        self._dtypes = *plan.dtypes, None, torch.float32, projection.dtype
        self._max_cached_bytes = platform.max_cached_bytes
        # Fetching 256 bytes also brings a row's next K step. Memory serves that faster, but L2 may evict it unread
        # if it is marked to go first. For short rows and for 4-bit weights, that costs more than it gains.
        is_promoted = projection.size_k >= _MIN_PROMOTED_K and plan.weight_bytes >= plan.tile.block_k
        self._l2_promotion = 256 if is_promoted else 128
        self._kernel = _load(plan, torch.cuda.current_device())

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
        projection, routes = self._projection, schedule.sorted_token_ids.shape[0]
        if self._fused_prep:
            out = self._fused_prep.allocate(rows[0], routes, projection.dtype)
        elif unprepared is not None:
            out = unprepared, None
        else:
            out = rows[0].new_empty((routes, projection.size_n), dtype=projection.dtype), None
        self.launch(rows, weights, schedule, lora, route_weights, (*out, unprepared, preactivation, None))
        return self._separate_prep(out[0]) if self._separate_prep else out

    def launch(
        self,
        rows: Activations,
        weights: Weights,
        schedule: Schedule,
        lora: LoraOperands,
        route_weights: torch.Tensor | None,
        outputs: tuple[torch.Tensor | None, ...],
    ) -> None:
        """`outputs` are the fields of the kernel's `Arguments` from `out` to `grad_preactivation`."""
        (shrunk, lora_b), matrix, max_tiles = lora, weights[self._name], schedule.tiles.shape[0]
        a, a_scales = self._presort(rows, schedule) if self._presort else rows
        if a.data_ptr() % 16:
            a = a.clone()
        bias, scales, zeros, global_scales, *_ = self._projection.tensors(weights)
        tensors = a, a_scales, bias, scales, zeros, global_scales, route_weights, *outputs, *schedule[:3]
        checked_addresses(self._name, (matrix, bias, scales, zeros, global_scales, lora_b), self._dtypes)
        # Evicting the weights first keeps the output in L2 for the combine. If it cannot fit, that only costs time.
        # Unmarked weights stay until they are read, so they are always fetched 256 bytes at a time.
        evicts_first = self._name == "gate_up" or outputs[0] is None or outputs[0].nbytes <= self._max_cached_bytes
        if self._projection.is_n_major:
            gemm_maps = self._n_major_map(matrix)
        else:
            gemm_maps = self._weight_map(matrix, self._l2_promotion if evicts_first else 256)
        gemm_maps += _NO_MAP if self._gathers else self._activation_map(a)
        lora_maps = 2 * _NO_MAP
        if shrunk is not None and lora_b is not None:
            lora_maps = self._weight_map(lora_b, 128) + self._activation_map(shrunk)
        self._kernel(
            min(max_tiles * self.grid_n, self._kernel.multiprocessors * self._plan.tile.blocks_per_sm),
            gemm_maps + lora_maps,
            [*(0 if tensor is None else tensor.data_ptr() for tensor in tensors), max_tiles, evicts_first],
        )

    def _weight_map(self, matrix: torch.Tensor, l2_promotion: int) -> bytes:
        """Return the TMA descriptor of contiguous weights [experts, parts * size_n, any].

        It views them as [experts, parts, size_n, bytes], so that one load fetches both gate and up.
        """
        projection, row = self._projection, matrix.shape[2] * matrix.itemsize
        parts, width = projection.parts, projection.size_n
        strides = (parts * row, row) if projection.interleaved else (row, width * row)
        sizes, box = (row, width, parts, projection.experts), (self._step_bytes, CONSUMER_N // parts, parts, 1)
        return tensor_map(matrix.data_ptr(), sizes, (*strides, parts * width * row), box, l2_promotion)

    def _n_major_map(self, matrix: torch.Tensor) -> bytes:
        """Return the TMA descriptor of weights [experts, size_n, size_k] whose transpose is contiguous."""
        (experts, size_n, size_k), box = matrix.shape, (LINE, self._plan.tile.block_k, 1)
        row = size_n * matrix.itemsize
        return tensor_map(matrix.data_ptr(), (row, size_k, experts), (row, size_k * row), box)

    def _activation_map(self, rows: torch.Tensor) -> bytes:
        row = rows.shape[1] * rows.itemsize
        return tensor_map(rows.data_ptr(), (row, rows.shape[0]), (row,), (LINE, self._plan.tile.box_rows))


class HopperDownBackward:
    """Implements `kernels.backward.activation.DownBackward` in one launch, and a sum over the tiles' dot products."""

    def __init__(self, plan: Plan, platform: Platform) -> None:
        self._gemm, self._size_n = HopperGemm(plan, platform), plan.projection.size_n

    def __call__(
        self,
        grad_y: torch.Tensor,
        weights: Weights,
        schedule: Schedule,
        lora: LoraOperands,
        route_weights: torch.Tensor | None,
        preactivation: torch.Tensor,
    ) -> DownGradients:
        routes = preactivation.shape[0]
        grad, activations = torch.empty_like(preactivation), preactivation.new_empty((routes, self._size_n))
        dots = grad.new_zeros((routes, self._gemm.grid_n), dtype=torch.float32)
        self._gemm.launch(
            (grad_y, None), weights, schedule, lora, route_weights, (activations, dots, None, preactivation, grad)
        )
        return DownGradients(grad, activations, dots.sum(1) if self._gemm.grid_n > 1 else dots.view(-1))
