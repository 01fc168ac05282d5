"""`load_model(offload=...)`."""

import re
import warnings
from unittest import mock

import pytest
import torch

import moe_backends as mb
from moe_backends.integrations.transformers import loading
from moe_backends.layer.parts import layers_in
from moe_backends.testing.adapters import random_adapter
from tests.support.cases import assert_close
from tests.support.models import logits, small_model

FEW = mb.Offload(2, stream_tokens=8)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    small_model("qwen2_moe", max_position_embeddings=64).save_pretrained(path := tmp_path_factory.mktemp("model"))
    return path


def generated(model, **options):
    return model.generate(torch.tensor([[5, 6, 7]], device=model.device), max_new_tokens=8, **options)


def residents(model):
    return [layer.resident_experts for _, layer in layers_in(model)]


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss", "granitemoe", "llama4_text", "phimoe"])
def test_families_give_the_stock_logits(family, tmp_path):
    (stock := small_model(family)).save_pretrained(tmp_path)
    model = mb.load_model(tmp_path, "cpu", offload=mb.Offload(1))
    assert set(residents(model)) == {(0,)}
    assert_close(logits(model), logits(stock), 1e-4)


@pytest.mark.parametrize("quantization", [None, "w4a16"])
def test_a_whole_job(folder, device, quantization, tmp_path):
    ordinary, model = (mb.load_model(folder, device, quantization=quantization, offload=each) for each in (None, FEW))
    assert f"experts on {device} and the others on the host" in str(model.moe_report)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)  # as when a graph cannot be captured
        assert torch.equal(generated(model.to(device)), generated(ordinary))
    before = residents(model)
    mb.update_residents(model)
    assert residents(model) != before
    assert_close(logits(model), logits(ordinary), 1e-4)

    config = layers_in(model)[0][1].config
    update = {
        f"model.layers.0.mlp.experts.{e}.down_proj.weight": torch.randn(config.hidden_size, config.intermediate_size)
        for e in range(4)
    }
    for each in (ordinary, model):
        mb.update_weights(each, update)
    assert torch.equal(generated(model), generated(ordinary))
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(mb.load_model(tmp_path, device)), logits(ordinary))
    for each in (ordinary, model):
        mb.load_adapter(each, mb.lora.Adapter({0: random_adapter(config, 2)}))
    assert_close(logits(model), logits(ordinary), 1e-4)


def test_the_other_weights_can_be_trained(folder, device):
    models = [mb.load_model(folder, device, offload=each) for each in (FEW, None)]
    for model in models:
        model(ids := torch.tensor([[5, 6, 7]], device=device), labels=ids).loss.backward()
    assert_close(*(model.get_input_embeddings().weight.grad for model in models), 1e-4)


def test_a_compiled_model(folder):
    model = mb.load_model(folder, "cpu", offload=FEW)
    assert_close(logits(torch.compile(model, backend="eager", fullgraph=True)), logits(model), 1e-5)
    torch.compiler.reset()


def test_more_memory_gives_more_residents(folder):
    def planned(limit):
        try:
            return mb.load_model(folder, "cpu", offload="auto", max_memory={0: limit})
        except MemoryError:
            return None

    layers = [layer for _, layer in layers_in(planned("1GiB"))]
    assert not any(layer.experts.offloaded for layer in layers)
    step, low, high = sum(layer.experts.runner.spec.expert_bytes for layer in layers), 0, 2**23
    with mock.patch.object(loading, "_load_without_experts", side_effect=InterruptedError):
        while high - low > step // 2:  # the least memory that is accepted
            try:
                low = middle if planned(middle := (low + high) // 2) is None else low
            except InterruptedError:
                high = middle
    assert [set(residents(planned(high + count * step))) for count in (0, 2)] == [{()}, {(0, 1)}]
    assert re.search(r"resident experts.*KV cache.* 64 tokens\nhost: ", str(planned(high).moe_report))


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"max_memory": {0: "1KiB"}}, MemoryError, r"needs \d+\.\d MiB on cpu, but only 0.0 MiB"),
        ({"offload": FEW, "max_memory": {"cpu": 1000}}, MemoryError, r"experts needs .* on the host.*w4a16"),
        ({"max_memory": {"cpu": 1000}}, MemoryError, "the model needs .* on the host"),
        ({"max_memory": {1: "1GiB"}}, ValueError, 'only the keys 0 and "cpu"'),
        ({"max_memory": {0: "much"}}, ValueError, "much"),
        ({"offload": mb.Offload(99)}, ValueError, "resident_experts"),
        ({"offload": True}, ValueError, '"auto", an Offload or None'),
        ({"device_map": "auto"}, ValueError, "cannot be combined"),
        ({"parallel": mb.Parallel()}, ValueError, "cannot be combined"),
    ],
)
def test_it_is_refused_before_loading(folder, options, error, cause):
    with mock.patch.object(loading, "_load_without_experts") as load, pytest.raises(error, match=cause):
        mb.load_model(folder, "cpu", **{"offload": "auto", **options})
    load.assert_not_called()


def test_what_would_move_all_experts_to_the_accelerator_is_refused(folder):
    model = mb.load_model(folder, "cpu", offload=FEW)
    with pytest.raises(ValueError, match="in host memory"):
        mb.restore(model)
    with pytest.raises(ValueError, match="is offloaded"):
        mb.accelerate(model, "w4a16", requantize=True)
