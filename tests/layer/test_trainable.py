"""A layer's trainable adapter, and reading adapters back."""

import copy
import dataclasses
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import moe_backends as mb
from moe_backends import reference
from moe_backends.lora.factors import Factors, LayerAdapter, named_factors, with_factors
from moe_backends.testing.adapters import _updates, mixed_reference, random_adapter
from tests.support.cases import EVERY_OPTION, Target, assert_close
from tests.support.ranks import Layout, parallel_layer, run_ranks

CPU = Target("portable", torch.device("cpu"))
SMALL = mb.MoEConfig(32, 16, 4, 2, dtype=torch.float32)


def inputs(config, tokens=9, device="cpu"):
    x, grad = torch.randn(2, tokens, config.hidden_size).to(device, config.dtype)
    return x, torch.randn(tokens, config.counts.num_router_columns).to(device), grad


def factors_of(layer):
    return dict(layer.adapters.trainable.named_parameters())


def reference_gradients(config, weights, adapter, x, logits, grad):
    """Return the float64 output, and the gradients of the input and of each factor."""
    leaves = {
        name: tensor.double().requires_grad_() for name, tensor in (named_factors(adapter) | {"x": x.cpu()}).items()
    }
    updates = _updates(config, with_factors(adapter, leaves))
    y = reference.forward(config, weights, leaves["x"], router_logits=logits.cpu(), updates=updates)
    return y.detach(), dict(
        zip(leaves, torch.autograd.grad(y, list(leaves.values()), grad.cpu().double()), strict=True)
    )


def assert_same_adapter(got, want):
    assert {role: f.scale for role, f in got.projections.items()} == {r: f.scale for r, f in want.projections.items()}
    got, want = named_factors(got), named_factors(want)
    assert got.keys() == want.keys()
    assert all(torch.equal(got[name].cpu().float(), want[name].float()) for name in want)


@pytest.mark.parametrize(
    ("config", "shared_outer"),
    [
        (EVERY_OPTION, False),
        (dataclasses.replace(SMALL, activation="relu2", router=mb.RouterConfig(weight_on_input=True)), True),
        (mb.MoEConfig(64, 32, 3, 2), True),
        (mb.MoEConfig(64, 32, 3, 2, quantization="w4a16"), False),
        (mb.MoEConfig(64, 32, 3, 2, quantization="mxfp4", dtype=torch.float32), True),
        (mb.MoEConfig(64, 32, 3, 2, quantization="w8a8-int8", dtype=torch.float32), False),
    ],
    ids=["every option", "no gate", "bfloat16", "w4a16", "mxfp4", "w8a8-int8"],
)
def test_gradients_match_autograd_on_the_reference(target, config, shared_outer):
    config = dataclasses.replace(config, num_redundant_experts=0)
    layer, adapter = target.layer(config)[0], random_adapter(config, 3, shared_outer)
    slot, (x, logits, grad) = layer.add_adapter(adapter, trainable=True), inputs(config, device=target.device)
    want, gradients = reference_gradients(config, layer.read_weights(), adapter, x, logits, grad)
    y = layer(x.requires_grad_(), logits, adapter_ids=target.tensor([slot] * len(x)))
    y.backward(grad)
    assert_close(y, want, reference.tolerance(config))
    for name, leaf in (factors_of(layer) | {"x": x}).items():
        assert_close(leaf.grad, gradients[name], 2 * reference.tolerance(config))
    assert {each.dtype for each in factors_of(layer).values()} == {torch.float32}


def test_it_is_served_beside_frozen_adapters_and_learns_only_from_its_own_tokens():
    (layer, weights), (x, logits, grad) = CPU.layer(SMALL), inputs(SMALL, 12)
    adapters = {slot: random_adapter(SMALL, rank, slot == 1, slot) for slot, rank in enumerate([5, 3, 40])}
    for slot, adapter in adapters.items():  # the last one makes the pool grow
        assert layer.add_adapter(adapter, trainable=slot == 1) == slot
    ids = torch.arange(12) % 4 - 1
    y = layer(x, logits, adapter_ids=ids)
    y.backward(grad)
    assert_close(y, mixed_reference(SMALL, weights, adapters, x, logits, ids))
    _, gradients = reference_gradients(SMALL, weights, adapters[1], *(each[ids == 1] for each in (x, logits, grad)))
    for name, factor in factors_of(layer).items():
        assert_close(factor.grad, gradients[name])
    for slot, adapter in adapters.items():
        assert_same_adapter(layer.read_adapter(slot), adapter)

    layer.remove_adapter(1)
    ids[ids == 1] = -1
    assert (layer.adapters.slots, list(layer.adapters.parameters())) == ({0, 2}, [])
    assert_close(layer(x, logits, adapter_ids=ids), mixed_reference(SMALL, weights, adapters, x, logits, ids))


def test_only_the_parameters_are_kept_and_saved():
    (layer, _), (x, logits, _) = CPU.layer(SMALL), inputs(SMALL)
    keys, base, none = set(layer.state_dict()), layer(x, logits), torch.full([len(x)], -1)
    for _ in range(2):
        assert layer.add_adapter(random_adapter(SMALL, 3, shared_outer=True), trainable=True) == 0
        assert not any(each.numel() for each in layer.adapters.buffers() if each.dim() == 3)
        assert {key: list(each.shape) for key, each in layer.state_dict().items() if key not in keys} == {
            "adapters.trainable.gate_up_lora_a": [1, 3, 32],
            "adapters.trainable.gate_lora_b": [4, 16, 3],
            "adapters.trainable.up_lora_b": [4, 16, 3],
            "adapters.trainable.down_lora_a": [4, 3, 16],
            "adapters.trainable.down_lora_b": [1, 32, 3],
        }
        layer.remove_adapter(0)
        assert set(layer.state_dict()) == keys
        assert_close(layer(x, logits, adapter_ids=none), base)


def test_any_adapter_can_be_trained():
    (layer, weights), (x, logits, grad), full = CPU.layer(SMALL), inputs(SMALL), random_adapter(SMALL, 2)
    for adapter in [
        LayerAdapter(4, down=full.down),
        LayerAdapter(4, up=full.up),
        LayerAdapter(4, full.gate, Factors(full.gate.a, full.up.b[:1], 2.0), random_adapter(SMALL, 33).down),
    ]:
        slot = layer.add_adapter(adapter, trainable=True)
        layer(x, logits, adapter_ids=torch.full([len(x)], slot)).backward(grad)
        _, gradients = reference_gradients(SMALL, weights, adapter, x, logits, grad)
        for name, factor in factors_of(layer).items():
            assert_close(factor.grad, gradients[name])
        assert_same_adapter(layer.read_adapter(slot), adapter)
        layer.remove_adapter(slot)


def test_torchs_modes_and_copies_give_the_same_gradients():
    (layer, weights), (x, logits, grad), adapter = CPU.layer(SMALL), inputs(SMALL), random_adapter(SMALL, 3, True)
    with torch.inference_mode():
        slot = layer.add_adapter(adapter, trainable=True)
    ids, (want, gradients) = torch.full([len(x)], slot), reference_gradients(SMALL, weights, adapter, x, logits, grad)
    rebalanced = copy.deepcopy(layer)
    rebalanced.rebalance(mb.Placement([2, 0, 3, 1]))
    assert_same_adapter(rebalanced.read_adapter(slot), adapter)

    def check(module, call, limit=1e-5):
        module.zero_grad()
        y = call(x.to(module.config.dtype), logits, adapter_ids=ids)
        y.backward(grad.to(y.dtype))
        assert_close(y, want, limit)
        for name, factor in factors_of(module).items():
            assert_close(factor.grad, gradients[name], limit)

    check(layer, torch.compile(layer, fullgraph=True, backend="aot_eager"))
    check(layer, lambda *arguments, **keywords: checkpoint(layer, *arguments, use_reentrant=False, **keywords))
    check(layer, torch.autocast("cpu", torch.bfloat16)(layer), 2e-2)
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        check(other, other)
    half = copy.deepcopy(layer).half()
    check(half, half, 1e-2)
    assert {each.dtype for each in factors_of(half).values()} == {torch.float16}
    with torch.inference_mode():
        assert_close(layer(x, logits, adapter_ids=ids), want)


def test_what_cannot_be_trained_is_refused_before_anything_changes():
    layer, adapter = CPU.layer(SMALL)[0], random_adapter(SMALL, 2)
    with pytest.raises(ValueError, match="meta device"):
        mb.MoELayer(SMALL, "meta").add_adapter(adapter, trainable=True)
    with pytest.raises(TypeError, match="trainable must be a bool"):
        layer.add_adapter(adapter, trainable="yes")
    with pytest.raises(ValueError, match="slot 0 holds no adapter"):
        layer.read_adapter(0)
    layer.reserve_adapters(8)
    layer.adapters.is_captured = True
    with pytest.raises(RuntimeError, match="add the trainable one before capturing"):
        layer.add_adapter(adapter, trainable=True)
    layer.adapters.is_captured = False
    layer.add_adapter(adapter, trainable=True)
    with pytest.raises(ValueError, match="has a trainable adapter already, in slot 0"):
        layer.add_adapter(adapter, trainable=True)
    layer.adapters.is_captured = True
    with pytest.raises(RuntimeError, match="captured graph reads the trainable adapter"):
        layer.remove_adapter(0)
    assert layer.adapters.slots == {0}


def _ranks_hold_parts_and_read_the_whole():
    config = dataclasses.replace(SMALL, num_logical_experts=3, num_redundant_experts=2)
    weights, (x, logits, _) = CPU.layer(config)[1], inputs(config)
    adapters = {0: random_adapter(config, 3), 1: random_adapter(config, 2, True, seed=1)}
    ids = torch.arange(len(x)) % 3 - 1
    for layout in (Layout(4), Layout(2, 2), Layout(1, 4)):
        for trained in adapters:
            layer = parallel_layer(CPU, config, weights, mb.Parallel(*layout.groups(), "replicated"))
            for slot, adapter in adapters.items():
                layer.add_adapter(adapter, trainable=slot == trained)
            assert factors_of(layer)["up_lora_b"].shape[:2] == (len(layer.parts.layout.slots), 16 // layout.tensor)
            layer.rebalance(mb.Placement([2, 1, 1, 0, 2], layout.experts))
            with torch.no_grad():
                y = layer(x, logits, adapter_ids=ids)
            assert_close(y, mixed_reference(config, weights, adapters, x, logits, ids))
            for slot, adapter in adapters.items():
                assert_same_adapter(layer.read_adapter(slot), adapter)

    # Under DDP each rank has the whole layer and its own tokens, and the gradients are averaged.
    (layer, weights), (x, logits, grad) = CPU.layer(SMALL), inputs(SMALL, 8)
    adapter, own = random_adapter(SMALL, 3, True), slice(2 * dist.get_rank(), 2 * dist.get_rank() + 2)
    slot = layer.add_adapter(adapter, trainable=True)
    wrapped, (_, gradients) = (
        DistributedDataParallel(layer),
        reference_gradients(SMALL, weights, adapter, x, logits, grad),
    )
    for _ in range(2):
        layer.zero_grad()
        wrapped(x[own], logits[own], adapter_ids=torch.full([2], slot)).backward(grad[own])
    for name, factor in factors_of(layer).items():
        assert_close(4 * factor.grad, gradients[name])


def test_on_four_ranks():
    run_ranks(4, _ranks_hold_parts_and_read_the_whole)
