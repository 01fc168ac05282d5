"""The kernel as one step of the grouped path."""

import functools

import torch

from moe_backends.backend import Weights
from moe_backends.kernels.grouped.lora import Update
from moe_backends.kernels.grouped.sort import Schedule
from moe_backends.kernels.launch.launcher import ceil_div
from moe_backends.kernels.launch.platform import Platform
from moe_backends.kernels.quant.activations import Rows, Stager
from moe_backends_cuda.hopper.cache import cubin
from moe_backends_cuda.hopper.driver import MAP_BYTES, Kernel, tensor_map
from moe_backends_cuda.hopper.plan import LINE, SHARE, Plan
from moe_backends_cuda.hopper.presorting import Presorter
from moe_backends_cuda.hopper.toolchain import find_toolchain

_NO_MAP = bytes(MAP_BYTES)


@functools.cache
def _load(plan: Plan, device: int) -> Kernel:
    return Kernel(cubin(find_toolchain(), plan.header), plan.threads, plan.shared_bytes)


class HopperGemm:
    """Implements `kernels.gemm.Gemm`."""

    def __init__(self, plan: Plan, platform: Platform) -> None:
        self._plan, self._projection = plan, (projection := plan.projection)
        self._name, self._gathers = "down" if projection.activation is None else "gate_up", plan.gathers
        self._presort = None
        if projection.activation is not None and not plan.gathers:
            groups = projection.inputs.groups if projection.inputs else 0
            self._presort = Presorter(projection.top_k, plan.tile.rows, projection.depth, groups, platform)
        self._fused = plan.staging if plan.stored != "plain" else None
        self._stage = Stager(plan.staging, platform) if plan.staging and not self._fused else None
        self._across, self._step_bytes = ceil_div(plan.projection.width, plan.outputs), plan.weight_bytes
        self._dtypes = *plan.dtypes, None, projection.dtype
        self._kernel = _load(plan, torch.cuda.current_device())

    def __call__(
        self,
        rows: Rows,
        weights: Weights,
        schedule: Schedule,
        update: Update,
        route_weights: torch.Tensor | None = None,
    ) -> Rows:
        projection, (shrunk, factors) = self._projection, update
        source, source_scales = self._presort(rows, schedule) if self._presort else rows
        if source.data_ptr() % 16:
            source = source.clone()
        routes, most_tiles = schedule.order.shape[0], schedule.tiles.shape[0]
        if self._fused:
            out = self._fused.allocate(source, routes, projection.dtype)
        else:
            out = source.new_empty((routes, projection.width), dtype=projection.dtype), None
        bias, scales, zeros, *_ = projection.tensors(weights)
        tensors = source, source_scales, bias, scales, zeros, route_weights, *out, *schedule
        self._check(weights[self._name], bias, scales, zeros, factors)
        product = self._describe(weights[self._name]) + (_NO_MAP if self._gathers else self._describe_rows(source))
        update_maps = 2 * _NO_MAP
        if shrunk is not None and factors is not None:
            update_maps = self._describe(factors) + self._describe_rows(shrunk)
        self._kernel(
            min(most_tiles * self._across, self._kernel.multiprocessors * self._plan.tile.resident),
            product + update_maps,
            [*(0 if tensor is None else tensor.data_ptr() for tensor in tensors), most_tiles],
        )
        return self._stage(out[0]) if self._stage else out

    def _check(self, *tensors: torch.Tensor | None) -> None:
        """The kernel is given bare addresses, so it would misread a tensor that had been replaced."""
        for tensor, dtype in zip(tensors, self._dtypes, strict=True):
            if tensor is None:
                continue
            if not tensor.is_cuda:
                raise ValueError(f"a tensor of {self._name} is not on the GPU; move the whole layer with .to()")
            if tensor.dtype != dtype and (dtype or tensor.itemsize != 1):
                raise ValueError(f"a tensor of {self._name} has become {tensor.dtype}; cast the whole layer with .to()")

    def _describe(self, matrix: torch.Tensor) -> bytes:
        """Contiguous [experts, parts * width, any] as [experts, parts, width, bytes], so one load gets gate and up."""
        projection, row = self._projection, matrix.shape[2] * matrix.itemsize
        parts, width = projection.parts, projection.width
        strides = (parts * row, row) if projection.interleaved else (row, width * row)
        sizes, box = (row, width, parts, projection.experts), (self._step_bytes, SHARE // parts, parts, 1)
        return tensor_map(matrix.data_ptr(), sizes, (*strides, parts * width * row), box)

    def _describe_rows(self, rows: torch.Tensor) -> bytes:
        row = rows.shape[1] * rows.itemsize
        return tensor_map(rows.data_ptr(), (row, rows.shape[0]), (row,), (LINE, self._plan.tile.box_rows))
