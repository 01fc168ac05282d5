import dataclasses

import pytest
import torch

import moe_backends as mb
from moe_backends import reference
from tests.support.cases import EVERY_OPTION, assert_close

CONFIGS = [
    dataclasses.replace(EVERY_OPTION, num_redundant_experts=0),
    mb.MoEConfig(
        24, 16, 5, 2, num_zero_experts=2, activation="relu2", dtype=torch.float32,
        router=mb.RouterConfig("sqrt_softplus", weight_on_input=True),
    ),
]  # fmt: skip


def keyword(parameter_name):
    return parameter_name.removeprefix("experts.").removeprefix("gates.").replace("shared.", "shared_")


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("config", CONFIGS)
def test_every_gradient_matches_the_reference(target, config, compiled):
    layer, weights = target.layer(config)
    layer.requires_grad_()
    x, direction = target.randn(11, config.hidden_size).requires_grad_(), target.randn(11, config.hidden_size)
    (torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer)(x).backward(direction)

    exact = {name: tensor.detach().double().requires_grad_() for name, tensor in {**weights, "x": x}.items()}
    reference.forward(config, exact, exact["x"]).backward(direction.double())
    for name, tensor in [("x", x), *layer.named_parameters()]:
        assert_close(tensor.grad, exact[keyword(name)].grad.view(tensor.shape))


def test_a_frozen_layer_passes_gradients_to_its_logits(target):
    layer, weights = target.layer(config := mb.MoEConfig(24, 16, 5, 2))
    x, logits = target.randn(7, 24, dtype=torch.bfloat16), target.randn(7, 5).requires_grad_()
    (got,) = torch.autograd.grad(layer(x, router_logits=logits).float().sum(), logits)
    (want,) = torch.autograd.grad(reference.forward(config, weights, x, router_logits=logits).sum(), logits)
    assert_close(got, want, 1e-2)


@pytest.mark.parametrize("tokens", [0, 3])
def test_a_batch_with_no_work_gives_zero_gradients(target, tokens):
    layer, _ = target.layer(mb.MoEConfig(24, 16, 5, 2, dtype=torch.float32))
    layer.requires_grad_()
    x = torch.full((tokens, 24), torch.nan, device=target.device, requires_grad=True)
    routes = mb.LogicalRoutes(torch.full((tokens, 2), -1, device=target.device), target.randn(tokens, 2))
    layer(x, routes=routes).sum().backward()
    for tensor in (x, layer.experts.gate_up, layer.experts.down):
        assert torch.equal(tensor.grad, torch.zeros_like(tensor))


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "sqrt_softplus"])
@pytest.mark.parametrize("low", [-200, -torch.inf])
def test_a_chosen_expert_that_scores_zero_has_no_gradient(target, scoring, low):
    layer, _ = target.layer(mb.MoEConfig(8, 8, 3, 3, router=mb.RouterConfig(scoring), dtype=torch.float32))
    logits = target.tensor([[1.0, low, 0.5]]).requires_grad_()
    layer(target.randn(1, 8), router_logits=logits).sum().backward()
    assert logits.grad.isfinite().all()
    assert (logits.grad != 0).tolist() == [[True, False, True]]


def test_gradients_move_with_their_experts(target):
    layer, _ = target.layer(mb.MoEConfig(8, 8, 3, 2, dtype=torch.float32))
    layer.requires_grad_()(target.randn(9, 8)).sum().backward()
    before = layer.experts.down.grad.clone()
    layer.rebalance(mb.Placement([2, 0, 1]))
    assert torch.equal(layer.experts.down.grad, before[[2, 0, 1]])


def test_a_no_op_move_keeps_the_autograd_graph(target):
    layer, _, x = target.check(CONFIGS[0], 5)
    y, parameter = layer.requires_grad_()(x).sum(), layer.shared.down
    (want,) = torch.autograd.grad(y, parameter, retain_graph=True)
    layer.to(target.device)
    assert_close(torch.autograd.grad(y, parameter)[0], want)
