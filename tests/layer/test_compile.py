import pytest
import torch
from torch._dynamo.testing import CompileCounter

import moe_backends as mb
from moe_backends import reference
from moe_backends.testing.weights import random_tensors
from tests.support.cases import EVERY_OPTION, assert_close


@pytest.fixture(autouse=True)
def _forget_graphs():
    torch.compiler.reset()


def test_layers_of_one_shape_share_one_graph_for_any_token_count(target):
    config, counter = mb.MoEConfig(16, 16, 4, 2, dtype=torch.float32), CompileCounter()
    cases = [target.layer(config, random_tensors(config, target.device, seed)) for seed in range(10)]
    compiled = [torch.compile(layer, backend=counter, fullgraph=True, dynamic=True) for layer, _ in cases]
    for counts, max_graphs in (((2, 7, 33), 1), ((0, 1), 3)):
        for tokens in counts:
            x = target.randn(tokens, 16)
            for layer, (_, weights) in zip(compiled, cases, strict=True):
                assert_close(layer(x), reference.forward(config, weights, x))
        assert 1 <= counter.frame_count <= max_graphs


@pytest.mark.parametrize("config", [EVERY_OPTION, mb.MoEConfig(40, 16, 4, 2, num_zero_experts=2)])
def test_inductor_gives_the_same_output_and_load(target, config):
    (layer, weights), (eager, _) = target.layer(config), target.layer(config)

    def call(layer, x, logits):
        return layer(x), layer(x, router_logits=logits), layer(x, routes=layer.route(logits))

    compiled = torch.compile(call, fullgraph=True, dynamic=True)
    for tokens in (3, 17):
        x, logits = target.randn(tokens, 40, dtype=config.dtype), target.randn(tokens, 6)
        own, *given = compiled(layer, x, logits)
        call(eager, x, logits)
        assert_close(own, reference.forward(config, weights, x))
        for y in given:
            assert_close(y, reference.forward(config, weights, x, router_logits=logits))
    assert torch.equal(layer.expert_load(), eager.expert_load())


def test_fused_experts_compiles_to_one_graph(target):
    config, counter = (mb.MoEConfig(24, 16, 5, 2, activation=mb.Activation("swiglu_oai", 0.5)), CompileCounter())
    weights = random_tensors(config, target.device)
    compiled = torch.compile(mb.fused_experts, backend=counter, fullgraph=True, dynamic=True)
    for tokens in (3, 7, 33):
        x = target.randn(tokens, 24, dtype=config.dtype)
        routes = reference.route(config, target.randn(tokens, 5))
        y = compiled(x, weights["gate_up"], weights["down"], routes.ids, routes.weights, activation=config.activation)
        assert_close(y, reference.forward(config, weights, x, routes=routes))
    assert counter.frame_count == 1
