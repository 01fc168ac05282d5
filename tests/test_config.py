import dataclasses
from types import SimpleNamespace

import pytest
import torch

import moe_backends as mb

SIZES = {"hidden_size": 16, "intermediate_size": 8, "num_logical_experts": 8, "top_k": 2}


def test_counts_are_derived_and_frozen():
    config = mb.MoEConfig(**SIZES, num_redundant_experts=3, num_zero_experts=2)
    assert (config.num_physical_experts, config.counts.num_router_columns) == (11, 10)
    for name in ("num_physical_experts", "top_k"):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(config, name, 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hidden_size": 0}, "hidden_size must be at least 1"),
        ({"intermediate_size": 8.0}, "intermediate_size must be an integer"),
        ({"num_logical_experts": True}, "num_logical_experts must be an integer"),
        ({"num_logical_experts": 4097}, "num_logical_experts must be at most 4096"),
        ({"num_logical_experts": 10**30}, "at most 4096"),
        ({"num_redundant_experts": 4089}, "num_redundant_experts must be at most 4096"),
        ({"num_zero_experts": 4089}, "num_zero_experts must be at most 4096"),
        ({"num_redundant_experts": -1}, "num_redundant_experts"),
        ({"num_logical_experts": 128, "top_k": 65}, "top_k must be at most 64"),
        ({"top_k": 9, "num_redundant_experts": 4}, "top_k=9 is more than the 8"),
        ({"shared_intermediate_size": -1}, "shared_intermediate_size"),
        ({"shared_expert_gate": True}, "needs a shared expert"),
        ({"activation": "swish"}, "activation must be one of 'silu'"),
        ({"activation": "swiglu_clamp_input"}, "needs a limit"),
        ({"expert_bias": "no"}, "expert_bias must be a bool"),
        ({"dtype": torch.int8}, "dtype must be one of"),
        ({"quantization": "w3a3"}, "quantization must be one of.*w3a3"),
        ({"router": "softmax"}, "router must be a RouterConfig"),
        ({"router": mb.RouterConfig(num_groups=3)}, "num_groups=3 does not divide"),
        ({"router": mb.RouterConfig(num_groups=4), "top_k": 3}, "top_groups=1 groups of 2"),
        ({"router": mb.RouterConfig(num_groups=8, top_groups=2)}, "two experts in a group"),
        ({"router": mb.RouterConfig(num_groups=2), "num_zero_experts": 2}, "num_zero_experts needs num_groups=1"),
        ({"router": mb.RouterConfig(force_balanced=True), "num_zero_experts": 2, "top_k": 9}, "force_balanced"),
    ],
)
def test_a_bad_value_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mb.MoEConfig(**{**SIZES, **options})


@pytest.mark.parametrize(
    "options",
    [
        {"scoring": "tanh"},
        {"group_score": "mean"},
        {"scale": 0},
        {"scale": float("nan")},
        {"scale": "2"},
        {"num_groups": 0},
        {"top_groups": 2},
        {"renormalize": 1},
        {"score_after_top_k": True, "num_groups": 2},
    ],
)
def test_a_bad_router_value_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        mb.RouterConfig(**options)


def test_an_activation_parameter_is_never_ignored():
    with pytest.raises(ValueError, match="'silu' takes no limit"):
        mb.Activation("silu", limit=7.0)
    assert mb.Activation("swiglu_oai") == mb.Activation("swiglu_oai", 7, 1.702)


@pytest.mark.parametrize(
    ("fields", "logical", "physical"),
    [
        ({"num_experts": 128}, 128, 128),
        ({"num_experts": 144, "num_logical_experts": 128}, 128, 144),
        ({"num_experts": 144, "num_logical_experts": None, "num_redundant_experts": 16}, 128, 144),
        ({"num_experts": 145, "global_redundant_expert_num": 16, "num_fused_shared_experts": 1}, 128, 144),
        ({"num_experts": 145, "num_logical_experts": 128, "num_fused_shared_experts": 1}, 128, 144),
        ({"num_logical_experts": 128, "num_redundant_experts": 16}, 128, 144),
    ],
)
def test_counts_from_an_engine(fields, logical, physical):
    for engine_config in (SimpleNamespace(**fields), fields):
        counts = mb.ExpertCounts.from_engine(engine_config)
        assert (counts.num_logical_experts, counts.num_physical_experts) == (logical, physical)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "tried num_logical_experts"),
        ({"num_experts": 4, "num_redundant_experts": 4}, "4 physical minus 4 redundant"),
        ({"num_experts": 4, "num_logical_experts": 8}, "4 physical minus 8 logical"),
    ],
)
def test_impossible_engine_counts(fields, message):
    with pytest.raises(ValueError, match=message):
        mb.ExpertCounts.from_engine(SimpleNamespace(**fields))
