"""Quantized weights in the operators' layout, as the rest of the project sees them."""

import dataclasses
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp

import moe_backends as mb
from moe_backends import reference
from moe_backends.layer import lifecycle
from moe_backends.layer.experts import GroupedExperts
from tests.backends.ascend.modelled import on_model
from tests.backends.ascend.test_backend import CPU, FORMATS
from tests.support.cases import assert_close
from tests.support.models import small_model
from tests.support.ranks import Layout, parallel_layer, run_ranks

CONFIG = mb.MoEConfig(96, 80, 3, 2, shared_intermediate_size=32, expert_bias=True, quantization="w4a16")
OPTIONS = [
    mb.Quantization("w4a16", group_size=32, zero_points=True, scale_dtype=torch.float16),
    mb.Quantization("w8a16", group_size=64, zero_points=True),
    mb.Quantization("w8a16", group_size="channel", zero_points=True),
]


def assert_same(got, want):
    assert got.keys() == want.keys()
    torch.testing.assert_close(dict(got), dict(want), rtol=0, atol=0)


def assert_computes(layer, portable):
    x = torch.randn(5, layer.config.hidden_size).to(layer.config.dtype)
    assert_close(
        layer(x), reference.forward(layer.config, portable.read_weights(), x), reference.tolerance(layer.config)
    )


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("quantization", [*FORMATS[1:], *OPTIONS], ids=str)
def test_state_dicts_move_between_vendors(ascend, quantization, assign):
    config = dataclasses.replace(CONFIG, quantization=quantization)
    portable, layer = CPU.layer(config)[0], mb.MoELayer(config, "cpu", ascend("A5").backend)
    layer.load_state_dict(portable.state_dict(), assign=assign)
    assert_computes(layer, portable)
    assert_same(layer.state_dict(), portable.state_dict())
    assert_same(layer.read_weights(), portable.read_weights())


def test_a_state_dict_remembers_what_was_not_loaded(ascend):
    layer, weights = mb.MoELayer(CONFIG, "cpu", ascend("A2").backend), CPU.layer(CONFIG)[1]
    layer.load_weights(**{name: tensor for name, tensor in weights.items() if name != "down"})
    for other in (CPU.layer(CONFIG)[0], ascend("A2").layer(CONFIG)[0]):
        other.load_state_dict(layer.state_dict())
        assert other.unloaded.names == ("down",)
        assert other.experts.down_scale[:, 0, 0].isnan().all()


def test_a_bad_state_dict_changes_nothing(ascend):
    layer, _ = ascend("A2").layer(CONFIG)
    before, state = layer.state_dict(), layer.state_dict()
    state["experts.gate_up"].zero_()
    state["experts.down_scale"][1, 2] = torch.inf
    with pytest.raises(ValueError, match=r"experts\.down_scale holds a scale that is not finite"):
        layer.load_state_dict(state)
    del state["experts.down_scale"]
    with pytest.raises(ValueError, match="loads whole or not at all"):
        layer.load_state_dict(state, strict=False)
    assert_same(layer.state_dict(), before)


@pytest.mark.parametrize("quantization", ["w8a8-int8", "w4a16", mb.Quantization("w4a8", group_size=256)], ids=str)
@pytest.mark.parametrize("chip", ["A2", "A5"])
def test_a_state_dict_in_the_layout_of_release_0_1_0_loads(ascend, chip, quantization):
    """That release saved the operators' tensors, with no exact scales. Its A5 had the A2's layout for these sizes."""
    config = mb.MoEConfig(256, 256, 2, 1, dtype=torch.float16, quantization=quantization)
    portable, weights = CPU.layer(config)
    old, layer = ascend("A2").layer(config, weights)[0], mb.MoELayer(config, "cpu", ascend(chip).backend)
    layer.load_state_dict({key: tensor for key, tensor in old.parts.tensors().items() if "_exact" not in key})
    assert_computes(layer, portable)


def test_a_conversion_repacks_the_weights_and_keeps_the_parameters(ascend):
    (portable, weights), backends = CPU.layer(CONFIG), [ascend("A2").backend, CPU.backend, ascend("A5").backend]
    layer = ascend("A3").layer(CONFIG, weights)[0].requires_grad_()
    bias, select = layer.experts.down_bias, lifecycle.select
    for backend, dtype in zip(backends, [torch.float16, torch.bfloat16, torch.float16], strict=True):
        with mock.patch.object(lifecycle, "select", lambda specs, device, _, to=backend: select(specs, device, to)):
            layer.to(dtype)  # there is one device here, so a new dtype stands in for another vendor's
        assert layer.backend.name == getattr(backend, "name", backend)
        assert layer.experts.down_bias is bias
        assert bias.requires_grad
        assert_same(layer.state_dict(), portable.to(dtype).state_dict())
        assert_computes(layer, portable)


def test_a_conversion_that_fails_changes_nothing(ascend):
    layer, _ = ascend("A2").layer(CONFIG)
    x = torch.randn(3, 96).bfloat16()
    before, names = layer(x), list(layer.experts.weights)
    with mock.patch.object(GroupedExperts, "_apply", side_effect=MemoryError), pytest.raises(MemoryError):
        layer.half()
    layer.requires_grad_()(x).sum().backward()
    with pytest.raises(mb.BackendError, match=r"call zero_grad\(\) first"):
        layer.half()
    assert list(layer.experts.weights) == names
    assert torch.equal(layer(x), before)


def test_a_model_with_gradients_is_refused_before_any_module_is_converted(ascend):
    model = small_model("gpt_oss").bfloat16()
    mb.accelerate(model, quantization="w8a8-int8", backend=ascend("A2").backend)
    bias = model.model.layers[1].mlp.layer.experts.down_bias
    bias.grad = torch.zeros_like(bias)
    with pytest.raises(mb.BackendError, match=r"call zero_grad\(\) first"):
        model.half()
    assert model.model.embed_tokens.weight.dtype == model.model.layers[0].mlp.layer.config.dtype == torch.bfloat16


def test_a_model_is_saved_and_opened_on_another_backend(ascend, tmp_path):
    model = small_model("qwen3_moe").bfloat16()
    mb.accelerate(model, quantization="w8a8-int8", backend=ascend("A2").backend)
    other = small_model("qwen3_moe").bfloat16()
    stock = {name: tensor.clone() for name, tensor in other.state_dict().items()}
    mb.accelerate(other, quantization="w8a8-int8", backend="portable")
    model.load_state_dict(stock)
    model.save_pretrained(tmp_path)
    assert_same(mb.load_model(tmp_path, backend="portable").state_dict(), other.state_dict())


def shards_make_a_whole_checkpoint(folder):
    config = dataclasses.replace(CONFIG, intermediate_size=128, shared_intermediate_size=0, quantization=OPTIONS[0])
    portable, weights = CPU.layer(config)
    for layout in (Layout(experts=2), Layout(tensor=2)):
        layer = parallel_layer(on_model("A5"), config, weights, mb.Parallel(*layout.groups()))
        dcp.save(layer.state_dict(), checkpoint_id=folder / str(layout))
        dcp.load(state := mb.MoELayer(config, "cpu", "portable").state_dict(), checkpoint_id=folder / str(layout))
        assert_same(state, portable.state_dict())


def test_shards_make_a_whole_checkpoint(tmp_path):
    run_ranks(2, shards_make_a_whole_checkpoint, tmp_path)
