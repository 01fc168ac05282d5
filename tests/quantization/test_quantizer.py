"""The element types, the canonical packing, and the quantization of weights and activations."""

import math

import pytest
import torch

import moe_backends as mb
from moe_backends import reference
from moe_backends.quantization.elements import ELEMENTS
from moe_backends.quantization.formats import FORMATS
from moe_backends.quantization.packing import Matrix, dequantize, layouts
from moe_backends.quantization.quantizer import fake_quantize_inputs, quantize
from tests.support.cases import QUANTIZATIONS

INPUT_QUANTS = list(dict.fromkeys(known.inputs for known in FORMATS.values() if known.inputs))
# The range of the relative error after quantizing normally distributed values.
ERRORS = {"int8": (0.003, 0.01), "e4m3": (0.02, 0.035), "int4": (0.07, 0.15), "e2m1": (0.08, 0.13)}


def round_trip(quantization, weight, parts=1):
    matrix = Matrix(parts, len(weight) // parts, weight.shape[1])
    packed = quantize(quantization, matrix, weight)
    assert {name: (tensor.shape, tensor.dtype) for name, tensor in packed.items()} == layouts(quantization, matrix)
    return dequantize(quantization, matrix, packed)


@pytest.mark.parametrize(
    ("element", "stored", "values"),
    [
        ("e4m3", [0x80, 0x38, 0x7E, 0x01], [0, 1, 448, 2**-9]),
        ("e2m1", [0x21, 0x43, 0x65, 0xF7], [0.5, 1, 1.5, 2, 3, 4, 6, -6]),
        ("int4", [0xF0, 0x98], [-8, 7, 0, 1]),
    ],
)
def test_what_the_bytes_mean(element, stored, values):
    decoded = ELEMENTS[element].decode(torch.tensor(stored, dtype=torch.uint8))
    assert decoded.tolist() == values
    assert ELEMENTS[element].encode(decoded).tolist() == stored


def test_ties_go_to_even_and_large_values_saturate():
    values = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 100, -math.inf])
    assert ELEMENTS["e2m1"].round(values).tolist() == [0, 1, 1, 2, 2, 4, 4, 6, -6]
    assert ELEMENTS["e4m3"].round(torch.tensor([17.0, 19, 470, 1e9])).tolist() == [16, 20, 448, 448]


@pytest.mark.parametrize("quantization", QUANTIZATIONS, ids=lambda q: q.name)
@pytest.mark.parametrize(("width", "depth"), [(128, 256), (130, 193)])
def test_each_part_keeps_its_own_scale(quantization, width, depth):
    weight = torch.randn(2, width, depth) * torch.tensor([100, 0.01])[:, None, None]
    low, high = ERRORS[quantization.format.weights.element]
    for got, want in zip(round_trip(quantization, weight.flatten(0, 1), 2).chunk(2), weight, strict=True):
        assert low < reference.relative_error(got, want) < high


@pytest.mark.parametrize("quantization", QUANTIZATIONS, ids=lambda q: q.name)
@pytest.mark.parametrize("size", [0, 1e-44, 1e-37, 1e-34, 1e-9, 1e-4, 1e4])
def test_extreme_weights_stay_finite_and_near(quantization, size):
    weight = torch.randn(8, 70) * size
    got = round_trip(quantization, weight)
    assert (got - weight).abs().max() <= weight.abs().max()
    # Smaller weights need a scale that underflows, so they may lose precision or become zero.
    smallest = 1e-4 if quantization.scale_dtype == torch.float16 else 1e-34
    if size >= smallest:
        assert reference.relative_error(got / size, weight / size) < ERRORS[quantization.format.weights.element][1]


def test_zero_points_follow_a_skewed_group():
    weight = torch.rand(16, 128)
    plain, shifted = (round_trip(mb.Quantization("w4a16", zero_points=flag), weight) for flag in (False, True))
    assert reference.relative_error(shifted, weight) < 0.6 * reference.relative_error(plain, weight)


@pytest.mark.parametrize("args", INPUT_QUANTS, ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_inputs_are_quantized_exactly_as_the_reference_says(device, args, dtype):
    rows = (torch.randn(64, 200) * torch.logspace(-30, 30, 64)[:, None]).to(dtype).float()
    rows[0], rows[1, :150] = 0, 0
    assert torch.equal(fake_quantize_inputs(args, rows.to(device)).cpu(), reference.fake_quantize_inputs(args, rows))


@pytest.mark.parametrize("args", INPUT_QUANTS, ids=str)
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_non_finite_input_makes_only_its_own_row_nan(args, bad):
    rows = torch.ones(2, 64)
    rows[0, 3] = bad
    assert fake_quantize_inputs(args, rows).isnan().any(1).tolist() == [True, False]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("w3a16", {}, "quantization must be one of"),
        ("mxfp4", {"group_size": 64}, "'mxfp4' takes no group_size"),
        ("w4a16", {"group_size": 16}, "at least 32"),
        ("w4a16", {"group_size": 48}, "multiple of 32"),
        ("w4a16", {"group_size": "tensor"}, "group_size"),
        ("w8a8-fp8", {"group_size": 128}, "group_size must be one of"),
        ("w8a8-int8", {"zero_points": True}, "takes no zero_points"),
        ("w4a16", {"static_activations": True}, "these do: w8a8-fp8"),
        ("w4a16", {"scale_dtype": torch.int8}, "scale_dtype must be one of"),
    ],
)
def test_a_bad_option_is_named(name, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mb.Quantization(name, **options)


def test_default_options_are_normalized_to_the_name():
    config = mb.MoEConfig(8, 8, 2, 1, quantization=mb.Quantization("w4a16", group_size=128))
    assert config.quantization == "w4a16"


@pytest.mark.parametrize("name", FORMATS)
def test_quantizing_twice_changes_nothing(name):
    once = round_trip(mb.Quantization(name), torch.randn(64, 256))
    assert reference.relative_error(round_trip(mb.Quantization(name), once), once) < 1e-6
