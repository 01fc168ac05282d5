import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import moe_backends as mb
from moe_backends import reference
from tests.support.cases import assert_close
from tests.support.strategies import configs


def router(target, experts, top_k, bias=None, zero=0, **options):
    rule = mb.RouterConfig(selection_bias=bias is not None, **options)
    layer = mb.MoELayer(
        mb.MoEConfig(8, 8, experts, top_k, num_zero_experts=zero, router=rule), target.device, target.backend
    )
    if bias is not None:
        layer.load_weights(selection_bias=torch.as_tensor(bias))
    return layer


@settings(max_examples=40)
@given(config=configs(max_groups=9, max_per_group=12), tokens=st.integers(0, 40), seed=st.integers(0, 99))
def test_any_rule_matches_the_reference(target, config, tokens, seed):
    torch.manual_seed(seed)
    layer, weights = target.layer(config)
    logits = target.randn(tokens, config.counts.num_router_columns)
    got, want = layer.route(logits), reference.route(config, logits.double(), weights.get("selection_bias"))
    assert (got.ids.dtype, got.weights.dtype) == (torch.int64, torch.float32)
    assert got.ids.tolist() == want.ids.tolist()
    assert_close(got.weights, want.weights)


@given(config=configs(), seed=st.integers(0, 99))
def test_any_logits_give_distinct_ids_in_range(target, config, seed):
    torch.manual_seed(seed)
    layer, _ = target.layer(config)
    columns = config.counts.num_router_columns
    values = torch.tensor([math.nan, math.inf, -math.inf, 3e38, -3e38, 0.0, -0.0, 1.0, -200.0])
    picks = [torch.randint(first, len(values), (6, columns)) for first in (0, 2)]
    ids = layer.route(torch.cat([values[torch.cat(picks)], values[:, None].expand(-1, columns)]).to(target.device)).ids
    assert 0 <= ids.min() <= ids.max() < columns
    assert all(len(set(row)) == config.top_k for row in ids.tolist())


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "sqrt_softplus"])
def test_minus_infinity_masks_an_expert(target, scoring):
    routes = router(target, 5, 3, scoring=scoring).route(target.tensor([[-math.inf, 2, -math.inf, -math.inf, 2]]))
    assert routes.ids.tolist() == [[1, 4, 0]]
    assert routes.weights[0].tolist() == pytest.approx([0.5, 0.5, 0])


@pytest.mark.parametrize("scoring", ["sigmoid", "sqrt_softplus"])
def test_very_negative_logits_keep_their_ratios(target, scoring):
    layer, logits = router(target, 4, 2, scoring=scoring), target.tensor([[-30.0, -14.0, -15.0, -40.0]])
    assert_close(layer.route(logits).weights, reference.route(layer.config, logits.double()).weights)


@pytest.mark.parametrize("options", [{}, {"scoring": "sigmoid", "num_groups": 6, "top_groups": 2}])
def test_ties_go_to_the_lowest_ids(target, options):
    logits = torch.zeros(3, 384, device=target.device)
    logits[1, :4] = -0.0
    assert router(target, 384, 8, **options).route(logits).ids.tolist() == [list(range(8))] * 3


@pytest.mark.parametrize(
    ("bias", "group_score", "want"),
    [
        ([-1, -1.1, -2, -2.1], "top2", [0, 1]),  # a rejected group masked with 0 would beat these
        ([0.4, -0.4, 0.1, 0.1], "top2", [2, 3]),
        ([0.4, -0.4, 0.1, 0.1], "max", [0, 1]),
    ],
)
def test_groups(target, bias, group_score, want):
    layer = router(target, 4, 2, bias, scoring="sigmoid", num_groups=2, group_score=group_score)
    routes = layer.route(target.tensor([[0.0] * 4]))
    assert routes.ids.tolist() == [want]
    assert routes.weights.tolist() == [[0.5, 0.5]]


@pytest.mark.parametrize(("experts", "top_k", "groups"), [(6, 2, 1), (384, 8, 1), (4096, 64, 1), (4095, 7, 65)])
def test_expert_counts_up_to_the_limit(target, experts, top_k, groups):
    layer = router(target, experts, top_k, num_groups=groups, top_groups=min(groups, 3))
    logits = target.randn(3, experts)
    assert layer.route(logits).ids.tolist() == reference.route(layer.config, logits.double()).ids.tolist()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_logits_of_any_float_type_and_stride(target, dtype):
    layer, logits = router(target, 24, 4), target.randn(24, 10, dtype=dtype).T.reshape(2, 5, 24)
    got, want = layer.route(logits), reference.route(layer.config, logits.flatten(0, 1).double())
    assert got.ids.tolist() == want.ids.tolist()
    assert_close(got.weights, want.weights)


@pytest.mark.parametrize("zero", [0, 3])
def test_forced_balance_is_over_the_logical_experts(target, zero):
    rule = mb.RouterConfig(force_balanced=True)
    layer, _ = target.layer(mb.MoEConfig(16, 16, 6, 4, num_redundant_experts=2, num_zero_experts=zero, router=rule))
    layer(target.randn(9, 16, dtype=torch.bfloat16))
    assert layer.expert_load().tolist() == [6] * 6
