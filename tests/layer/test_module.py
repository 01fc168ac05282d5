"""The layer as an nn.Module: casts, copies and state dicts."""

import copy
import dataclasses

import pytest
import safetensors.torch
import torch

import moe_backends as mb
from moe_backends import reference
from moe_backends.checkpoints.schema import expected_tensors
from moe_backends.testing.weights import random_tensors
from tests.support.cases import EVERY_OPTION, Target, assert_close

SHUFFLED = mb.Placement([5, 3, 3, 0, 1, 4, 2, 3])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_routing_stays_float32_under_a_cast(target, dtype):
    layer, weights, x = target.check(EVERY_OPTION, 9)
    torch.nn.Sequential(layer).to(dtype)
    assert layer.config.dtype == layer.experts.down.dtype == layer.shared.down.dtype == dtype
    assert torch.equal(layer.router.selection_bias, weights["selection_bias"])
    assert torch.equal(layer.router.router, weights["router"])
    assert_close(layer(x.to(dtype)), reference.forward(EVERY_OPTION, weights, x.to(dtype)))


def test_the_router_and_the_expert_map_keep_their_released_names():
    layer = mb.MoELayer(EVERY_OPTION, "cpu")
    assert layer.router is layer.gates
    assert layer.expert_map is layer.slot_map


def test_an_unsupported_cast_changes_nothing(target):
    layer, _, x = target.check(EVERY_OPTION, 3)
    want = layer(x)
    with pytest.raises(ValueError, match="dtype"):
        layer.double()
    assert torch.equal(layer(x), want)


def test_a_state_dict_carries_the_placement(target):
    layer, _, x = target.check(EVERY_OPTION, 9)
    want = layer(x)
    layer.rebalance(SHUFFLED)
    other = torch.nn.Sequential(mb.MoELayer(EVERY_OPTION, target.device, target.backend))
    other.load_state_dict(safetensors.torch.load(safetensors.torch.save(torch.nn.Sequential(layer).state_dict())))
    assert other[0].placement == SHUFFLED
    assert_close(other(x), want)


@pytest.mark.parametrize("name", expected_tensors(EVERY_OPTION))
def test_a_tensor_that_was_never_loaded_does_not_come_back_from_a_state_dict(name):
    layer, other = mb.MoELayer(EVERY_OPTION, "cpu"), mb.MoELayer(EVERY_OPTION, "cpu")
    weights = random_tensors(EVERY_OPTION, torch.device("cpu"))
    other.load_weights(**weights)
    layer.load_weights(**weights | {name: None})
    other.load_state_dict(layer.state_dict())
    with pytest.raises(RuntimeError, match=f"^{name} not loaded"):
        other(torch.ones(1, 40))


def test_a_cast_of_every_buffer_leaves_the_tables_alone(target):
    layer, weights, x = target.check(EVERY_OPTION, 9)
    assert_close(layer.type(torch.float16)(x.half()), reference.forward(EVERY_OPTION, weights, x.half()))
    assert layer.expert_load().dtype == torch.int64


def test_a_layer_follows_a_meta_default_device():
    with torch.device("meta"):
        assert mb.MoELayer(EVERY_OPTION).experts.down.is_meta


def test_a_deep_copy_is_independent(target):
    layer, weights, x = target.check(EVERY_OPTION, 3)
    want, duplicate = layer(x), copy.deepcopy(layer)
    layer.load_weights(down=-weights["down"])
    assert torch.equal(duplicate(x), want)


def test_loading_from_the_layers_own_slots(target):
    layer, weights, x = target.check(dataclasses.replace(EVERY_OPTION, num_redundant_experts=0), 9)
    layer.rebalance(mb.Placement([5, 4, 3, 2, 1, 0]))
    layer.load_weights(down=layer.experts.down)
    assert_close(layer(x), reference.forward(layer.config, {**weights, "down": weights["down"].flip(0)}, x))


@pytest.mark.parametrize("assign", [False, True])
def test_building_on_the_meta_device(assign):
    source = mb.MoELayer(EVERY_OPTION, "cpu")
    source.load_weights(**random_tensors(EVERY_OPTION, torch.device("cpu")))
    source.rebalance(SHUFFLED)
    layer, x = mb.MoELayer(EVERY_OPTION, "meta"), torch.randn(5, 40)
    if not assign:
        layer.to_empty(device="cpu")
    layer.load_state_dict(source.state_dict(), assign=assign)
    assert torch.equal(layer(x), source(x))
    assert torch.equal(layer.expert_load(), source.expert_load())


def test_a_layer_built_in_inference_mode_works_outside_it(target):
    with torch.inference_mode():
        layer, weights, x = target.check(EVERY_OPTION, 3)
        layer.half().float()
    layer.load_weights(**weights)
    assert_close(layer(x.clone()), reference.forward(EVERY_OPTION, weights, x))


def test_to_empty_forgets_the_weights(target):
    layer, _, x = target.check(EVERY_OPTION, 3)
    torch.nn.Sequential(layer).to_empty(device=target.device)
    with pytest.raises(RuntimeError, match="not loaded"):
        layer(x)
    assert not layer.expert_load().any()


def test_a_state_dict_is_checked_before_anything_changes(target):
    layer, _, x = target.check(EVERY_OPTION, 3)
    state = copy.deepcopy(layer.state_dict())
    layer.rebalance(SHUFFLED)
    want = layer(x)
    with pytest.raises(ValueError, match="logical_ids"):
        layer.load_state_dict({"experts.down": state["experts.down"]}, strict=False)
    state["gates.selection_bias"][1] = torch.nan
    with pytest.raises(ValueError, match="selection_bias holds NaN"):
        layer.load_state_dict(state)
    assert torch.equal(layer(x), want)


def test_a_layer_moves_while_accelerate_has_offloaded_its_records():
    layer, _, x = Target(None, torch.device("cpu")).check(mb.MoEConfig(32, 32, 4, 2, quantization="w4a16"), 3)
    want, layer.packing = layer(x), layer.packing.to("meta")
    assert torch.equal(layer.to("cpu")(x), want)
    assert layer.packing.is_meta
