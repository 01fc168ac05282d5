"""Changing an accelerated model: `update_weights`, `restore`, formats by layer, and the methods of its layers."""

import copy
import random
import threading

import pytest
import safetensors.torch
import torch

import moe_backends as mb
from moe_backends.quantization.formats import FORMATS
from tests.support.cases import assert_close
from tests.support.models import logits, small_model

FAMILIES = ["qwen2_moe", "deepseek_v3", "gpt_oss", "mixtral", "granitemoehybrid", "llama4_text", "nemotron_h", "phimoe"]


def accelerated(model, *arguments, **keywords):
    mb.accelerate(model, *arguments, **keywords)
    return model


def layers(model):
    return [module for module in model.modules() if isinstance(module, mb.MoELayer)]


def addresses(model):
    return [tensor.data_ptr() for tensor in (*model.parameters(), *model.buffers())]


def checkpoint_tensors(model, folder):
    model.save_pretrained(folder)
    return safetensors.torch.load_file(folder / "model.safetensors")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("quantization", [None, "w4a16"])
@pytest.mark.parametrize("names", ["stock", "checkpoint"])
def test_an_update_gives_the_model_that_accelerating_would(family, quantization, names, tmp_path):
    model, new = accelerated(small_model(family), quantization), small_model(family)
    tensors = list((new.state_dict() if names == "stock" else checkpoint_tensors(new, tmp_path)).items())
    random.Random(0).shuffle(tensors)
    before = addresses(model)
    for start in range(3):
        mb.update_weights(model, iter(tensors[start::3]))
    assert addresses(model) == before
    assert torch.equal(logits(model), logits(accelerated(new, quantization)))


@pytest.mark.parametrize("quantization", [*FORMATS, mb.Quantization("w4a16", zero_points=True, group_index=True)])
def test_gate_and_up_are_quantized_apart_as_they_are_together(quantization, tmp_path):
    model, new = (
        accelerated(small_model("qwen2_moe", num_hidden_layers=1), quantization),
        small_model("qwen2_moe", num_hidden_layers=1),
    )
    mb.update_weights(model, checkpoint_tensors(new, tmp_path).items())
    torch.testing.assert_close(model.state_dict(), accelerated(new, quantization).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("model.layers.0.mlp.experts.down", torch.ones(1), "has no tensor model.layers.0.mlp.experts.down"),
        ("model.layers.0.mlp.experts.16.down_proj.weight", torch.ones(32, 24), "names expert 16"),
        ("model.layers.0.mlp.experts.3.up_proj.weight", torch.ones(48, 32), r"must be by the config = \[24, 32\]"),
        ("model.layers.0.mlp.experts.down_proj", torch.ones(16, 24, 32), r"as in the stock model = \[16, 32, 24\]"),
        (
            "model.layers.0.mlp.experts.down_proj",
            torch.ones(16, 32, 24).index_fill(0, torch.tensor(9), torch.nan),
            "holds NaN",
        ),
        ("model.layers.0.mlp.experts.0.up_proj.weight", torch.ones(24, 32).to(torch.float8_e4m3fn), "has dtype"),
        ("model.layers.0.mlp.gate.weight", torch.ones(32), "has shape"),
        ("lm_head.weight", torch.ones(64, 32, device="meta"), "with values"),
    ],
)
def test_a_bad_tensor_is_refused_whole_and_the_error_lists_those_written(name, tensor, message):
    model = accelerated(small_model("qwen3_moe"), "w8a16")
    want = copy.deepcopy(model.state_dict()) | {"model.norm.weight": torch.ones(32)}
    with pytest.raises((TypeError, ValueError), match=message) as error:
        mb.update_weights(model, [("model.norm.weight", torch.ones(32)), (name, tensor)])
    assert error.value.written == ["model.norm.weight"]
    assert "were written: model.norm.weight" in error.value.__notes__[0]
    torch.testing.assert_close(model.state_dict(), want, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["qwen2_moe", "mixtral", "gpt_oss", "granitemoehybrid"])
@pytest.mark.parametrize("quantization", [None, "w8a16"])
def test_load_state_dict_takes_stock_and_checkpoint_names(family, quantization, tmp_path):
    new = small_model(family)
    want = logits(accelerated(copy.deepcopy(new), quantization))
    for tensors in (new.state_dict(), checkpoint_tensors(new, tmp_path)):
        model = accelerated(small_model(family), quantization)
        model.load_state_dict(tensors)
        assert torch.equal(logits(model), want)


def test_a_missing_expert_is_reported(tmp_path):
    model = small_model("qwen3_moe")
    tensors = checkpoint_tensors(model, tmp_path)
    del tensors["model.layers.1.mlp.experts.3.up_proj.weight"]
    with pytest.raises(RuntimeError, match=r'Missing key.*: "model.layers.1.mlp.experts.gate_up_proj"\.'):
        accelerated(model).load_state_dict(tensors)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("quantization", [None, "w4a16"])
def test_restore_gives_a_stock_model(family, quantization):
    stock = small_model(family)
    model = accelerated(copy.deepcopy(stock), quantization)
    want = logits(model)
    mb.restore(model)
    assert [(name, type(each)) for name, each in model.named_modules()] == [
        (n, type(m)) for n, m in stock.named_modules()
    ]
    assert [(k, t.shape, t.requires_grad) for k, t in model.named_parameters()] == [
        (k, t.shape, True) for k, t in stock.named_parameters()
    ]
    assert not [each for each in model.modules() if "forward" in vars(each) or each._load_state_dict_pre_hooks]
    assert_close(logits(model), want, 1e-4)
    assert quantization or torch.equal(logits(model), logits(stock))
    with pytest.raises(ValueError, match="is not accelerated"):
        mb.restore(model)
    assert_close(logits(accelerated(model)), want, 1e-4)


def test_each_layer_has_its_own_format(tmp_path):
    stock, formats = small_model("qwen2_moe", num_hidden_layers=3), {0: "w8a16", 2: "w4a16"}
    stock.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="names layer 3, but the layers with experts are: 0, 1, 2"):
        mb.accelerate(stock, {3: "w8a16"})
    with pytest.raises(TypeError, match="a decoder layer's number"):
        mb.accelerate(stock, {"0": "w8a16"})
    report, loaded = mb.accelerate(stock, formats), mb.load_model(tmp_path, "cpu", quantization=formats)
    assert [entry.format for entry in report.entries] == ["w8a16", "float32", "w4a16"]
    assert loaded.moe_report == report
    assert torch.equal(logits(loaded), logits(stock))


@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss", "phimoe"])
@pytest.mark.parametrize("first", [None, "fp8-block"])
def test_requantize_converts_an_accelerated_model(family, first):
    model = accelerated(small_model(family), first)
    mb.restore(want := copy.deepcopy(model))
    with pytest.raises(ValueError, match="accelerated already; requantize=True"):
        mb.accelerate(model, "w4a16")
    assert {entry.format for entry in mb.accelerate(model, "w4a16", requantize=True).entries} == {"w4a16"}
    assert torch.equal(logits(model), logits(accelerated(want, "w4a16")))


@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss", "llama4_text", "ernie4_5_moe"])
def test_a_layer_that_borrows_its_weights_has_all_of_a_layers_methods(family):
    model, other = (accelerated(small_model(family)) for _ in range(2))
    layer, source, x = layers(model)[-1], layers(other)[-1], torch.randn(5, 32)
    alone = mb.MoELayer(layer.config, "cpu")
    alone.load_state_dict(layer.state_dict())
    assert_close(layer(x), alone(x))
    assert_close(layer(x), mb.reference.forward(layer.config, layer.read_weights(), x))

    layer.load_weights(**source.read_weights())
    assert torch.equal(layer(x), source(x))

    reverse, stock = mb.Placement(range(15, -1, -1)), copy.deepcopy(model.state_dict())
    layer.rebalance(reverse)
    assert layer.placement == reverse
    torch.testing.assert_close(model.state_dict(), stock, rtol=0, atol=0)

    alone.rebalance(reverse)
    layer.load_state_dict(alone.state_dict())
    assert_close(layer(x), alone(x))

    layer.requires_grad_(False)
    assert not [name for name, each in model.named_parameters() if each.requires_grad and "1.mlp.experts" in name]
    assert not layer(x).requires_grad

    assert_close(layer.bfloat16()(x.bfloat16()), alone.bfloat16()(x.bfloat16()), 0.1)
    assert torch.bfloat16 in {each.dtype for each in model.parameters()}


def test_a_layer_refuses_borrowed_weights_that_no_longer_suit_it():
    block, x = accelerated(small_model("qwen3_moe")).model.layers[0].mlp, torch.randn(1, 5, 32)
    block.gate.to("meta")
    with pytest.raises(ValueError, match="router's weight is on meta"):
        block.layer(x)
    block.experts.half()
    with pytest.raises(ValueError, match=r"is now \[16, 48, 32\] in torch.float16 on cpu, but this layer needs"):
        block.layer(x, torch.randn(5, 16))


@pytest.mark.parametrize("name", ["experts", "shared_expert"])
def test_an_update_reaches_a_module_that_was_replaced(name):
    model, other, new = accelerated(small_model("qwen2_moe")), small_model("qwen2_moe"), small_model("qwen2_moe")
    setattr(model.model.layers[1].mlp, name, getattr(other.model.layers[1].mlp, name))
    mb.update_weights(model, new.named_parameters())
    assert_close(logits(model), logits(new), 1e-4)


@pytest.mark.parametrize("name", ["experts", "shared_expert"])
def test_a_quantized_module_that_was_replaced_is_not_saved_loaded_or_restored(name, tmp_path):
    model = accelerated(small_model("qwen2_moe"), "w8a16")
    block, state = model.model.layers[1].mlp, model.state_dict()
    setattr(block, name, copy.deepcopy(getattr(block, name)))  # as merging PEFT's `modules_to_save` does
    for use in (
        lambda: model.save_pretrained(tmp_path),
        lambda: model.load_state_dict(state),
        lambda: mb.restore(model),
    ):
        with pytest.raises(ValueError, match="replaced after they were quantized"):
            use()


def test_a_layer_that_was_replaced_is_not_ignored():
    model = accelerated(small_model("mixtral"))
    logits(model)
    model.model.layers[0].mlp.layer = mb.MoELayer(layers(model)[0].config, "cpu")
    with pytest.raises(RuntimeError, match="`layer` was replaced"):
        logits(model)


@pytest.mark.parametrize("value", [3, torch.empty(64, 32, device="meta")])
def test_a_state_dict_with_an_entry_that_has_no_values_changes_nothing(value):
    model = accelerated(small_model("mixtral"))
    want = logits(model)
    with pytest.raises(RuntimeError, match=r"lm_head\.weight"):
        model.load_state_dict(small_model("mixtral").state_dict() | {"lm_head.weight": value})
    assert torch.equal(logits(model), want)


def call_and_press_ctrl_c(model):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with model.model.norm.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt) as caught:
        logits(model)
    return caught  # a notebook keeps the traceback too


def change_ends(model, seconds):
    (change := threading.Thread(target=model.float, daemon=True)).start()
    change.join(seconds)
    return not change.is_alive()


def test_a_change_does_not_wait_for_a_call_that_ctrl_c_ended():
    _traceback = call_and_press_ctrl_c(model := accelerated(small_model("mixtral")))
    assert change_ends(model, 10)


def test_nor_while_that_thread_calls_another_module():
    _traceback = call_and_press_ctrl_c(model := accelerated(small_model("mixtral")))
    other = torch.nn.Identity()
    other.register_forward_hook(lambda *arguments: change_ends(model, 10))
    assert other(None) is True


@pytest.mark.parametrize("inner", [False, True])
def test_a_change_waits_for_a_call_that_follows_ctrl_c(inner):
    _traceback = call_and_press_ctrl_c(model := accelerated(small_model("mixtral")))
    ended = []
    model.model.norm.register_forward_hook(lambda *arguments: ended.append(change_ends(model, 0.2)))
    (model.model if inner else model)(torch.tensor([[5]]))
    assert ended == [False]


def test_a_conversion_that_a_layer_refuses_changes_nothing():
    model = accelerated(small_model("qwen2_moe"), "w4a16")
    want = logits(model)
    with pytest.raises(ValueError, match=r"got torch\.float64"):
        model.double()
    assert torch.equal(logits(model), want)
