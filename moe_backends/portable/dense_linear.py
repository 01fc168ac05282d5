"""A linear layer on one expert's dense weights. On a CPU, the compute dtype depends on the number of rows."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F

from moe_backends.base.modes import needs_gradients

# Without half-precision instructions, upcasting an expert to float32 costs about as much as multiplying this many
# rows by it, and makes each further row several times cheaper.
_UPCAST_MIN_ROWS = 6
_UPCAST_BUFFER_ELEMENTS = 2**20


class DenseLinear:
    """`F.linear` for the experts of one call. The result may be float32.

    Weights are upcast piece by piece into one reused buffer, which stays in cache. Allocating a float32 copy of each
    expert would cost more in page faults than the matmul itself.
    """

    def __init__(self) -> None:
        self._buffer: torch.Tensor | None = None

    def __call__(self, rows: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        count, is_float32 = rows.shape[0], rows.dtype == torch.float32
        upcast = not is_float32 and count >= _UPCAST_MIN_ROWS and not cpu_has_native_gemm(rows.dtype)
        if not rows.is_cpu or count == 1 or not (is_float32 or upcast):
            return F.linear(rows, matrix, bias)
        # On AMD processors MKL is up to four times faster with the weights as the left operand, and with the right
        # operand padded to a multiple of 8 columns.
        columns = F.pad(rows, (0, 0, 0, -count % 8 if count > 4 else 0)).float().T
        if is_float32 or needs_gradients(rows, matrix):
            product = matrix.float() @ columns
        else:
            product = self._upcast_matmul(matrix, columns)
        return product.T[:count] if bias is None else product.T[:count] + bias

    def _upcast_matmul(self, matrix: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
        step = max(1, _UPCAST_BUFFER_ELEMENTS // matrix.shape[1])
        product = columns.new_empty(matrix.shape[0], columns.shape[1])
        for piece, out in zip(matrix.split(step), product.split(step), strict=True):
            if self._buffer is None or self._buffer.numel() < piece.numel():
                self._buffer = columns.new_empty(piece.numel())
            wide = self._buffer[: piece.numel()]
            wide = wide.view(piece.shape) if piece.stride(1) == 1 else wide.view(piece.T.shape).T
            torch.mm(wide.copy_(piece), columns, out=out)
        return product


def select_gemv(dtype: torch.dtype) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    """Return the fastest matrix-vector product for `dtype` on this CPU."""
    if dtype != torch.float32 and cpu_has_native_gemm(dtype):
        return lambda matrix, vector: F.linear(vector, matrix)
    return torch.mv


@functools.cache
def cpu_has_native_gemm(dtype: torch.dtype) -> bool:
    """Return whether this CPU has matmul instructions for the half-precision `dtype`, and torch uses them."""
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.float16:
        return torch.ops.mkldnn._is_mkldnn_fp16_supported()
    # oneDNN claims bf16 on any AVX-512 CPU, and emulates it on those that lack the instructions.
    emulated = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    return torch.ops.mkldnn._is_mkldnn_bf16_supported() and not emulated
