"""The reference against values worked out from the formulas, since everything else is compared with it."""

import math

import pytest
import torch

import moe_backends as mb
from moe_backends import reference


def sigmoid(value):
    return 1 / (1 + math.exp(-value))


@pytest.mark.parametrize(
    ("activation", "want"),
    [
        (mb.Activation("silu"), 3 * sigmoid(3) * -4),
        (mb.Activation("gelu"), 1.5 * (1 + math.erf(3 / math.sqrt(2))) * -4),
        (mb.Activation("gelu_tanh"), 1.5 * (1 + math.tanh(math.sqrt(2 / math.pi) * (3 + 0.044715 * 27))) * -4),
        (mb.Activation("swiglu_clamp_input", limit=2), 2 * sigmoid(2) * -2),
        (mb.Activation("swiglu_clamp_output", limit=2), 2 * -2),
        (mb.Activation("swiglu_oai", limit=2), 2 * sigmoid(2 * 1.702) * (-2 + 1)),
    ],
)
def test_gate_of_3_and_up_of_minus_4(activation, want):
    assert reference.activate(activation, torch.tensor([[3.0, -4.0]]).double()).item() == pytest.approx(want, 1e-12)


def test_relu2_has_no_gate():
    assert reference.activate(mb.Activation("relu2"), torch.tensor([[3.0, -4.0]])).tolist() == [[9, 0]]


@pytest.mark.parametrize(
    ("options", "want"),
    [
        ({"renormalize": False}, [4 / 10, 3 / 10]),
        ({}, [4 / 7, 3 / 7]),
        ({"renormalize": False, "score_after_top_k": True}, [4 / 7, 3 / 7]),
        ({"scoring": "sigmoid", "renormalize": False, "scale": 2}, [2 * 4 / 5, 2 * 3 / 4]),
        ({"scoring": "sqrt_softplus", "renormalize": False}, [math.log(5) ** 0.5, math.log(4) ** 0.5]),
    ],
)
def test_weights(options, want):
    config = mb.MoEConfig(8, 8, 4, 2, router=mb.RouterConfig(**options))
    routes = reference.route(config, torch.tensor([[1.0, 4.0, 2.0, 3.0]]).double().log())
    assert routes.ids.tolist() == [[1, 3]]
    assert routes.weights[0].tolist() == pytest.approx(want)


def test_the_error_measure_fails_zeros_and_nan():
    want = 1e-6 * torch.randn(4, 8)
    assert reference.relative_error(torch.zeros(4, 8), want) == pytest.approx(1)
    assert not reference.relative_error(want * math.nan, want) <= 1
