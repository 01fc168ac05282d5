"""The native kernel for the gradients of the weights."""

import functools
from dataclasses import dataclass

import torch

from moe_backends.kernels.backward.wgrad import WgradShape
from moe_backends.kernels.grouped.sort import Schedule
from moe_backends.kernels.launch.launcher import ceil_div
from moe_backends_cuda.hopper.cache import cubin
from moe_backends_cuda.hopper.driver import Kernel, tensor_map
from moe_backends_cuda.hopper.header import header
from moe_backends_cuda.hopper.plan import LINE
from moe_backends_cuda.hopper.toolchain import find_toolchain

_BLOCK_M, _BLOCK_N, _BLOCK_K, _THREADS, _NUM_STAGES = 128, 256, 32, 384, 6
_SHARED_BYTES = _NUM_STAGES * (2 * _BLOCK_K * (_BLOCK_M + _BLOCK_N) + 16) + 2 * _BLOCK_M * _BLOCK_N


@dataclass(frozen=True)
class WgradPlan:
    """One instantiation of the kernel, whose M always runs along the gathered operand."""

    shape: WgradShape

    @property
    def sizes(self) -> tuple[int, int]:
        """Return the widths of the gathered and of the sorted operand."""
        shape = self.shape
        return (shape.size_m, shape.size_n) if shape.gathers_left else (shape.size_n, shape.size_m)

    @property
    def is_supported(self) -> bool:
        shape, (size_m, size_n) = self.shape, self.sizes
        return (
            shape.dtype.itemsize == 2 and shape.gathers_left != shape.gathers_right and size_m % 32 == size_n % 32 == 0
        )

    @property
    def jobs(self) -> int:
        return self.shape.experts * ceil_div(self.sizes[0], _BLOCK_M) * ceil_div(self.sizes[1], _BLOCK_N)

    @property
    def is_faster(self) -> bool:
        """Return whether it beats Triton, whose smaller tiles waste less on a narrow operand and fill more SMs."""
        return self.is_supported and min(self.sizes) >= _BLOCK_M and self.jobs >= 100

    @property
    def header(self) -> str:
        """Return the text of `plan.h`."""
        shape, (size_m, size_n) = self.shape, self.sizes
        constants = {"EXPERTS": shape.experts, "TOP_K": shape.top_k, "SIZE_M": size_m, "SIZE_N": size_n}
        constants |= {"NUM_STAGES": _NUM_STAGES, "SHARED_BYTES": _SHARED_BYTES, "TRANSPOSED": shape.gathers_right}
        return header("wgrad.cu", {"Value": shape.dtype}, constants)


@functools.cache
def _load(plan: WgradPlan, device: int) -> Kernel:
    return Kernel(cubin(find_toolchain(), plan.header), b"grouped_wgrad", _THREADS, _SHARED_BYTES)


class HopperWgrad:
    """Implements `kernels.backward.wgrad.Wgrad`."""

    def __init__(self, plan: WgradPlan) -> None:
        self._shape, self._kernel = plan.shape, _load(plan, torch.cuda.current_device())
        self._blocks = min(plan.jobs, self._kernel.multiprocessors)

    def __call__(self, left: torch.Tensor, right: torch.Tensor, schedule: Schedule) -> torch.Tensor:
        shape, (tokens, rows) = self._shape, (left, right) if self._shape.gathers_left else (right, left)
        assert schedule.offsets is not None
        if tokens.data_ptr() % 16:
            tokens = tokens.clone()
        out, line = left.new_empty((shape.experts, shape.size_m, shape.size_n)), shape.size_n * left.itemsize
        out_map = tensor_map(
            out.data_ptr(), (line, shape.size_m, shape.experts), (line, shape.size_m * line), (LINE, 64, 1)
        )
        words = tokens.data_ptr(), schedule.sorted_token_ids.data_ptr(), schedule.offsets.data_ptr(), rows.shape[0]
        self._kernel(self._blocks, self._sorted_map(rows) + out_map, words)
        return out

    @staticmethod
    def _sorted_map(rows: torch.Tensor) -> bytes:
        """Return a TMA descriptor that reads zeros from any chosen row on.

        A row's address has three terms: (2^30 - n) rows, `end` rows, and 2^30 times a stride that cancels the first
        2^30 rows modulo 2^64. That is the row n before `end`, and the first coordinate leaves its bounds at `end`.
        Moving the base address back would be simpler, but a load that is out of bounds faults if the base is unmapped.
        """
        line = rows.shape[1] * rows.itemsize
        sizes, strides = (line, 2**30, 2**31 - 1, 2**30 + 1), (line, line, 2**34 - line)
        return tensor_map(rows.data_ptr(), sizes, strides, (LINE, _BLOCK_K, 1, 1))
