"""Rows times one expert's matrix. On a CPU the compute dtype follows the number of rows."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F

from moe_backends.base.modes import needs_gradients

# Without half-precision instructions, widening an expert to float32 costs about as much as multiplying this
# many rows by it, and makes each further row several times cheaper.
_WIDEN_FROM_ROWS = 6
_WIDENED_ELEMENTS = 2**20


class Products:
    """`F.linear`, for the experts of one call. The result may be float32.

    Weights are widened piece by piece into one buffer, which stays in cache. A new float32 copy of each expert
    would cost more in page faults than the product itself.
    """

    def __init__(self) -> None:
        self._buffer: torch.Tensor | None = None

    def __call__(self, rows: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        count, is_float32 = rows.shape[0], rows.dtype == torch.float32
        widen = not is_float32 and count >= _WIDEN_FROM_ROWS and not cpu_multiplies(rows.dtype)
        if not rows.is_cpu or count == 1 or not (is_float32 or widen):
            return F.linear(rows, matrix, bias)
        # On AMD processors MKL is up to four times faster with the weights on the left, and with whole vectors
        # of 8 on the right.
        columns = F.pad(rows, (0, 0, 0, -count % 8 if count > 4 else 0)).float().T
        if is_float32 or needs_gradients(rows, matrix):
            product = matrix.float() @ columns
        else:
            product = self._widened_product(matrix, columns)
        return product.T[:count] if bias is None else product.T[:count] + bias

    def _widened_product(self, matrix: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
        step = max(1, _WIDENED_ELEMENTS // matrix.shape[1])
        product = columns.new_empty(matrix.shape[0], columns.shape[1])
        for piece, out in zip(matrix.split(step), product.split(step), strict=True):
            if self._buffer is None or self._buffer.numel() < piece.numel():
                self._buffer = columns.new_empty(piece.numel())
            wide = self._buffer[: piece.numel()]
            wide = wide.view(piece.shape) if piece.stride(1) == 1 else wide.view(piece.T.shape).T
            torch.mm(wide.copy_(piece), columns, out=out)
        return product


def matrix_vector(dtype: torch.dtype) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    """The quickest product of a matrix and one vector on this CPU."""
    if dtype != torch.float32 and cpu_multiplies(dtype):
        return lambda matrix, vector: F.linear(vector, matrix)
    return torch.mv


@functools.cache
def cpu_multiplies(dtype: torch.dtype) -> bool:
    """Whether this CPU has matrix instructions for a half-precision `dtype`, and torch uses them."""
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.float16:
        return torch.ops.mkldnn._is_mkldnn_fp16_supported()
    # oneDNN claims bf16 on any AVX-512 CPU, and emulates it on those that lack the instructions.
    emulated = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    return torch.ops.mkldnn._is_mkldnn_bf16_supported() and not emulated
