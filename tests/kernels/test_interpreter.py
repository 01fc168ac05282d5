"""The patched interpreter treats bfloat16 as a GPU does. On a GPU, the same test checks the expected values."""

import pytest
import torch

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def _square_and_round(values, squared, rounded):
    index = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    narrow = tl.load(values + index).to(tl.bfloat16)
    tl.store(rounded + index, narrow)
    tl.store(squared + index, tl.dot(narrow, narrow))


def test_bfloat16_rounds_to_nearest_and_multiplies(kernels):
    values = kernels.randn(16, 16)
    squared, rounded = torch.empty_like(values), torch.empty_like(values, dtype=torch.bfloat16)
    _square_and_round[(1,)](values, squared, rounded)
    assert torch.equal(rounded, values.bfloat16())
    torch.testing.assert_close(squared.double(), rounded.double() @ rounded.double(), rtol=1e-5, atol=1e-5)
