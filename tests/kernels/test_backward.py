"""The backward kernels in the interpreter. On a GPU, the whole conformance kit runs too."""

import pytest

import moe_backends as mb
from moe_backends.testing import gradients
from moe_backends.testing.subject import Subject
from tests.support.cases import ACTIVATIONS, QUANTIZATIONS

ON_INPUT = {"expert_bias": True, "router": mb.RouterConfig(weight_on_input=True)}


@pytest.fixture
def subject(kernels):
    return Subject(kernels.backend, kernels.device)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_every_activation(subject, activation):
    gradients.gradients(subject, mb.MoEConfig(24, 40, 3, 2, activation=activation), [9])


@pytest.mark.parametrize("quantization", QUANTIZATIONS, ids=str)
def test_every_format(subject, quantization):
    gradients.gradients(
        subject, mb.MoEConfig(96, 32, 2, 1, router=mb.RouterConfig("sigmoid", False), quantization=quantization), [9]
    )


@pytest.mark.parametrize("options", [{"expert_bias": True}, ON_INPUT], ids=["bias", "on input"])
def test_odd_routes(subject, options):
    gradients.odd_gradients(subject, mb.MoEConfig(19, 13, 4, 2, **options))


@pytest.mark.parametrize(
    "options", [ON_INPUT, {"quantization": "w4a16"}, {**ON_INPUT, "quantization": "fp8-block"}], ids=str
)
def test_adapters(subject, options):
    gradients.adapter_gradients(subject, mb.MoEConfig(32, 32, 3, 2, **options), [9])


def test_interleaved_and_transposed_weights(subject):
    gradients.borrowed_gradients(subject, mb.MoEConfig(32, 16, 3, 2), interleaved=True, tokens=9)


def test_several_tiles_for_each_expert(subject):
    gradients.gradients(subject, mb.MoEConfig(144, 16, 1, 1, router=mb.RouterConfig("sigmoid", False)), [130])


def test_amds_tiles(rocm):
    gradients.adapter_gradients(Subject(**vars(rocm("gfx90a"))), mb.MoEConfig(32, 32, 3, 2, quantization="w4a16"), [9])
