"""A change to a whole model is all or nothing, and no call sees half of one."""

import copy
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch

import moe_backends as mb
from moe_backends.integrations.transformers import accelerating, adapters, installing
from moe_backends.integrations.transformers.model_guard import changes_of
from moe_backends.layer.experts import GroupedExperts
from moe_backends.testing.adapters import random_adapter
from tests.support.cases import assert_close
from tests.support.interrupting import Interrupting, check_ctrl_c_blocks_no_thread
from tests.support.models import logits, small_model


def accelerated(quantization=None):
    mb.accelerate(model := small_model("qwen2_moe"), quantization)
    return model


def failing_at(count, function, error):
    calls = itertools.count()

    def failing(*arguments, **keywords):
        if next(calls) == count:
            raise error
        return function(*arguments, **keywords)

    return failing


@pytest.mark.usefixtures("frequent_switches")
@pytest.mark.parametrize("quantization", [None, "w8a16"])
def test_a_call_beside_a_change_gives_the_output_before_or_after(quantization):
    model, other = accelerated(quantization), accelerated(quantization)
    states, config = (
        [copy.deepcopy(each.state_dict()) for each in (other, model)],
        model.model.layers[0].mlp.layer.config,
    )
    mb.load_adapter(model, mb.lora.Adapter({n: random_adapter(config, 2, seed=n) for n in (0, 1)}))
    changes = [
        lambda: model.load_state_dict(states[0]),
        lambda: mb.select_adapters(model, -1),
        lambda: model.load_state_dict(states[1]),
        lambda: mb.select_adapters(model, 0),
    ]
    allowed = [(change(), logits(model))[1] for change in changes]
    with ThreadPoolExecutor(1) as pool:
        calls, cycle = pool.submit(lambda: [logits(model) for _ in range(30)]), itertools.cycle(changes)
        while not calls.done():
            next(cycle)()
    assert all(any(torch.equal(got, want) for want in allowed) for got in calls.result())


@pytest.mark.parametrize("quantization", [None, "w8a16"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state | {"lm_head.weight": torch.ones(3)}, "size mismatch for lm_head.weight"),
        (lambda state: state | {"other": torch.ones(3)}, 'Unexpected key.*"other"'),
        (lambda state: dict(list(state.items())[:-1]), 'Missing key.*"lm_head.weight"'),
        (
            lambda state: state | {"model.layers.1.mlp.gate.weight": torch.full((16, 32), torch.inf)},
            "gate.weight holds",
        ),
        (
            lambda state: state | {"model.layers.1.mlp.experts.3.up_proj.weight": torch.ones(3)},
            "up_proj.weight has shape",
        ),
    ],
)
def test_a_refused_state_dict_changes_nothing(quantization, change, message):
    model = accelerated(quantization)
    want = logits(model)
    with pytest.raises((RuntimeError, ValueError), match=message):
        model.load_state_dict(change(accelerated(quantization).state_dict()))
    assert torch.equal(logits(model), want)


@pytest.mark.parametrize("quantization", [None, "w8a16"])
def test_after_an_interrupted_load_the_model_is_as_before_or_refuses_calls(quantization):
    model, other = accelerated(quantization), accelerated(quantization)
    original, outcomes = copy.deepcopy(model.state_dict()), set()
    before, after = logits(model), logits(other)
    for count in itertools.count(0, 97):
        try:
            with Interrupting(count, KeyboardInterrupt):
                model.load_state_dict(other.state_dict())
            break
        except KeyboardInterrupt:
            pass
        try:
            outcomes.add(torch.equal(logits(model), before) or torch.equal(logits(model), after))
        except RuntimeError as error:
            outcomes.add(str(error).partition(",")[0])
        model.load_state_dict(original)
        assert torch.equal(logits(model), before)
    assert outcomes == {True, "load_state_dict was interrupted"}


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_an_interrupted_accelerate_is_undone_or_can_be_finished(error, monkeypatch):
    model = small_model("qwen2_moe")
    want, stock = copy.deepcopy(model), logits(model)
    mb.accelerate(want, "w4a16")
    build = accelerating.build_layer

    monkeypatch.setattr(accelerating, "build_layer", failing_at(1, build, error))
    with pytest.raises(error):
        mb.accelerate(model)
    assert not [each for each in model.modules() if isinstance(each, mb.MoELayer)]
    assert torch.equal(logits(model), stock)

    monkeypatch.setattr(accelerating, "build_layer", failing_at(1, build, error))
    with pytest.raises(error):
        mb.accelerate(model, "w4a16")
    with pytest.raises(RuntimeError, match="accelerate was interrupted"):
        logits(model)
    with pytest.raises(RuntimeError, match="accelerate was interrupted"):
        model.model(torch.tensor([[5]]))
    assert [entry.format for entry in mb.accelerate(model, "w4a16").entries] == ["w4a16"] * 2
    assert torch.equal(logits(model), logits(want))


@pytest.mark.parametrize("quantization", [None, "w8a16"])
def test_an_interrupted_update_refuses_calls_until_the_tensor_is_written_again(quantization, monkeypatch, tmp_path):
    model, new = accelerated(quantization), small_model("qwen2_moe")
    new.save_pretrained(tmp_path)
    monkeypatch.setattr(GroupedExperts, "write", failing_at(3, GroupedExperts.write, KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        mb.update_weights(model, new.state_dict().items())
    with pytest.raises(RuntimeError, match="gate_up not loaded"):
        logits(model)
    mb.update_weights(model, safetensors.torch.load_file(tmp_path / "model.safetensors").items())
    mb.accelerate(new, quantization)
    assert torch.equal(logits(model), logits(new))


@pytest.mark.parametrize("name", ["gate.weight", "experts.down_proj", "shared_expert.up_proj.weight"])
@pytest.mark.parametrize("quantization", [None, "w8a16"])
def test_every_way_in_refuses_a_nan_by_name(name, quantization, tmp_path):
    model = small_model("qwen2_moe", num_hidden_layers=1)
    good, key = copy.deepcopy(model), f"model.layers.0.mlp.{name}"
    mb.accelerate(good, quantization)
    model.state_dict()[key].view(-1)[-1] = torch.nan
    model.save_pretrained(tmp_path)
    in_file = r"model.safetensors: " + key.replace("experts.down", "experts.15.down")
    for way, where in [
        (lambda: mb.MoELayer.from_pretrained(tmp_path, 0, "cpu", quantization=quantization), in_file),
        (lambda: mb.load_model(tmp_path, "cpu", quantization=quantization), in_file),
        (lambda: mb.update_weights(good, model.state_dict().items()), key),
        (lambda: good.load_state_dict(model.state_dict()), key),
    ]:
        with pytest.raises(ValueError, match=rf"{where}\S* holds NaN"):
            way()
    with pytest.raises(ValueError, match=rf"{name} holds NaN"):
        mb.accelerate(model, quantization)


def test_an_interrupted_load_adapter_is_undone():
    model = accelerated()
    layers = [each.mlp.layer for each in model.model.layers]
    adapter = mb.lora.Adapter({n: random_adapter(layers[n].config, 2, seed=n) for n in (0, 1)})
    want, before = copy.deepcopy(model), logits(model)
    mb.load_adapter(want, adapter)
    for count in itertools.count():
        try:
            with Interrupting(count, KeyboardInterrupt):
                number = mb.load_adapter(model, adapter)
            break
        except KeyboardInterrupt:
            assert not any(layer.adapters and layer.adapters.in_use("down") for layer in layers)
    assert number == 0
    assert [len(each._forward_pre_hooks) for each in model.model.layers] == [1, 1]
    assert torch.equal(logits(model), logits(want))
    mb.select_adapters(model, -1)
    assert torch.equal(logits(model), before)


def test_ctrl_c_just_after_a_new_adapter_is_selected_undoes_that_too(monkeypatch):
    model, select = accelerated(), adapters.select_adapters
    before, factors = logits(model), random_adapter(model.model.layers[0].mlp.layer.config, 2)

    def interrupted(*arguments):
        select(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(adapters, "select_adapters", interrupted)
    with pytest.raises(KeyboardInterrupt):
        mb.load_adapter(model, mb.lora.Adapter({0: factors}))
    assert torch.equal(logits(model), before)


def test_ctrl_c_in_a_change_blocks_no_other_thread():
    check_ctrl_c_blocks_no_thread(changes_of(accelerated()))


@pytest.mark.parametrize("count", range(6))
def test_an_interrupted_restore_leaves_a_model_that_runs_and_can_be_finished(count, monkeypatch):
    model = accelerated("w8a16")
    want = logits(model)
    monkeypatch.setattr(installing, "set_forward", failing_at(count, installing.set_forward, KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        mb.restore(model)
    assert_close(logits(model), want, 1e-4)
    mb.restore(model)
    assert_close(logits(model), want, 1e-4)
    assert not [each for each in model.modules() if isinstance(each, mb.MoELayer) or each._forward_pre_hooks]
