"""Small inputs on which other MoE layers have failed.

Most use the layer from `Target.probe`, and then repeat with random weights against the float64 reference. Such inputs
for routing, plugins, config files, compiling and graphs are in the test files for those topics.
"""

import math

import pytest
import torch

import moe_backends as mb
from moe_backends import reference
from moe_backends.backend import Batch
from moe_backends.routes import LocalRoutes
from tests.support.cases import assert_close, column

SMALL = {"hidden_size": 16, "intermediate_size": 16}


def expect(target, layer, x, want, **routing):
    assert column(layer(x, **routing)) == pytest.approx(want, 1e-6)
    layer, weights = target.layer(layer.config)
    x = target.randn(*x.shape)
    assert_close(layer(x, **routing), reference.forward(layer.config, weights, x, **routing))


@pytest.mark.parametrize(
    ("top_k", "renormalize", "logits", "want"),
    [
        (2, True, [9.0, 8, 8, 9], 17.5),
        (2, False, [0, -math.inf, -math.inf, 0], 17.5),
        (1, True, [-math.inf, -math.inf, 0, math.log(3)], 3 * 4 + 10),
        (1, False, [-math.inf, -math.inf, 0, math.log(3)], 3 * 4 * 0.75 + 10),
    ],
)
def test_the_scale_applies_once_and_not_to_the_shared_expert(target, top_k, renormalize, logits, want):
    router = mb.RouterConfig(scale=3, renormalize=renormalize)
    layer, _, x = target.probe(top_k=top_k, router=router, shared_intermediate_size=128)
    expect(target, layer, x, [want], router_logits=target.tensor([logits]))
    expect(target, layer, x, [want], routes=layer.route(target.tensor([logits])))


@pytest.mark.parametrize("tokens", [8, 257])
@pytest.mark.parametrize("biased", [False, True])
def test_non_finite_padding_leaves_real_rows_bit_identical(target, tokens, biased):
    layer, _ = target.layer(mb.MoEConfig(32, 16, 6, 2, router=mb.RouterConfig(selection_bias=biased)))
    x = target.randn(tokens, 32, dtype=torch.bfloat16)
    logits = target.randn(tokens, 6)
    x[5:] = logits[5:] = 0
    want = layer(x, router_logits=logits)[:5]
    for padding in (math.nan, math.inf, -math.inf):
        x[5:] = logits[5:] = padding
        assert all(len(set(row) & set(range(6))) == 2 for row in layer.route(logits).ids.tolist())
        assert torch.equal(layer(x, router_logits=logits)[:5], want)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_padding_has_ids_in_range_and_adds_no_load(target, scoring):
    layer, _, x = target.probe(3, num_logical_experts=6, router=mb.RouterConfig(scoring), **SMALL)
    logits = target.tensor([[math.nan] * 6, [0, 0, 0, 1, math.nan, 2], [0, 0, 1, 0, 0, 1]])
    assert set(layer.route(logits).ids.flatten().tolist()) <= set(range(6))
    y = layer(x, router_logits=logits)
    assert y[:2].isnan().all()
    assert column(y[2:]) == pytest.approx([4.5])
    layer(x, routes=layer.route(logits))
    for row in range(3):
        layer(x[:1], router_logits=logits[row, None])
    assert layer.expert_load().tolist() == [0, 0, 3, 0, 0, 3]


@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize("skipped_weight", [0.5, math.nan])
def test_the_skip_id_adds_nothing(target, tokens, skipped_weight):
    layer, _, x = target.probe(tokens)
    expect(target, layer, x, [0.5] * tokens, routes=target.routes([[0, -1]] * tokens, [[0.5, skipped_weight]] * tokens))
    assert not layer(x, routes=target.routes([[-1, -1]] * tokens, [[0.5, 0.5]] * tokens)).any()


@pytest.mark.parametrize("tokens", [1, 20])
def test_unwritten_scratch_is_never_read(target, tokens, monkeypatch):
    layer, _, x = target.probe(tokens, top_k=3)
    new_empty = torch.Tensor.new_empty

    def poisoned(self, *arguments, **keywords):
        tensor = new_empty(self, *arguments, **keywords)
        return tensor.fill_(math.nan if tensor.is_floating_point() else 2**30)

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    routes = target.routes([[0, -1, 3]] * tokens, [[0.5, 0, 0.5]] * tokens)
    for _ in range(2):
        assert column(layer(x, routes=routes)) == pytest.approx([2.5] * tokens)


@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize(("name", "want"), [("swiglu_clamp_input", 99.9955), ("swiglu_clamp_output", 100)])
def test_the_clamp_is_applied(target, name, want, tokens):
    layer, weights, x = target.probe(tokens, top_k=1, activation=mb.Activation(name, limit=10))
    layer.load_weights(gate_up=20 * weights["gate_up"].sign())
    expect(target, layer, x, [want] * tokens, routes=target.routes([[0]] * tokens, [[1.0]] * tokens))


@pytest.mark.parametrize("experts", [6, 384])
@pytest.mark.parametrize("tokens", [1, 2, 4, 5, 8, 9, 32, 33, 64, 65, 512, 513])
def test_any_expert_count_on_both_sides_of_each_kernel_threshold(target, experts, tokens):
    layer, _, x = target.probe(tokens, num_logical_experts=experts, top_k=4, **SMALL)
    logits = target.randn(tokens, experts)
    logits[:, : experts - 20] -= 100 * (experts > 20)  # few active experts, because the interpreter is slow
    routes = reference.route(layer.config, logits.double())
    assert column(layer(x, router_logits=logits)) == pytest.approx(
        (routes.weights * (routes.ids + 1)).sum(1).tolist(), 1e-5
    )
    assert torch.equal(layer.expert_load(), routes.ids.flatten().bincount(minlength=experts))


def test_no_tile_straddles_two_experts(target):
    ids = torch.arange(4).repeat_interleave(torch.tensor([128, 0, 130, 65]))[torch.randperm(323)]
    layer, _, x = target.probe(323, top_k=1)
    expect(target, layer, x, (ids + 1).tolist(), routes=target.routes(ids[:, None].tolist(), [[1.0]] * 323))


def test_replicas_widen_the_slots_and_not_the_logits(target):
    layer, _, x = target.probe(4, top_k=1, num_redundant_experts=2)
    assert layer.placement.logical_ids == (0, 1, 2, 3, 0, 1)
    for logical_ids in ([0, 1, 2, 3, 0, 0], [3, 3, 0, 2, 0, 1]):
        layer.rebalance(mb.Placement(logical_ids))
        assert (layer.experts.down[:, 0, 0] - 1).tolist() == logical_ids
        expect(target, layer, x, [1, 2, 3, 4], router_logits=torch.eye(4, device=target.device))
    with pytest.raises(ValueError, match=r"logical \+ zero experts\] = \[4, 4\]"):
        layer(x, router_logits=target.randn(4, 6))


def test_rebalancing_and_reloading_write_in_place(target):
    layer, weights, x = target.probe()
    logits = target.tensor([[9.0, 0, 0, 9]])
    addresses = [tensor.data_ptr() for tensor in (*layer.parameters(), *layer.buffers())]
    layer.rebalance(mb.Placement([3, 2, 1, 0]))
    assert column(layer(x, router_logits=logits)) == pytest.approx([2.5])
    layer.load_weights(down=2 * weights["down"])
    assert column(layer(x, router_logits=logits)) == pytest.approx([5])
    assert [tensor.data_ptr() for tensor in (*layer.parameters(), *layer.buffers())] == addresses


@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize(("on_input", "want"), [(False, 12.5), (True, 10 + 5 / 4)])
def test_nothing_is_overwritten(target, tokens, on_input, want):
    layer, _, x = target.probe(tokens, shared_intermediate_size=128, router=mb.RouterConfig(weight_on_input=on_input))
    logits, before = target.tensor([[9.0, 0, 0, 9]] * tokens), x.clone()
    first = layer(x, router_logits=logits)
    layer(2 * x, router_logits=logits)
    assert column(first) == pytest.approx([want] * tokens)
    assert torch.equal(x, before)
    expect(target, layer, x, [want] * tokens, router_logits=logits)


def test_a_row_does_not_depend_on_its_batch(target):
    layer, _ = target.layer(mb.MoEConfig(64, 32, 8, 2))
    x = target.randn(64, 64, dtype=torch.bfloat16)
    x[1:] *= 1000
    assert_close(layer(x)[:1], layer(x[:1]))


@pytest.mark.parametrize("name", ["mxfp4", "mxfp8", "nvfp4"])
def test_a_marked_one_byte_scale_gives_nan_where_nothing_checks_it(target, name):
    """That is the case in a captured graph. Positive values keep an infinity from turning into NaN by chance."""
    config = mb.MoEConfig(64, 64, 1, 1, activation="swiglu_oai", quantization=name)
    ones = {"gate_up": torch.ones(1, 128, 64), "down": torch.ones(1, 64, 64), "router": torch.ones(1, 64)}
    layer, _ = target.layer(config, ones)
    layer.parts.mark_unloaded(["gate_up"])
    for tokens in (1, 12):
        x = torch.ones(tokens, 64, dtype=config.dtype, device=target.device)
        routes = LocalRoutes(x.new_zeros(tokens, 1, dtype=torch.int32), x.new_ones(tokens, 1, dtype=torch.float32))
        assert layer.experts.runner.run(layer.experts.weights, Batch(x), routes).isnan().all()
