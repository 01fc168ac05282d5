"""Quantized layers against the reference on the same quantized weights."""

import copy
import dataclasses

import pytest
import safetensors.torch
import torch

import moe_backends as mb
from moe_backends import reference
from moe_backends.backend import Batch
from moe_backends.portable.batched import batched_sum
from moe_backends.quantization.formats import FORMATS
from moe_backends.routes import LocalRoutes
from moe_backends.testing.weights import random_tensors
from tests.support.cases import EVERY_OPTION, QUANTIZATIONS, Target, assert_close, column

every_format = pytest.mark.parametrize("quantization", QUANTIZATIONS, ids=lambda q: q.name)


@pytest.fixture(params=["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("portable", "cuda"))])
def target(request):
    """The backend and device. Triton's interpreter would be slow here, so kernels/test_formats.py covers it."""
    is_cpu = request.param == "cpu"
    return Target("portable" if is_cpu else request.param, torch.device("cpu" if is_cpu else "cuda:0"))


def odd_sized(quantization, **options):
    sizes = {"hidden_size": 161, "intermediate_size": 134}
    return dataclasses.replace(EVERY_OPTION, **sizes | options, quantization=quantization)


def check(layer, x):
    config = layer.config
    assert_close(layer(x), reference.forward(config, layer.read_weights(), x), reference.tolerance(config))


@every_format
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_every_option(target, quantization, dtype):
    layer, _ = target.layer(odd_sized(quantization, dtype=dtype))
    for tokens in (1, 70):
        check(layer, target.randn(tokens, 161, dtype=dtype))
    assert layer(target.randn(0, 161, dtype=dtype)).shape == (0, 161)


@every_format
def test_ungated_with_the_weight_on_the_input_on_both_paths(target, quantization):
    router = mb.RouterConfig(weight_on_input=True)
    config = mb.MoEConfig(96, 40, 4, 2, activation="relu2", router=router, quantization=quantization, expert_bias=True)
    layer, _ = target.layer(config := dataclasses.replace(config, dtype=torch.float32))
    check(layer, x := target.randn(33, 96))
    routes, experts = layer.route(layer.router.logits(x)), layer.experts
    local = LocalRoutes(routes.ids, routes.weights)
    batched = batched_sum(experts.runner.spec, experts.weights, x, local, None)
    assert_close(batched, experts.runner.run(experts.weights, Batch(x), local), reference.tolerance(config))


@pytest.mark.parametrize("name", [name for name, known in FORMATS.items() if known.inputs])
def test_the_tolerance_would_catch_unquantized_inputs(target, name):
    layer, _ = target.layer(config := odd_sized(name))
    x = target.randn(20, 161)
    unquantized = reference.forward(dataclasses.replace(config, quantization=None), layer.read_weights(), x)
    assert reference.relative_error(layer(x), unquantized) > 5 * reference.tolerance(config)


@every_format
def test_zero_rows_and_zero_experts_give_finite_results(target, quantization):
    config = mb.MoEConfig(128, 64, 4, 2, quantization=quantization)
    weights = random_tensors(config, target.device)
    weights["gate_up"][0], weights["down"][1], weights["down"][2, :9] = 0, 0, 1e-38
    layer, _ = target.layer(config, weights)
    x = target.randn(12, 128, dtype=config.dtype)
    x[0], x[1], x[2] = 0, x[1] * 1e-38, x[2] * 1e-20
    assert not layer(x)[0].any()
    check(layer, x)


@every_format
def test_a_row_does_not_depend_on_its_batch(target, quantization):
    layer, _ = target.layer(config := odd_sized(quantization))
    x = target.randn(64, 161)
    x[1:] *= 1000
    x[2] = torch.nan
    assert_close(layer(x)[:1], layer(x[:1]), reference.tolerance(config))


def test_a_partial_last_group_has_a_scale(target):
    layer, _, x = target.probe(intermediate_size=192, quantization="w4a16")
    assert layer.experts.down_scale.shape == (4, 128, 2)
    down = torch.zeros(4, 128, 192)
    down[:, 0, 0], down[:, 1, 191] = -torch.arange(1.0, 5), -30
    layer.load_weights(down=down)
    assert layer.read_weights()["down"][:, 1, 191].tolist() == [-30] * 4
    want = reference.forward(layer.config, layer.read_weights(), x, routes=target.routes([[0, 3]], [[0.5, 0.5]]))
    assert column(layer(x, routes=target.routes([[0, 3]], [[0.5, 0.5]]))) == pytest.approx(column(want))


@every_format
def test_scales_follow_their_experts_in_place(target, quantization):
    layer, weights = target.layer(config := odd_sized(quantization))
    x = target.randn(20, 161)
    want, addresses = layer(x), [tensor.data_ptr() for tensor in layer.buffers()]
    layer.rebalance(mb.Placement([5, 3, 3, 0, 1, 4, 2, 3]))
    assert_close(layer(x), want, reference.tolerance(config))
    layer.load_weights(**weights)
    assert_close(layer(x), want, reference.tolerance(config))
    assert [tensor.data_ptr() for tensor in layer.buffers()] == addresses


@every_format
def test_casts_copies_and_state_dicts_keep_the_packing(target, quantization):
    layer, _ = target.layer(config := odd_sized(quantization))
    x, other = target.randn(9, 161), mb.MoELayer(config, "meta", "portable")
    state = safetensors.torch.load(safetensors.torch.save(layer.state_dict()))
    other.load_state_dict({key: tensor.to(target.device) for key, tensor in state.items()}, assign=True)
    torch.testing.assert_close(other.read_weights(), layer.read_weights(), rtol=0, atol=0)
    halved = copy.deepcopy(layer).half()
    assert torch.equal(halved.read_weights()["down"], layer.read_weights()["down"])
    check(halved, x.half())


@every_format
def test_a_state_dict_of_an_unloaded_layer_loads_nothing(quantization):
    layer, other = (mb.MoELayer(odd_sized(quantization), "cpu") for _ in range(2))
    other.load_state_dict(layer.state_dict())
    assert not other.read_weights()


@pytest.mark.parametrize(("saved", "wanted"), [(None, "w8a8-fp8"), ("w8a8-int8", "w8a8-fp8"), ("w4a16", "mxfp4")])
def test_a_state_dict_of_another_format_is_refused(saved, wanted):
    with pytest.raises((TypeError, ValueError), match=r"experts\.gate_up"):
        mb.MoELayer(odd_sized(wanted), "cpu").load_state_dict(mb.MoELayer(odd_sized(saved), "cpu").state_dict())


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("down", torch.nan, "down holds NaN"),
        ("shared_down", torch.inf, "shared_down holds NaN or infinity"),
        ("down_input_scale", 0, "down_input_scale must be positive"),
    ],
)
def test_a_weight_that_cannot_be_quantized_changes_nothing(target, name, value, message):
    layer, weights = target.layer(odd_sized(mb.Quantization("w8a8-fp8", static_activations=True)))
    want = layer(x := target.randn(5, 161))
    weights[name].view(-1)[-1], weights["gate_up"] = value, -weights["gate_up"]
    with pytest.raises(ValueError, match=message):
        layer.load_weights(**weights)
    assert torch.equal(layer(x), want)


def test_the_shared_expert_can_have_a_format_of_its_own(target):
    for shared in (None, "w8a8-int8"):
        layer, weights = target.layer(odd_sized("w4a16", shared_quantization=shared))
        assert torch.equal(layer.read_weights()["shared_down"], weights["shared_down"]) == (shared is None)
        check(layer, target.randn(9, 161))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ["w4a16", "fp8-block"])
def test_gradients_pass_through_to_the_input_and_the_router(target, name, compiled):
    layer, _ = target.layer(config := odd_sized(name))
    layer.requires_grad_()
    x, direction = target.randn(11, 161).requires_grad_(), target.randn(11, 161)
    (torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer)(x).backward(direction)
    exact = {key: t.detach().double().requires_grad_() for key, t in {**layer.read_weights(), "x": x}.items()}
    reference.forward(config, exact, exact["x"]).backward(direction.double())
    for key, tensor in {"x": x, "router": layer.router.router}.items():
        assert_close(tensor.grad, exact[key].grad, reference.tolerance(config))


@pytest.mark.parametrize(
    ("name", "bits"),
    [("fp8-block", 8), ("w8a8-int8", 8), ("w4a16", 4 + 16 / 128), ("mxfp4", 4 + 8 / 32), ("nvfp4", 4 + 8 / 16)],
)
def test_a_layer_holds_only_its_packed_tensors(name, bits):
    layer = mb.MoELayer(mb.MoEConfig(2048, 768, 128, 8, quantization=name), "meta")
    held = sum(tensor.nbytes for tensor in (*layer.parameters(), *layer.buffers()))
    assert held <= 1.01 * 128 * 3 * 2048 * 768 * bits / 8


@pytest.mark.gpu
@every_format
@pytest.mark.parametrize("backend", ["portable", "cuda"])
def test_a_graph_can_be_captured(quantization, backend):
    layer, _ = Target(backend, torch.device("cuda", 0)).layer(odd_sized(quantization))
    want, graph = layer(x := torch.randn(9, 161, device="cuda")), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x)
    graph.replay()
    assert torch.equal(y, want)


def test_packed_state_that_the_layer_would_misread_is_refused():
    def layer(group_size):
        quantization = mb.Quantization("w4a16", group_size=group_size, zero_points=True, group_index=True)
        return mb.MoELayer(mb.MoEConfig(192, 192, 2, 1, quantization=quantization), "cpu")

    state = layer(128).state_dict()
    with pytest.raises(ValueError, match="group sizes"):
        layer(96).load_state_dict(state)
    with pytest.raises(ValueError, match="down_zero is missing"):
        layer(128).load_state_dict({key: t for key, t in state.items() if key != "experts.down_zero"}, strict=False)
    state["experts.down_group_index"][1, 0, 5] = 2
    with pytest.raises(ValueError, match="group outside 0 to 1"):
        layer(128).load_state_dict(state)
