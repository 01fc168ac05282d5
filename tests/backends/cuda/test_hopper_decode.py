"""The native GEMV on a Hopper GPU."""

import dataclasses
import math

import pytest
import torch

import moe_backends as mb
from moe_backends import reference
from moe_backends.layer.unloaded import mark_unloaded
from moe_backends.testing import checks
from moe_backends.testing.adapters import mixed_reference, random_adapter
from tests.support.cases import assert_close
from tests.support.hopper import GEMV_CASES, Case, needs_hopper

pytestmark = [pytest.mark.gpu, needs_hopper, pytest.mark.filterwarnings("error:using the Triton kernels")]
ROUTERS = {
    "softmax": (7, 3, mb.RouterConfig(renormalize=False)),
    "after the top-k": (130, 4, mb.RouterConfig(score_after_top_k=True, renormalize=False)),
    "deepseek-v3": (256, 8, mb.RouterConfig("sigmoid", True, 2.5, 8, 4, True)),
    "groups of 20, by max": (60, 6, mb.RouterConfig("softmax", False, 16.0, 3, 2, group_score="max")),
    "groups of 2": (64, 5, mb.RouterConfig("softmax", True, 1.0, 32, 3, True)),
    "sqrt_softplus": (384, 16, mb.RouterConfig("sqrt_softplus", selection_bias=True)),
    "the widest": (1024, 1, mb.RouterConfig("sigmoid", False, weight_on_input=True)),
    "too wide": (1025, 2, mb.RouterConfig()),
}


@pytest.mark.parametrize("name", GEMV_CASES)
def test_odd_shapes(name):
    GEMV_CASES[name].check(None, (1, 3, 19))


@pytest.mark.parametrize("name", ROUTERS)
def test_it_routes_as_the_reference_does(name):
    """The rows have ties, NaN and infinities. Each must count towards the load once, or not at all if it is bad."""
    experts, top_k, rule = ROUTERS[name]
    config = mb.MoEConfig(32, 32, experts, top_k, router=rule)
    subject = Case(config).decoding_subject()
    (layer, weights), (x, logits) = subject.layer(config), subject.inputs(config, 40)
    logits[0], logits[1], logits[2, 1], logits[3, 0], logits[4] = 0, math.nan, math.inf, -math.inf, -math.inf
    logits[5:20] = logits[5:20].round()
    for given in (logits, logits.bfloat16(), logits.half(), logits.double()):
        routes = reference.route(config, given.cpu().double(), weights.get("selection_bias"))
        y, is_bad = layer(x, given).cpu(), routes.weights.isnan().any(1)
        want = reference.forward(config, weights, x.cpu(), routes=routes)
        assert y[is_bad].isnan().all()
        assert ((y - want).norm(dim=1) / want.norm(dim=1))[~is_bad].max() <= 1e-2
        counts = routes.ids[~is_bad].flatten().bincount(minlength=experts)
        assert layer.expert_load(reset=True).tolist() == counts.tolist()


@pytest.mark.parametrize("check", [checks.odd_routes, checks.bad_rows, checks.arguments])
@pytest.mark.parametrize("quantization", [None, "fp8-block", "w8a8-int8", "mxfp8", "w4a4-mxfp4"])
def test_odd_calls(quantization, check):
    config = mb.MoEConfig(160, 96, 5, 2, quantization=quantization)
    check(Case(config).decoding_subject(), config)


@pytest.mark.parametrize("quantization", ["mxfp8", "w4a4-mxfp4"])
def test_mx_inputs_are_rounded_exactly_as_in_the_reference(quantization):
    """With identity weights and relu2, quantizing the inputs is the only step that rounds."""
    config = mb.MoEConfig(288, 288, 1, 1, activation="relu2", quantization=quantization)
    layer, _ = Case(config).decoding_subject().layer(config)
    layer.load_weights(gate_up=torch.eye(288)[None], down=torch.eye(288)[None], router=torch.zeros(1, 288))
    x = (torch.randn(40, 288) * torch.logspace(-6, 6, 40)[:, None]).to("cuda", config.dtype)
    assert torch.equal(layer(x).double(), reference.forward(config, layer.read_weights(), x))


@pytest.mark.parametrize("quantization", ["mxfp4", "mxfp8", "nvfp4"])
def test_the_mark_of_an_unloaded_scale_gives_nan(quantization):
    """An infinity would not do, since this activation clamps it."""
    config = mb.MoEConfig(160, 96, 5, 2, activation="swiglu_oai", quantization=quantization)
    subject = Case(config).decoding_subject()
    (layer, _), (x, logits) = subject.layer(config), subject.inputs(config, 40)
    mark_unloaded(layer.experts.gate_up_scale)
    assert layer(x, logits).isnan().all()


@pytest.mark.parametrize("quantization", ["mxfp8", "w4a4-mxfp4"])
def test_a_nan_input_survives_positive_weights_and_relu2(quantization):
    config = mb.MoEConfig(288, 288, 1, 1, activation="relu2", quantization=quantization)
    layer, _ = Case(config).decoding_subject().layer(config)
    layer.load_weights(gate_up=torch.ones(1, 288, 288), down=torch.ones(1, 288, 288))
    x = torch.ones(1, 288, dtype=config.dtype, device="cuda")
    x[0, 5] = math.nan
    assert layer(x, x.new_zeros(1, 1)).isnan().all()


def test_adapters_with_scattered_columns_and_an_unknown_id():
    config = mb.MoEConfig(96, 64, 4, 3)
    subject = Case(config).decoding_subject(num_warps=1)
    (layer, weights), (x, logits) = subject.layer(config), subject.inputs(config, 4)
    second, last = random_adapter(config, 15, shared_outer=True), random_adapter(config, 11, seed=1)
    first = layer.add_adapter(random_adapter(config, 2, seed=2))
    adapters = {layer.add_adapter(second): second}
    layer.remove_adapter(first)
    adapters[layer.add_adapter(last)] = last
    ids = torch.tensor([0, -1, 1, 5], dtype=torch.int32)
    y = layer(x, logits, adapter_ids=ids.cuda())
    assert_close(y[:3], mixed_reference(config, weights, adapters, x[:3].cpu(), logits[:3].cpu(), ids[:3]), 1e-2)
    assert y[3].isnan().all()


@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize("quantization", [None, "fp8-block", "w4a16"])
def test_a_chain_of_calls_in_a_graph_gives_the_bits_of_separate_calls(quantization, adapted):
    """Each launch starts before the previous one ends, and each call reuses the previous one's scratch memory."""
    config = dataclasses.replace(mb.MoEConfig(2048, 512, 16, 4), quantization=quantization)
    subject = Case(config).decoding_subject(4, 2)
    (layer, _), (x, _) = subject.layer(config), subject.inputs(config, 1)
    ids = x.new_full([1], layer.add_adapter(random_adapter(config, 16)), dtype=torch.int32) if adapted else None

    def chain(between):
        outputs = [x]
        for step in range(24):
            outputs.append(layer(x if step % 3 == 0 else outputs[-1], adapter_ids=ids))
            between()
        return torch.cat(outputs)

    chain(torch.cuda.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = chain(lambda: None)
    for _ in range(40):
        x.normal_()
        graph.replay()
        assert replayed.isfinite().all()
        assert torch.equal(replayed, chain(torch.cuda.synchronize))
