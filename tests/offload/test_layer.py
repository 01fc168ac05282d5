"""A layer with offloaded experts, called eagerly."""

import copy
import dataclasses
import math
import pickle
from unittest import mock

import pytest
import torch

import moe_backends as mb
from moe_backends import reference
from moe_backends.offload import residents, streaming
from moe_backends.offload.host import host_runner
from moe_backends.testing.adapters import mixed_reference, random_adapter
from moe_backends.testing.weights import random_tensors
from tests.offload.layers import CONFIG, check, expected, favour, offloaded, tokens_for
from tests.support.cases import EVERY_OPTION, QUANTIZATIONS, assert_close


@pytest.mark.parametrize("count", [0, 4, 11])
def test_any_number_of_residents_gives_the_reference(device, count):
    layer = offloaded(device, residents=count)
    check(layer)
    assert layer(tokens_for(layer, 0)).shape == (0, 64)
    assert layer.resident_experts == tuple(range(count))
    assert layer.expert_load().sum() == 80 * CONFIG.top_k
    assert {tensor.device.type for tensor in layer.experts.weights.values()} == {"cpu"}
    assert layer.router.weights["router"].device == device


@pytest.mark.parametrize("quantization", QUANTIZATIONS, ids=str)
def test_every_format(device, quantization):
    check(offloaded(device, mb.MoEConfig(128, 64, 5, 2, quantization=quantization), 2), (9, 70))


@pytest.mark.parametrize("count", [0, 2])
def test_shared_redundant_and_zero_experts(device, count):
    check(offloaded(device, EVERY_OPTION, count))
    check(offloaded(device, dataclasses.replace(CONFIG, num_zero_experts=2), count))


def test_each_side_runs_only_its_own_experts(device):
    layer = offloaded(device)
    host = host_runner(layer.experts.runner).experts
    with mock.patch.object(host, "run", wraps=host.run) as run:
        layer(tokens_for(layer, 49))
        assert set(run.call_args.args[2].ids.unique().tolist()) == {-1, *range(4, 11)}
        layer(tokens_for(layer, 50))
    assert run.call_count == 1


@pytest.mark.parametrize("count", [6, 60])
def test_a_bad_row_touches_no_other(device, count):
    layer, mask = offloaded(device), torch.arange(count, device=device) != 1
    x = tokens_for(layer, count)
    want, x[:2] = layer(x), math.nan
    y = layer(x, token_mask=mask)
    assert y[0].isnan().all()
    assert not y[1].any()
    assert_close(y[2:], want[2:])


def test_residents_follow_the_load_and_are_swapped_in_place(device):
    layer = offloaded(device)
    copies = [
        tensor.data_ptr() for _, weights in [next(layer.experts.offloaded.variants())] for tensor in weights.values()
    ]
    favour(layer, [9, 9, 7, 1])
    mb.update_residents(layer, reset=True)
    assert layer.resident_experts == (0, 1, 7, 9)  # of the idle experts, a present resident stays
    assert not layer.expert_load().any()
    assert copies == [tensor.data_ptr() for tensor in next(layer.experts.offloaded.variants())[1].values()]
    check(layer)


def test_an_interrupted_swap_changes_nothing(device, monkeypatch):
    layer, copy_slots, calls = offloaded(device), residents.copy_slots, []
    favour(layer, [5, 6, 7, 8])
    want = layer(x := tokens_for(layer, 1)), layer(x.repeat(60, 1))

    def interrupted(source, target, pairs):
        calls.append(copy_slots({"down": source["down"]} if not calls else source, target, pairs))
        if len(calls) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(residents, "copy_slots", interrupted)
    with pytest.raises(KeyboardInterrupt):
        mb.update_residents(layer)
    assert layer.resident_experts == (0, 1, 2, 3)
    assert all(map(torch.equal, want, (layer(x), layer(x.repeat(60, 1)))))
    check(layer)


def load_state(layer, assign):
    (other := mb.MoELayer(layer.config, layer.device)).load_weights(**random_tensors(layer.config, layer.device))
    other.rebalance(mb.Placement(list(reversed(range(11)))))
    layer.load_state_dict(other.state_dict(), assign=assign)


CHANGES = {
    "load_weights": lambda layer: layer.load_weights(down=torch.randn(11, 64, 32)),
    "load_state_dict": lambda layer: load_state(layer, False),
    "assign": lambda layer: load_state(layer, True),
    "rebalance": lambda layer: layer.rebalance(mb.Placement([*range(3, 11), 0, 1, 2])),
    "a write in place": lambda layer: layer.experts.down.mul_(2),
    "a write to the state dict": lambda layer: layer.state_dict()["experts.down"].mul_(2),
    "an unseen write": lambda layer: (layer.experts.down.data.mul_(2), mb.update_residents(layer)),
    "a new parameter": lambda layer: setattr(layer.experts, "down", torch.nn.Parameter(torch.randn(11, 64, 32), False)),
    "a cast": lambda layer: layer.bfloat16(),
    "a move to the same device": lambda layer: layer.to(layer.device),
    "a move to the CPU": lambda layer: layer.cpu(),
}


@pytest.mark.parametrize("is_inference", [False, True])
@pytest.mark.parametrize("name", CHANGES)
def test_the_residents_follow_a_change(device, name, is_inference):
    check(layer := offloaded(device), [9])
    with torch.inference_mode(is_inference):
        CHANGES[name](layer)
        check(layer)
    assert layer.experts.down.is_cpu
    assert layer.device.type == ("cpu" if name == "a move to the CPU" else device.type)


@pytest.mark.parametrize("quantization", [None, "w4a16"])
def test_its_state_dict_is_that_of_an_ordinary_layer(device, quantization):
    config = dataclasses.replace(EVERY_OPTION, quantization=quantization)
    layer, ordinary = offloaded(device, config), mb.MoELayer(config, device)
    favour(layer, [5, 4])
    mb.update_residents(layer)
    ordinary.load_state_dict(state := layer.state_dict())
    torch.testing.assert_close(ordinary.state_dict(), state, rtol=0, atol=0, check_device=False)
    assert_close(layer(x := tokens_for(layer, 9)), ordinary(x))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copy_is_independent(device, duplicate):
    layer = offloaded(device)
    favour(layer, [7, 8, 9, 10])
    mb.update_residents(layer)
    twin = duplicate(layer)
    assert twin.resident_experts == (7, 8, 9, 10)
    want = layer(x := tokens_for(layer, 9))
    twin.load_weights(down=torch.randn(11, 64, 32))
    check(twin)
    assert torch.equal(layer(x), want)


@pytest.mark.parametrize("quantization", [None, "w4a16"])
def test_adapters_are_in_host_memory_too(device, quantization):
    config = dataclasses.replace(CONFIG, quantization=quantization, dtype=torch.bfloat16)
    layer, adapters = offloaded(device, config), {}
    for seed, rank in enumerate([3, 40]):  # the second makes the pool grow
        adapter = random_adapter(config, rank, seed=seed)
        adapters[layer.add_adapter(adapter)] = adapter
    favour(layer, [7, 8])
    mb.update_residents(layer)
    assert all(tensor.is_cpu for tensor in layer.adapters.buffers())
    weights = {name: tensor.cpu() for name, tensor in layer.read_weights().items()}
    for count in (9, 70):
        x, logits, ids = tokens_for(layer, count), torch.randn(count, 11), torch.arange(count) % 3 - 1
        y = layer(x, logits.to(device), adapter_ids=ids.to(device))
        assert_close(y, mixed_reference(config, weights, adapters, x, logits, ids))
    check(layer, [9])


def test_gradients_pass_through_without_keeping_the_weights(device):
    layer, kept = offloaded(device, dataclasses.replace(CONFIG, shared_intermediate_size=16), 0), []
    (ordinary := mb.MoELayer(layer.config, device)).load_state_dict(layer.state_dict())
    x, found = tokens_for(layer, 9).requires_grad_(), []
    for each in (ordinary, layer):
        tensors = [x, *each.router.requires_grad_().parameters(), *each.shared.requires_grad_().parameters()]
        kept.clear()
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda t: t):
            y = each(x)
        found.append([y, *torch.autograd.grad(y, tensors, x.detach())])
    assert not [tensor for tensor in kept if tensor.shape[1:] == (64, 32)]
    for got, want in zip(found[1], found[0], strict=True):
        assert_close(got, want)


def test_a_backward_pass_after_a_change_is_refused():
    layer = offloaded("cpu", residents=0)
    y = layer(tokens_for(layer, 9).requires_grad_())
    layer.load_weights(down=torch.randn(11, 64, 32))
    with pytest.raises(RuntimeError, match="modified between the forward pass and the backward pass"):
        y.sum().backward()


@torch.no_grad()
def test_layers_share_a_compiled_graph_which_cannot_run_without_them():
    graphs = []
    call = torch.compile(lambda layer, x: layer(x), backend=lambda *given: graphs.append(given) or given[0])
    for layer in [offloaded("cpu") for _ in range(3)]:
        assert_close(call(layer, x := tokens_for(layer, 9)), expected(layer, x))
    ((graph, inputs),) = graphs
    with pytest.raises(RuntimeError, match="without its layer"):
        graph(*[each.clone() for each in inputs])
    torch.compiler.reset()


def test_it_compiles_without_the_hosts_tensors(device):
    layer, inputs = offloaded(device), []

    def backend(graph, examples):
        inputs.extend(examples)
        return graph

    compiled = torch.compile(layer, backend=backend, fullgraph=True)
    with torch.no_grad():
        for count in (9, 70):
            assert_close(compiled(x := tokens_for(layer, count)), expected(layer, x))
            layer.load_weights(down=torch.randn(11, 64, 32))
    assert not [each for each in inputs if isinstance(each, torch.Tensor) and each.dim() == 3]
    torch.compiler.reset()


def test_warming_up_and_measuring(device):
    layer = offloaded(device)
    layer.warm_up(8)
    assert layer.workspace_bytes(70) > layer.workspace_bytes(8) > 0
    check(layer)


def test_an_error_on_the_cpu_is_raised_and_the_next_call_works(device):
    layer = offloaded(device)
    failing = mock.patch.object(host_runner(layer.experts.runner).experts, "run", side_effect=MemoryError)
    with failing, pytest.raises(MemoryError):
        layer(tokens_for(layer, 9))
    check(layer)


def test_the_accelerators_backend_may_be_named(device, monkeypatch):
    monkeypatch.setenv("MOE_BACKEND", "portable")
    check(layer := offloaded(device, dataclasses.replace(CONFIG, top_k=2)))
    assert (layer.backend.name, host_runner(layer.experts.runner).backend.name) == ("portable", "cpu")


@pytest.mark.parametrize(("copy_seconds", "want"), [(0, 16), (100, 121), (math.inf, 2**14)])
def test_streaming_starts_where_the_cpu_takes_longer_than_the_copy(monkeypatch, copy_seconds, want):
    experts = offloaded("cpu").experts
    assert streaming._host_seconds(experts.runner, experts.weights, 16) > 0
    assert streaming._copy_seconds(experts.runner, experts.weights) > 0
    monkeypatch.setattr(streaming, "_CROSSOVERS", {})
    monkeypatch.setattr(streaming, "_copy_seconds", lambda *_: copy_seconds)
    monkeypatch.setattr(streaming, "_host_seconds", lambda whole, host, tokens: tokens)
    assert streaming.crossover(experts.runner, experts.weights) == want


@pytest.mark.gpu
def test_a_layer_of_a_models_size_with_the_measured_crossover(monkeypatch):
    monkeypatch.undo()
    config = mb.MoEConfig(2048, 768, 128, 8, quantization="w4a16")
    layer, ordinary = offloaded("cuda", config, 16, None), mb.MoELayer(config, "cuda")
    ordinary.load_state_dict(layer.state_dict())
    assert all(tensor.is_pinned() for tensor in layer.experts.weights.values())
    for count in (1, 16, 4096):
        y = layer(x := tokens_for(layer, count))
        assert_close(y, ordinary(x), reference.tolerance(config))
        assert all(torch.equal(layer(x), y) for _ in range(5))


@pytest.mark.parametrize(
    ("action", "error", "cause"),
    [
        (lambda: mb.Offload(-1), ValueError, "resident_experts"),
        (lambda: mb.Offload(1, 0), ValueError, "stream_tokens"),
        (lambda: mb.MoELayer(CONFIG, "cpu", offload=4), TypeError, "offload must be an Offload"),
        (lambda: mb.MoELayer(CONFIG, "cpu", offload=mb.Offload(12)), ValueError, "resident_experts.*11"),
        (lambda: mb.MoELayer(CONFIG, "cpu", parallel=mb.Parallel(), offload=mb.Offload()), ValueError, "parallel="),
        (lambda: mb.MoELayer(CONFIG, "meta", offload=mb.Offload()), ValueError, "real device"),
        (lambda: offloaded("cpu").to("meta"), ValueError, "real device"),
        (lambda: offloaded("cpu").requires_grad_()(torch.ones(1, 64)), RuntimeError, "cannot be trained"),
        (lambda: offloaded("cpu").add_adapter(random_adapter(CONFIG, 2), trainable=True), ValueError, "not train one"),
        (lambda: mb.MoELayer(CONFIG, "cpu", offload=mb.Offload())(torch.ones(1, 64)), RuntimeError, "not loaded"),
        (lambda: mb.update_residents(torch.nn.Linear(1, 1)), ValueError, "holds no MoELayer"),
    ],
)
def test_what_cannot_work_is_refused(action, error, cause):
    with pytest.raises(error, match=cause):
        action()
