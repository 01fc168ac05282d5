"""Adapters in a layer."""

import copy
import dataclasses

import pytest
import torch

import moe_backends as mb
from moe_backends import chunks, reference
from moe_backends.backend import Capabilities
from moe_backends.lora.factors import Factors, LayerAdapter
from moe_backends.portable.backend import PortableBackend
from moe_backends.testing.adapters import mixed_adapters, mixed_reference, random_adapter
from moe_backends.testing.subject import Subject
from tests.support.cases import EVERY_OPTION, Target, assert_close, column
from tests.support.ranks import Layout, parallel_layer, run_ranks

CPU = Target("portable", torch.device("cpu"))
SMALL = mb.MoEConfig(32, 16, 4, 2, dtype=torch.float32)


def one_entry(experts, chosen):
    """Return factors that add 1 to the first entry of the chosen experts' matrices."""
    a, b = torch.zeros(experts, 1, 128), torch.zeros(experts, 128, 1)
    a[chosen, 0, 0] = b[chosen, 0, 0] = 1
    return Factors(a, b)


def test_an_update_to_one_experts_down(target):
    layer, _, x = target.probe(2)
    slot = layer.add_adapter(LayerAdapter(4, down=one_entry(4, 3)))
    y = layer(x, routes=target.routes([[0, 3]] * 2, [[0.5, 0.5]] * 2), adapter_ids=target.tensor([slot, -1]))
    assert column(y) == pytest.approx([3.0, 2.5])


def test_an_update_to_up_leaves_the_gate_alone(target):
    layer, weights, x = target.probe(top_k=1)
    weights["gate_up"][:, [0, 128], 0] = 1
    layer.load_weights(**weights)
    slot = layer.add_adapter(LayerAdapter(1, up=one_entry(1, 0), is_partial=True))
    outputs = [layer(x, routes=target.routes([[e]], [[1.0]]), adapter_ids=target.tensor([slot])) for e in (0, 1)]
    assert column(torch.cat(outputs)) == pytest.approx([1.4621, 2 * 0.73106], abs=1e-4)


@pytest.mark.parametrize(
    "config",
    [
        EVERY_OPTION,
        dataclasses.replace(
            SMALL, activation="relu2", router=mb.RouterConfig(weight_on_input=True), dtype=torch.float16
        ),
        *(mb.MoEConfig(64, 32, 3, 2, quantization=name) for name in (None, "fp8-block", "w4a16")),
    ],
    ids=["every option", "no gate", "bfloat16", "fp8-block", "w4a16"],
)
def test_each_row_of_a_mixed_batch_gets_its_own_adapter(target, config):
    mixed_adapters(Subject.find(target.backend, target.device), config, [9])


def test_the_portable_backends_batched_path(monkeypatch):
    from moe_backends.portable import experts

    monkeypatch.setattr(experts, "per_expert_sum", experts.batched_sum)
    config = dataclasses.replace(SMALL, router=mb.RouterConfig(weight_on_input=True), quantization="w8a8-int8")
    mixed_adapters(Subject.find("portable", "cpu"), config)


def test_a_long_batch_is_chunked(target, monkeypatch):
    monkeypatch.setattr(chunks, "MAX_TOKENS", 3)
    mixed_adapters(Subject.find(target.backend, target.device), SMALL, [7])


def test_adapters_are_added_and_removed_in_place_within_the_reserved_rank():
    (layer, _), x = CPU.layer(SMALL), torch.randn(3, 32)
    base, keys = layer(x), list(layer.state_dict())
    layer.reserve_adapters(40)
    addresses = [tensor.data_ptr() for tensor in layer.adapters.buffers()]
    assert [layer.add_adapter(random_adapter(SMALL, rank)) for rank in (8, 30)] == [0, 1]
    layer.remove_adapter(0)
    assert layer.add_adapter(random_adapter(SMALL, 34)) == 0
    assert addresses == [tensor.data_ptr() for tensor in layer.adapters.buffers()]
    assert (torch.equal(layer(x), base), list(layer.state_dict())) == (True, keys)
    layer.adapters.is_captured = True
    with pytest.raises(RuntimeError, match="summed rank of 65, but a graph was captured when only 64 was reserved"):
        layer.add_adapter(random_adapter(SMALL, 1))


def test_an_id_with_no_adapter_is_an_error_or_nan(target, monkeypatch):
    (layer, _), x = target.layer(SMALL), target.randn(4, 32)
    ids = target.tensor([-1, 0, 2**40, -7])
    if x.is_cpu:
        with pytest.raises(ValueError, match=r"slot -7 holds no adapter; those in use are \[\]"):
            layer(x, adapter_ids=ids)
    monkeypatch.setattr("moe_backends.layer.call.is_free_to_read", lambda tensor: False)
    assert layer(x, adapter_ids=ids).isnan().any(1).tolist() == [False, True, True, True]
    layer.add_adapter(LayerAdapter(4, down=random_adapter(SMALL, 2).down))
    assert layer(x, adapter_ids=ids).isnan().any(1).tolist() == [False, False, True, True]


def test_an_adapter_that_does_not_fit_is_refused_before_anything_changes():
    layer, good = CPU.layer(SMALL)[0], random_adapter(SMALL, 2)
    for adapter, message in [
        (random_adapter(dataclasses.replace(SMALL, num_logical_experts=3), 2), "has 3 experts, and this layer 4"),
        (dataclasses.replace(good, down=good.up), r"has shape \[16, 32\] for down; this layer needs \[32, 16\]"),
        (dataclasses.replace(good, up=Factors(good.up.a / 0, good.up.b)), "value in up that is not finite"),
        ({0: good}, "must be a LayerAdapter"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            layer.add_adapter(adapter)
    assert layer.adapters is None
    for activation, message in [("relu2", "has a gate"), ("swiglu_oai", "interleaved=True or False")]:
        with pytest.raises(ValueError, match=message):
            CPU.layer(dataclasses.replace(SMALL, activation=activation))[0].add_adapter(
                dataclasses.replace(good, order_is_guessed=True)
            )
    with pytest.raises(ValueError, match=r"needs one for each token, \[3\]"):
        layer(torch.randn(3, 32), adapter_ids=torch.tensor([-1]))


def test_a_backend_without_adapters_refuses_by_name():
    config, backend = mb.MoEConfig(64, 64, 4, 2), PortableBackend()
    features = backend.probe(CPU.device).features - {"lora"}
    backend.probe = lambda device: Capabilities(features, "no adapters")
    with pytest.raises(mb.BackendError, match="does not support lora"):
        Target(backend, CPU.device).layer(config)[0].add_adapter(random_adapter(config, 2))


def test_adapters_follow_a_cast_a_copy_the_compiler_and_gradients(target):
    (layer, weights), adapter = target.layer(SMALL), random_adapter(SMALL, 3)
    x, logits, ids = target.randn(5, 32), target.randn(5, 4), target.tensor([layer.add_adapter(adapter), -1, 0, 0, -1])
    want = mixed_reference(SMALL, weights, {0: adapter}, x.requires_grad_(), logits, ids)
    torch.compiler.reset()
    for call in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        y = call(x, logits, adapter_ids=ids)
        assert_close(y, want)
        assert_close(*(torch.autograd.grad(each.square().sum(), x, retain_graph=True)[0] for each in (y, want)))
    assert_close(copy.deepcopy(layer).half()(x.detach().half(), logits, adapter_ids=ids), want)


def test_an_adapter_that_overflows_in_a_cast_affects_only_its_own_rows(target):
    layer, good = target.layer(SMALL)[0], random_adapter(SMALL, 2)
    layer.add_adapter(dataclasses.replace(good, up=Factors(good.up.a, good.up.b * 1e6)))
    layer.add_adapter(good)
    x, ids = target.randn(3, 32).half(), target.tensor([0, 1, -1])
    assert layer.half()(x, adapter_ids=ids).isfinite().all(1).tolist() == [False, True, True]
    layer.remove_adapter(0)
    layer.add_adapter(LayerAdapter(4, down=good.down))
    assert layer(x, adapter_ids=ids).isfinite().all()


def on_ranks(layout):
    for quantization in (None, "w8a8-int8"):
        config = dataclasses.replace(EVERY_OPTION, quantization=quantization)
        whole, weights = CPU.layer(config)
        adapters = {slot: random_adapter(config, 2 + slot, bool(slot), slot) for slot in (0, 1)}
        for parallel in [*layout.every_way(), *layout.every_way(capacity=6)[1:]]:
            layer, (own, total) = (
                parallel_layer(CPU, config, weights, parallel),
                layout.own_rows(parallel, [5, 2, 0, 3]),
            )
            for adapter in adapters.values():
                layer.add_adapter(adapter)
            layer.rebalance(mb.Placement([5, 4, 3, 2, 1, 0, 4, 5], layout.experts))
            x, logits, ids = (
                torch.randn(total, 40),
                torch.randn(total, 6),
                torch.tensor([0, 1, -1, 1, 0, -1, -1, 1, 0, 0])[:total],
            )
            want = mixed_reference(config, whole.read_weights(), adapters, x, logits, ids)
            y = layer(x[own], logits[own], adapter_ids=ids[own] if (ids[own] >= 0).any() else None)
            assert_close(y, want[own], reference.tolerance(config))


def test_every_dispatcher_and_a_rebalance():
    run_ranks(4, on_ranks, Layout(2, 2))


@pytest.mark.gpu
def test_a_captured_graph_sees_added_and_removed_adapters():
    config = mb.MoEConfig(256, 128, 8, 2)
    gpu = Target("cuda", torch.device("cuda", 0))
    (layer, weights), x, logits = gpu.layer(config), gpu.randn(9, 256, dtype=config.dtype), gpu.randn(9, 8)
    layer.reserve_adapters(32)
    ids = torch.full((9,), -1, device="cuda")
    layer(x, logits, adapter_ids=ids)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(x, logits, adapter_ids=ids)
    for rank in (4, 32):
        adapter = random_adapter(config, rank, seed=rank)
        ids[::2] = slot = layer.add_adapter(adapter)
        graph.replay()
        assert_close(y, mixed_reference(config, weights, {slot: adapter}, x, logits, ids))
        layer.remove_adapter(slot)
    with pytest.raises(RuntimeError, match="a graph was captured"):
        layer.add_adapter(random_adapter(config, 33))
