"""`load_model` on what transformers saves. tests/checkpoints has it on the files of quantizing libraries."""

import warnings

import pytest
import safetensors.torch
import torch
import transformers

import moe_backends as mb
from tests.support.cases import assert_close
from tests.support.checkpoints import check_reopening
from tests.support.models import FAMILIES, OWN_ROUTER, logits, small_model


def saved(family, folder, **options):
    model = small_model(family, **options)
    model.save_pretrained(folder)
    return model


def edit(folder, change):
    tensors = safetensors.torch.load_file(path := folder / "model.safetensors")
    safetensors.torch.save_file(change({name: tensor.clone() for name, tensor in tensors.items()}), path)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_loads_with_the_same_logits(family, tmp_path):
    if family == "longcat_flash" and transformers.__version__.startswith("5.17."):
        pytest.skip("this release saves rows for the zero experts too")
    want = logits(saved(family, tmp_path))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*unused")
        model = mb.load_model(tmp_path, "cpu")
    assert {entry.taken for entry in model.moe_report.entries} == {"experts" if family in OWN_ROUTER else "block"}
    assert_close(logits(model), want, 1e-4)
    assert not any(module.training for module in model.modules())


@pytest.mark.parametrize("family", ["bailing_hybrid", "step3p5", "sarvam_moe", "granitemoehybrid", "gemma4_text"])
@pytest.mark.filterwarnings("ignore:.*compute its routes yourself")
def test_a_single_layer_comes_from_the_same_entry(family, tmp_path):
    model = saved(family, tmp_path)
    mb.accelerate(model)
    want = [module for module in model.modules() if isinstance(module, mb.MoELayer)][-1]
    layer = mb.MoELayer.from_pretrained(tmp_path, 1, "cpu")
    assert layer.config == want.config == mb.MoEConfig.from_pretrained(tmp_path, layer=1)
    torch.testing.assert_close(layer.read_weights(), want.read_weights(), rtol=0, atol=0)


def test_a_selection_bias_stored_among_the_experts_stays_with_the_router(tmp_path):
    want = logits(saved("laguna", tmp_path))
    assert_close(logits(mb.load_model(tmp_path, "cpu")), want, 1e-4)


def test_a_block_for_multi_token_prediction_is_not_read(tmp_path):
    want = logits(saved("qwen3_next", tmp_path))
    undecodable = {"mtp.layers.0.mlp.experts.0.up_proj.weight": torch.ones(2, 2, dtype=torch.int8)}
    edit(tmp_path, lambda tensors: tensors | undecodable)
    assert_close(logits(mb.load_model(tmp_path, "cpu")), want, 1e-4)


def test_a_quantized_router_keeps_its_selection_bias(tmp_path):
    model, gate = small_model("deepseek_v3"), "model.layers.1.mlp.gate"
    values = torch.randint(-127, 128, (16, 32), dtype=torch.int8)
    model.get_submodule(gate).weight.data = values / 127
    want, model.config.quantization_config = logits(model), {"quant_method": "bitsandbytes", "load_in_8bit": True}
    model.save_pretrained(tmp_path)
    edit(tmp_path, lambda tensors: tensors | {f"{gate}.weight": values, f"{gate}.SCB": torch.ones(16)})
    assert_close(logits(mb.load_model(tmp_path, "cpu")), want, 1e-4)


def test_a_quantized_convolution_is_not_loaded_without_its_scale(tmp_path):
    model, name = small_model("lfm2_moe", layer_types=["conv", "full_attention"]), "model.layers.0.conv.conv.weight"
    model.config.quantization_config = {"quant_method": "modelopt", "quant_algo": "FP8"}
    model.save_pretrained(tmp_path)
    own = {name: (model.get_parameter(name).data * 64).to(torch.float8_e4m3fn), f"{name}_scale": torch.tensor(1 / 64)}
    edit(tmp_path, lambda tensors: tensors | own)
    with pytest.raises(ValueError, match=f"model.safetensors: {name} is quantized but is not a matrix"):
        mb.load_model(tmp_path, "cpu")


def test_minimax_m3_under_its_published_names_is_quantized_saved_and_reopened(tmp_path):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = small_model("minimax_m3_vl_text").config.to_dict()
    config = transformers.MiniMaxM3VLConfig(text_config=text, vision_config=vision, projector_hidden_size=32)
    transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32).save_pretrained(tmp_path)
    model = mb.load_model(tmp_path, "cpu", quantization="mxfp8")
    assert {(entry.taken, entry.format) for entry in model.moe_report.entries} == {("block", "mxfp8")}
    check_reopening(model, tmp_path / "saved")


def test_layers_that_differ_need_a_number(tmp_path):
    saved("step3p5", tmp_path)
    with pytest.raises(ValueError, match=r"swiglu_limits=\[0.3, 0.5\]; pass layer="):
        mb.MoEConfig.from_pretrained(tmp_path)


def test_experts_are_quantized_one_at_a_time_and_never_held_dense(tmp_path, monkeypatch):
    model, given = saved("deepseek_v3", tmp_path), []
    mb.accelerate(model, "w4a16")
    load = type(model).from_pretrained
    spy = classmethod(lambda cls, *a, **k: given.extend(k["state_dict"]) or load(*a, **k))
    monkeypatch.setattr(type(model), "from_pretrained", spy)
    assert torch.equal(logits(mb.load_model(tmp_path, "cpu", quantization="w4a16")), logits(model))
    assert given
    assert not [name for name in given if "experts" in name]


def test_it_is_an_ordinary_model(tmp_path):
    stock = small_model("mixtral", tie_word_embeddings=True)
    stock.generation_config.repetition_penalty = 1.3
    stock.save_pretrained(tmp_path)
    model, prompt = mb.load_model(tmp_path, "cpu"), torch.tensor([[5, 6]])
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.generation_config.repetition_penalty == 1.3
    assert torch.equal(model.generate(prompt, max_new_tokens=5), stock.generate(prompt, max_new_tokens=5))
    assert "quantization_config" not in model.config.to_dict()
    assert logits(model.half()).dtype == torch.float16


@pytest.mark.parametrize("name", ["model.norm.weight", "model.layers.1.mlp.experts.3.up_proj.weight"])
def test_a_missing_tensor_is_an_error_that_names_it(tmp_path, name):
    saved("qwen3_moe", tmp_path)
    edit(tmp_path, lambda tensors: {key: tensor for key, tensor in tensors.items() if key != name})
    with pytest.raises(ValueError, match=name.removesuffix(".weight")):
        mb.load_model(tmp_path, "cpu")


@pytest.mark.parametrize("name", ["model.odd", "model.layers.1.mlp.gate.odd", "model.layers.1.mlp.odd"])
def test_a_tensor_with_no_place_is_named(tmp_path, name):
    saved("qwen3_moe", tmp_path)
    edit(tmp_path, lambda tensors: tensors | {name: torch.ones(1)})
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*unused")
        with pytest.raises((ValueError, UserWarning), match=name):
            mb.load_model(tmp_path, "cpu")


@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss", "phimoe"])
@pytest.mark.parametrize("quantization", [None, "w4a16"])
def test_a_device_map_offloads_what_does_not_fit(family, quantization, tmp_path):
    saved(family, tmp_path, num_hidden_layers=4)
    whole = mb.load_model(tmp_path, "cpu", quantization=quantization)
    size = sum(tensor.nbytes for tensor in whole.state_dict().values())
    options = {"quantization": quantization, "device_map": "auto", "max_memory": {"cpu": int(0.8 * size)}}
    with pytest.raises(ValueError, match="pass offload_folder="):
        mb.load_model(tmp_path, **options)
    model = mb.load_model(tmp_path, offload_folder=tmp_path / "offload", **options)
    assert [model.hf_device_map[f"model.layers.{number}"] for number in (0, 3)] == ["cpu", "disk"]
    assert_close(logits(model), logits(whole), 1e-4)
    assert sum(tensor.nbytes for tensor in model.state_dict().values() if not tensor.is_meta) <= 0.8 * size
    files = set((tmp_path / "offload").rglob("*"))
    mb.load_model(tmp_path, offload_folder=tmp_path / "offload", **options)
    assert set((tmp_path / "offload").rglob("*")) == files


def test_quantized_experts_count_at_their_packed_size(tmp_path):
    size = sum(tensor.nbytes for tensor in saved("mixtral", tmp_path).state_dict().values())
    model = mb.load_model(tmp_path, quantization="w4a16", device_map="auto", max_memory={"cpu": size // 2})
    assert not any(tensor.is_meta for tensor in model.state_dict().values())


def test_it_takes_the_arguments_of_transformers(tmp_path):
    saved("qwen3_moe", tmp_path).half().save_pretrained(tmp_path)
    model = mb.load_model(tmp_path, dtype="auto", device_map="cpu", attn_implementation="eager")
    assert (model.dtype, model.config._attn_implementation) == (torch.float16, "eager")
    assert {each.dtype for each in mb.load_model(tmp_path, "cpu", dtype="bfloat16").parameters()} == {torch.bfloat16}
    for options, message in [
        ({"device": "cpu", "device_map": "auto"}, "not both"),
        ({"max_memory": {"cpu": "1GB"}}, "needs a device_map"),
        ({"device_map": {"lm_head": "cpu"}}, "no device for model.layers.0.mlp.experts"),
        ({"dtype": "bf16"}, "dtype must be one of"),
    ]:
        with pytest.raises(ValueError, match=message):
            mb.load_model(tmp_path, **options)
