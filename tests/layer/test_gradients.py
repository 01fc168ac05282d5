import dataclasses

import pytest
import torch

import moe_backends as mb
from moe_backends import reference
from moe_backends.portable.backend import PortableBackend
from moe_backends.portable.experts import PortableExperts
from moe_backends.testing import report
from moe_backends.testing.cases import cases_for
from moe_backends.testing.subject import Subject
from tests.support.cases import EVERY_OPTION, Target, assert_close
from tests.support.fusing import FUSING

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


def test_the_routers_gradient_in_closed_form_passes_the_kit():
    subject = Subject(FUSING, torch.device("cpu"))
    cases = [case for case in cases_for(subject.features) if case.title.startswith("gradients by")]
    assert cases
    assert [result for case in cases if (result := report.run_case(case, subject)).status != "passed"] == []


@pytest.mark.parametrize("rule", [{}, {"renormalize": False}, {"scoring": "sigmoid", "scale": 2.5}], ids=str)
def test_a_row_of_invalid_logits_has_no_gradient(target, rule):
    layer, _ = target.layer(mb.MoEConfig(8, 8, 3, 2, router=mb.RouterConfig(**rule), dtype=torch.float32))
    logits = target.tensor([[1.0, 2, 0.5], [0, torch.nan, 1]]).requires_grad_()
    layer(target.randn(2, 8), logits)[0].sum().backward()
    assert logits.grad[0].isfinite().all()
    assert logits.grad[0].any()
    assert not logits.grad[1].any()


def test_the_backward_keeps_the_input_and_the_pre_activation(target):
    """Beside the parameters, it may keep only tensors with K values for each token."""
    layer, _ = target.layer(mb.MoEConfig(48, 16, 5, 3))
    x, kept = target.randn(7, 48, dtype=torch.bfloat16).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        layer.requires_grad_()(x, target.randn(7, 5))
    known = {tensor.data_ptr() for tensor in (x, *layer.parameters())}
    assert [t.shape for t in kept if t.data_ptr() not in known and t.shape != (7, 3)] == [(7 * 3, 2 * 16)]


def test_second_derivatives_match_the_reference(target):
    layer, weights = target.layer(config := mb.MoEConfig(12, 8, 4, 2, dtype=torch.float32))
    x = target.randn(5, 12)

    def curvature(function, x):
        (slope,) = torch.autograd.grad(function(x.requires_grad_()).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0]

    def exact(x):
        return reference.forward(config, weights, x)

    assert_close(curvature(layer, x.clone()), curvature(exact, x.double()), 1e-4)


def test_torch_func_differentiates_fused_experts(target):
    _, weights = target.layer(config := mb.MoEConfig(12, 8, 4, 2, dtype=torch.float32))
    x, routes = target.randn(5, 12), reference.route(config, target.randn(5, 4))
    arguments = weights["gate_up"], weights["down"], routes.ids, routes.weights
    got = torch.func.grad(lambda x: mb.fused_experts(x, *arguments, backend=target.backend).square().sum())(x)
    (want,) = torch.autograd.grad(
        reference.forward(config, weights, x.requires_grad_(), routes=routes).square().sum(), x
    )
    assert_close(got, want)


class OwnBackward(PortableExperts):
    """Has the five-argument backward of a plugin, which gives only the input's gradient, and that doubled."""

    run_for_backward = None

    def backward(self, weights, batch, routes, grad_y, wanted):
        return {
            "down": None,
            "x": 2 * super().backward(weights, batch, routes, grad_y, {"x"}, self.saved(weights, batch, routes))["x"],
        }

    def saved(self, *arguments):
        return [PortableExperts.run_for_backward(self, *arguments)[1]]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_plugins_backward_is_used_and_completed(compiled):
    backend, config = PortableBackend(), mb.MoEConfig(12, 8, 4, 2, dtype=torch.float32)
    backend.name, backend.build = "own backward", OwnBackward
    x, logits, found = torch.randn(5, 12, requires_grad=True), torch.randn(5, 4), []
    for each in (backend, "portable"):
        layer = Target(each, torch.device("cpu")).layer(config)[0].requires_grad_()
        call = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
        found.append(torch.autograd.grad(call(x, logits).sum(), [x, layer.experts.down]))
    assert_close(found[0][0], 2 * found[1][0])
    assert_close(found[0][1], found[1][1])


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", [None, "w4a16"])
def test_a_step_needs_no_host_sync_and_can_be_captured(kernels, quantization):
    config = mb.MoEConfig(512, 256, 16, 4, shared_intermediate_size=256, expert_bias=True, quantization=quantization)
    layer, x = kernels.layer(config)[0].requires_grad_(), kernels.randn(900, 512, dtype=config.dtype).requires_grad_()

    def step():
        return torch.autograd.grad(layer(x), [x, *layer.parameters()], x.detach())

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    x.data.normal_()
    graph.replay()
    assert all(map(torch.equal, captured, step()))


@pytest.mark.gpu
def test_inductor_gives_the_eager_gradients(kernels):
    config = mb.MoEConfig(512, 256, 16, 4, shared_intermediate_size=256, shared_expert_gate=True)
    layer = kernels.layer(config)[0].requires_grad_()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for tokens in (900, 333):
        x = kernels.randn(tokens, 512, dtype=config.dtype).requires_grad_()
        got, want = (torch.autograd.grad(call(x), [x, *layer.parameters()], x.detach()) for call in (compiled, layer))
        for pair in zip(got, want, strict=True):
            assert_close(*pair, 1e-2)
