import pytest
import torch

from moe_backends import reference

pytest.importorskip("triton")
from moe_backends.kernels.logits import RouterLinear

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.mark.parametrize(
    ("dtype", "weight_dtype", "exact_rows"),
    [(BF16, BF16, 0), (FP16, FP16, 0), (BF16, FP32, 0), (BF16, FP32, 20), (BF16, FP32, 37), (BF16, FP16, 0)],
)
@pytest.mark.parametrize(
    ("tokens", "hidden"), [(3, 75), (17, 264), (40, 1160), pytest.param(9000, 7168, marks=pytest.mark.gpu)]
)
def test_logits_have_the_accuracy_of_float32(kernels, monkeypatch, dtype, weight_dtype, exact_rows, tokens, hidden):
    """The first `exact_rows` of the weight fit in bfloat16, so their tiles skip the smaller terms."""
    monkeypatch.setattr("moe_backends.kernels.logits._MIN_ROUNDED_LOGITS", 1000)
    x, weight = kernels.randn(tokens, hidden, dtype=dtype), kernels.randn(37, hidden, dtype=weight_dtype)
    weight[:exact_rows], bias = weight[:exact_rows].bfloat16(), kernels.randn(37, dtype=weight_dtype)
    logits = RouterLinear(kernels.backend.platform(kernels.device))(x, weight, bias)
    assert logits.dtype == FP32
    assert reference.relative_error(logits, x.double() @ weight.double().T + bias) <= 1e-5


@pytest.mark.parametrize("dtype", [FP16, FP32])
def test_a_product_that_tensor_cores_would_round_is_left_to_torch(kernels, dtype):
    linear, weight = RouterLinear(kernels.backend.platform(kernels.device)), kernels.randn(64, 1024)
    x = kernels.randn(17, 1024, dtype=dtype)
    assert linear(x, weight, None) is None
    assert reference.relative_error(linear(x[:1], weight, None), x[:1].double() @ weight.double().T) <= 1e-6


@pytest.mark.parametrize("tokens", [17, 40])
def test_one_inexact_weight_is_noticed_in_any_split(kernels, monkeypatch, tokens):
    monkeypatch.setattr("moe_backends.kernels.logits._MIN_ROUNDED_LOGITS", 2000)
    linear, x = RouterLinear(kernels.backend.platform(kernels.device)), kernels.randn(tokens, 200, dtype=BF16)
    for row, column in [(0, 0), (69, 199), (33, 130)]:
        weight = torch.zeros(70, 200, device=kernels.device)
        weight[row, column] = 1 + 2**-9 + 2**-20
        assert reference.relative_error(linear(x, weight, None), x.double() @ weight.double().T) <= 2e-7
