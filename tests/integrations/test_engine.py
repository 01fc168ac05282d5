"""The engine-neutral half of a plugin, which needs no engine installed."""

import dataclasses

import pytest
import torch

import moe_backends as mb
from moe_backends.base.layer_ranges import format_layer_ranges
from moe_backends.config import MAX_EXPERTS, MAX_TOP_K
from moe_backends.integrations.engine import EngineLayer, StoredFormat, Unsupported, runner_for_layer
from moe_backends.specs import ExpertsSpec

SILU, FLOAT = mb.Activation("silu"), torch.float32
LAYER = EngineLayer(256, 128, 4, 16, 2, FLOAT, FLOAT, SILU, interleaved=False, has_bias=False, device="cpu")
FP8 = StoredFormat(mb.Quantization("fp8-block"), {}, biases="never")


def test_the_spec_describes_this_ranks_experts():
    want = ExpertsSpec(256, 128, 4, 2, FLOAT, SILU, quantization=FP8.quantization, local_route_fraction=0.25)
    assert runner_for_layer(LAYER, FP8).spec == want


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"params_dtype": torch.float16}, "float32 inputs and torch.float16 parameters"),
        ({"dtype": torch.float64, "params_dtype": torch.float64}, "float64 inputs"),
        ({"num_local_experts": 0}, "0 local experts"),
        ({"num_local_experts": MAX_EXPERTS + 1}, f"{MAX_EXPERTS + 1} local experts"),
        ({"top_k": MAX_TOP_K + 1}, f"top-{MAX_TOP_K + 1}"),
        ({"has_bias": True}, "has biases"),
        ({"interleaved": True}, "interleaved"),
        ({"intermediate_size": 192}, "192 x 256 shard does not divide into groups of 128"),
        ({"hidden_size": 192}, "128 x 192 shard does not divide into groups of 128"),
    ],
)
def test_an_unsupported_layer_is_refused_with_the_reason(changes, reason):
    with pytest.raises(Unsupported, match=reason):
        runner_for_layer(dataclasses.replace(LAYER, **changes), FP8)


@pytest.mark.parametrize(("numbers", "want"), [("7", "7"), ("0 1", "{0-1}"), ("10 2 0 1 7 9", "{0-2,7,9-10}")])
def test_layer_ranges(numbers, want):
    assert format_layer_ranges(numbers.split()) == want
