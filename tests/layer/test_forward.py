"""The layer's output against the reference."""

import dataclasses
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import moe_backends as mb
from moe_backends import chunks, reference
from moe_backends.layer.shared_expert import SharedRoutes
from moe_backends.portable import dense_linear
from moe_backends.portable import experts as portable_experts
from tests.support.cases import ACTIVATIONS, EVERY_OPTION, Target, assert_close, column
from tests.support.strategies import configs

FEW_AND_MANY = [1, 37]  # tokens, for each of the kernels' two paths


@given(config=configs(), tokens=st.sampled_from([1, 2, 3, 7, 33, 70]), seed=st.integers(0, 99))
def test_any_config_matches_the_reference(target, config, tokens, seed):
    torch.manual_seed(seed)
    target.check(config, tokens)


@given(
    tokens=st.sampled_from([1, 2, 9, 150]),
    skew=st.sampled_from([0, 2, 30]),
    dtype=st.sampled_from([torch.int32, torch.int64]),
    seed=st.integers(0, 99),
)
def test_any_routes_match_the_reference(target, tokens, skew, dtype, seed):
    """The routes are skewed, repeated within a token, skipped, or to zero experts."""
    torch.manual_seed(seed)
    config = mb.MoEConfig(
        32, 16, 7, 3, num_zero_experts=1, num_redundant_experts=1, expert_bias=True, dtype=torch.float32
    )
    layer, weights = target.layer(config)
    ids = (skew * torch.randn(9)).softmax(0).multinomial(tokens * 3, replacement=True).view(tokens, 3) - 1
    routes, x = (mb.LogicalRoutes(ids.to(target.device, dtype), target.randn(tokens, 3)), target.randn(tokens, 32))
    assert_close(layer(x, routes=routes), reference.forward(config, weights, x, routes=routes))
    assert layer.expert_load().tolist() == [int((ids == expert).sum()) for expert in range(7)]


@pytest.mark.parametrize("tokens", FEW_AND_MANY)
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda activation: mb.Activation.of(activation).name)
def test_each_activation(target, activation, tokens):
    target.check(mb.MoEConfig(32, 24, 8, 2, activation=activation, expert_bias=True, dtype=torch.float32), tokens)


@pytest.mark.parametrize("tokens", FEW_AND_MANY)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_each_dtype_with_the_layers_own_router(target, dtype, tokens):
    config = dataclasses.replace(EVERY_OPTION, dtype=dtype)
    layer, weights, x = target.check(config, tokens)
    assert_close(layer(x), reference.forward(config, weights, x))


@pytest.mark.parametrize("shape", [(40,), (0, 40), (2, 0, 40), (2, 3, 40)])
def test_leading_dimensions(target, shape):
    layer, weights = target.layer(EVERY_OPTION)
    x, logits = target.randn(*shape), target.randn(*shape[:-1], 6)
    want = reference.forward(EVERY_OPTION, weights, x.reshape(-1, 40), router_logits=logits.reshape(-1, 6)).view(shape)
    assert_close(layer(x, router_logits=logits), want)
    assert_close(layer(x, routes=layer.route(logits)), want)


@pytest.mark.parametrize("tokens", FEW_AND_MANY)
def test_strided_and_unaligned_inputs(target, tokens):
    layer, weights, _ = target.check(EVERY_OPTION, tokens)
    unaligned = (target.randn(tokens * 40 + 1)[1:].view(tokens, 40), target.randn(tokens * 6 + 1)[1:].view(tokens, 6))
    for x, logits in (unaligned, (target.randn(tokens, 80)[:, ::2], target.randn(6, tokens).T)):
        assert_close(layer(x, router_logits=logits), reference.forward(EVERY_OPTION, weights, x, router_logits=logits))


@pytest.mark.parametrize("tokens", FEW_AND_MANY)
def test_a_call_repeats_bit_for_bit(target, tokens):
    layer, _, x = target.check(dataclasses.replace(EVERY_OPTION, dtype=torch.bfloat16), tokens)
    assert torch.equal(layer(x), layer(x))


@pytest.mark.parametrize("tokens", FEW_AND_MANY)
def test_the_shared_expert_joins_the_sum_before_rounding(target, tokens):
    """In bfloat16, 1024 * 1 + 0.25 * 4 rounds to 1024, so adding the shared -1024 afterwards would give 0, not 1."""
    layer, weights, x = target.probe(tokens, shared_intermediate_size=16, dtype=torch.bfloat16)
    layer.load_weights(shared_down=weights["shared_down"] * -102.4)
    assert column(layer(x, routes=target.routes([[0, 3]] * tokens, [[1024, 0.25]] * tokens))) == [1] * tokens


@pytest.mark.parametrize("tokens", [0, 1, 1024, 1025])
@pytest.mark.parametrize(("offset", "stride"), [(0, 1), (0, 3), (2, 3)])
def test_the_shared_experts_routes_whether_cached_or_not(offset, stride, tokens):
    routes = SharedRoutes(offset, stride, torch.device("meta")).to_empty(device="cpu").half().of(torch.empty(tokens, 4))
    assert routes.ids.tolist() == [[0 if token % stride == offset else -1] for token in range(tokens)]
    assert routes.weights.tolist() == [[1]] * tokens
    assert (routes.ids.dtype, routes.weights.dtype) == (torch.int32, torch.float32)


def test_zero_experts_pass_the_input_on_with_the_scale(target):
    layer, _, x = target.probe(num_zero_experts=2, router=mb.RouterConfig(scale=3))
    assert column(layer(x, router_logits=target.tensor([[0.0, 0, 0, 9, 0, 9]]))) == pytest.approx([3 * (4 + 1) / 2])


@pytest.mark.parametrize("tokens", FEW_AND_MANY)
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda activation: mb.Activation.of(activation).name)
def test_no_clamp_hides_a_nan(target, activation, tokens):
    layer, _ = target.layer(mb.MoEConfig(32, 24, 8, 2, activation=activation, expert_bias=True, dtype=torch.float32))
    x = target.randn(tokens, 32)
    x[0, 5] = math.nan
    y = layer(x, router_logits=target.randn(tokens, 8))
    assert y[0].isnan().all()
    assert y[1:].isfinite().all()


def test_a_long_batch_is_chunked(target, monkeypatch):
    monkeypatch.setattr(chunks, "MAX_TOKENS", 12)
    layer, *_ = target.check(EVERY_OPTION, 37)
    assert layer.expert_load().sum() == 37 * 3


@pytest.mark.parametrize(("tokens", "size"), [(1, 1), (16384, 1), (16385, 1), (81920, 118784), (3, 2**31)])
def test_chunks_cover_the_batch_within_the_limits(tokens, size):
    parts = [range(tokens)[chunk] for chunk in chunks.token_chunks(tokens, size)]
    assert [token for part in parts for token in part] == list(range(tokens))
    assert all(1 <= len(part) <= max(1, min(16384, 2**30 // size)) for part in parts)


def test_autocast_changes_nothing(target):
    layer, _, x = target.check(EVERY_OPTION, 5)
    want = layer(x)
    with torch.autocast(target.device.type, torch.bfloat16):
        assert torch.equal(layer(x), want)


@given(config=configs(), tokens=st.sampled_from([1, 7, 70]))
def test_the_portable_path_for_accelerators(config, tokens):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(portable_experts, "per_expert_sum", portable_experts.batched_sum)
        Target("portable", torch.device("cpu")).check(config, tokens)


@pytest.mark.parametrize("native", [False, True])
def test_both_compute_dtypes_on_a_cpu(native, monkeypatch):
    monkeypatch.setattr(dense_linear, "cpu_has_native_gemm", lambda dtype: native)
    Target("portable", torch.device("cpu")).check(dataclasses.replace(EVERY_OPTION, dtype=torch.bfloat16), 20)
