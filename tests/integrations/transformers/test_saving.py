"""`save_pretrained` of an accelerated model, reopened by `load_model`, by transformers and by compressed-tensors."""

import contextlib
import copy
import itertools
import json
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import save_file

import moe_backends as mb
from moe_backends.quantization.formats import FORMATS
from tests.support.cases import assert_close
from tests.support.models import FAMILIES, logits, small_model
from tests.support.saved import aligned_model, open_stock, per_expert_rule, settings_in, tensors_in

pytestmark = pytest.mark.filterwarnings("ignore:only moe_backends will open", "ignore:transformers has no rule")
OPTIONS = {
    "zero-points": mb.Quantization("w4a16", group_size=32, zero_points=True),
    "8-bit-zero-points": mb.Quantization("w8a16", zero_points=True, scale_dtype=torch.float16),
    "channel": mb.Quantization("w4a8", group_size="channel"),
}
FORMAT_CASES = pytest.mark.parametrize("quantization", [*FORMATS, *OPTIONS.values()], ids=[*FORMATS, *OPTIONS])


def layers_of(model):
    return [module for module in model.modules() if isinstance(module, mb.MoELayer)]


def saved(model, quantization, folder, **options):
    mb.accelerate(model, quantization)
    model.save_pretrained(folder, **options)
    return model


def assert_reopens(model, folder):
    reopened = mb.load_model(folder, "cpu")
    assert [layer.config for layer in layers_of(reopened)] == [layer.config for layer in layers_of(model)]
    assert torch.equal(logits(reopened), logits(model))


@FORMAT_CASES
def test_each_format_is_what_compressed_tensors_decodes(quantization, tmp_path):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig

    model = saved(aligned_model("deepseek_v3", torch.float32), quantization, tmp_path)
    assert_reopens(model, tmp_path)
    settings = settings_in(tmp_path)
    special = {"fp8-block": "fp8", "nvfp4": "moe-backends", "w4a4-nvfp4": "moe-backends"}
    assert settings["quant_method"] == special.get(quantization, "compressed-tensors")
    if quantization not in special:
        (scheme,) = QuantizationConfig.model_validate(settings).config_groups.values()
        prefix = "model.layers.1.mlp.experts.5.up_proj."
        module = {key.removeprefix(prefix): t for key, t in tensors_in(tmp_path).items() if key.startswith(prefix)}
        weight = BaseCompressor.get_value_from_registry(scheme.format).decompress(module, scheme)["weight"]
        assert_close(weight.float(), layers_of(model)[0].read_weights()["gate_up"][5, 128:], 4e-3)


@FORMAT_CASES
def test_sizes_that_split_a_group_and_a_fused_shared_expert_reopen_exactly(quantization, tmp_path):
    options = {"intermediate_size": 139, "shared_intermediate_size": 45, "num_local_experts": 4}
    model = small_model("granitemoehybrid", **options, experts_implementation="eager")
    assert_reopens(saved(model, quantization, tmp_path), tmp_path)
    is_by_channel = quantization in ("w8a8-fp8", "w8a8-int8", OPTIONS["channel"])
    assert settings_in(tmp_path)["quant_method"] == ("compressed-tensors" if is_by_channel else "moe-backends")


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "ernie4_5_vl_moe_text"])
def test_each_family_reopens_exactly(family, tmp_path):
    assert_reopens(saved(small_model(family), "w4a16", tmp_path), tmp_path)


def test_separate_experts_for_images_are_refused_before_anything_is_written(tmp_path):
    with pytest.raises(ValueError, match=r"text_moe cannot be saved quantized.*restore"):
        saved(small_model("ernie4_5_vl_moe_text"), "w4a16", tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("family", "quantization"),
    [
        *itertools.product(["qwen3_moe", "mixtral", "deepseek_v3", "granitemoehybrid"], ["w4a16", "fp8-block"]),
        *itertools.product(["qwen3_moe"], ["w8a16", "w4a8", "w8a8-fp8", "mxfp4", "w4a4-mxfp4"]),
    ],
)
def test_transformers_reads_the_same_weights(family, quantization, tmp_path):
    model, is_stacked = aligned_model(family), family == "granitemoehybrid"
    with pytest.warns(UserWarning, match="transformers has no rule") if is_stacked else contextlib.nullcontext():
        saved(model, quantization, tmp_path)
    with per_expert_rule(family) if is_stacked else contextlib.nullcontext():
        stock = open_stock(tmp_path)
    got = logits(stock)  # which also decompresses the shared expert
    mb.restore(model)
    for name, tensor in model.named_parameters():
        assert_close(stock.get_parameter(name).detach().to(tensor.dtype), tensor.detach(), 4e-3)
    assert_close(got, logits(model), 0.05)


def test_gpt_oss_in_mxfp4_has_its_own_layout(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model = saved(small_model("gpt_oss", intermediate_size=64), "mxfp4", tmp_path)
    assert_reopens(model, tmp_path)
    assert settings_in(tmp_path)["quant_method"] == "mxfp4"
    mb.restore(model)
    tensors, name = tensors_in(tmp_path), "model.layers.1.mlp.experts.gate_up_proj"
    weight = convert_moe_packed_tensors(tensors[f"{name}_blocks"], tensors[f"{name}_scales"])
    assert torch.equal(weight.float(), model.get_parameter(name))
    assert torch.equal(tensors[f"{name}_bias"], model.get_parameter(f"{name}_bias"))


@pytest.mark.parametrize(
    "formats",
    [{0: "w4a16", 1: "w8a16"}, {0: "w4a16", 1: mb.Quantization("w4a16", zero_points=True)}, {1: "w4a16"}],
    ids=["widths", "zero-points", "dense"],
)
def test_a_format_for_each_layer_reopens_and_transformers_does_not_misread_it(formats, tmp_path):
    assert_reopens(saved(aligned_model("qwen2_moe"), formats, tmp_path), tmp_path)
    assert [mb.MoEConfig.from_pretrained(tmp_path, n).quantization for n in (0, 1)] == [formats.get(0), formats[1]]
    with pytest.raises(ValueError, match="pass layer="):
        mb.MoEConfig.from_pretrained(tmp_path)
    with pytest.raises((RuntimeError, AssertionError)):
        logits(open_stock(tmp_path))


def test_dense_layers_among_block_fp8_open_in_transformers(tmp_path):
    model = saved(aligned_model("mixtral"), {1: "fp8-block"}, tmp_path)
    assert_reopens(model, tmp_path)
    mb.restore(model)
    assert torch.equal(logits(open_stock(tmp_path)), logits(model))


def test_a_group_index_and_static_input_scales_are_kept(tmp_path):
    formats = {0: mb.Quantization("w4a16", group_size=32, group_index=True), 1: "w8a8-fp8"}
    model = aligned_model("qwen3_moe")
    mb.accelerate(model, formats)
    index = layers_of(model)[0].experts.down_group_index
    index.copy_(index.flip(-1))
    with pytest.warns(UserWarning, match="only moe_backends will open.*group index"):
        model.save_pretrained(tmp_path / "a")
    assert_reopens(model, tmp_path / "a")

    saved(aligned_model("qwen3_moe"), "w8a8-fp8", folder := tmp_path / "b")
    tensors, config = tensors_in(folder), json.loads((folder / "config.json").read_text())
    scales = {key.replace("weight_", "input_"): torch.tensor([0.02]) for key in tensors if key.endswith("weight_scale")}
    config["quantization_config"]["config_groups"]["group_0"]["input_activations"] |= {
        "dynamic": False,
        "strategy": "tensor",
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").unlink()
    save_file(tensors | scales, folder / "model.safetensors")
    model = mb.load_model(folder, "cpu")
    model.save_pretrained(folder)
    assert layers_of(model)[0].config.quantization.static_activations
    assert_reopens(model, folder)


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "deepseek_v3"])
def test_a_dense_model_from_load_model_saves_the_files_that_it_came_from(family, tmp_path):
    small_model(family).save_pretrained(tmp_path / "a")
    mb.load_model(tmp_path / "a", "cpu").save_pretrained(tmp_path / "b")
    assert {path.name for path in (tmp_path / "b").iterdir()} == {path.name for path in (tmp_path / "a").iterdir()}
    torch.testing.assert_close(tensors_in(tmp_path / "b"), tensors_in(tmp_path / "a"), rtol=0, atol=0)


def test_nothing_is_quantized_or_dequantized(tmp_path):
    model = small_model("deepseek_v3")
    mb.accelerate(model, "w4a16")
    with mock.patch.multiple("moe_backends.layer.experts", quantize=None, dequantize=None):
        model.save_pretrained(tmp_path)


def test_a_given_state_dict_is_what_is_saved(tmp_path):
    model, other = small_model("qwen2_moe"), small_model("qwen2_moe")
    dense = copy.deepcopy(other)
    for each in (model, other):
        mb.accelerate(each, "w8a16")
    before, state = logits(model), other.state_dict()
    model.save_pretrained(tmp_path, state_dict=state)
    assert_reopens(other, tmp_path)
    assert torch.equal(logits(model), before)

    del state["model.layers.1.mlp.layer.experts.down_scale"]
    with pytest.raises(ValueError, match=r"state_dict lacks model.layers.1.mlp.layer.experts.down_scale"):
        model.save_pretrained(tmp_path, state_dict=state)
    model.save_pretrained(tmp_path, state_dict=dense.state_dict())
    assert torch.equal(logits(open_stock(tmp_path)), logits(dense))


def test_shard_size_variant_and_main_process(tmp_path):
    model = saved(aligned_model("mixtral"), "w8a8-fp8", tmp_path / "none", is_main_process=False)
    assert not (tmp_path / "none").exists()
    model.save_pretrained(tmp_path, max_shard_size="300KB", variant="small")
    index = json.loads((tmp_path / "model.safetensors.index.small.json").read_text())
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert [path.name for path in shards] == sorted(set(index["weight_map"].values()))
    assert shards[0].name == f"model.small-00001-of-{len(shards):05}.safetensors"
    assert max(path.stat().st_size for path in shards) < 305_000
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tensors_in(tmp_path).values())
    open_stock(tmp_path, variant="small")
    mb.restore(model)
    with pytest.raises(ValueError, match="another variant"):
        saved(model, None, tmp_path)


@pytest.mark.parametrize("quantization", [None, "w4a16"])
def test_an_offloaded_model(quantization, tmp_path):
    small_model("qwen2_moe").save_pretrained(tmp_path / "a")
    on_disk = {"model.layers.1": "disk"}
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    model = mb.load_model(
        tmp_path / "a", quantization=quantization, device_map=places | on_disk, offload_folder=tmp_path / "disk"
    )
    model.save_pretrained(tmp_path / "b")
    assert_reopens(mb.load_model(tmp_path / "a", "cpu", quantization=quantization), tmp_path / "b")
    assert all(tensor.is_meta for tensor in layers_of(model)[1].experts.weights.values())


def test_push_to_hub_uploads_the_finished_folder(tmp_path, monkeypatch):
    from moe_backends.integrations.transformers import saving

    api, card, uploads = mock.Mock(), mock.Mock(), []
    api.create_repo.return_value = SimpleNamespace(repo_id="me/tiny")
    monkeypatch.setattr(saving, "HfApi", lambda: api)
    monkeypatch.setattr(saving, "create_and_tag_model_card", card)

    def upload(model, folder, repo_id, timestamps, **options):
        assert_reopens(model, folder)
        uploads.append((repo_id, timestamps, options, list(tmp_path.glob(".*"))))

    monkeypatch.setattr(transformers.PreTrainedModel, "_upload_modified_files", upload)
    saved(small_model("mixtral"), "w4a16", tmp_path, push_to_hub=True, repo_id="tiny", private=True, token="secret")
    api.create_repo.assert_called_once_with("tiny", exist_ok=True, token="secret", private=True)
    assert uploads == [("me/tiny", {}, {"token": "secret", "commit_message": None, "create_pr": False}, [])]


def test_a_peft_adapter_is_saved_alone(tmp_path):
    peft = pytest.importorskip("peft")
    model = small_model("qwen3_moe")
    mb.accelerate(model, "w4a16")
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"]))
    model.save_pretrained(tmp_path)
    assert [path.name for path in tmp_path.glob("*.safetensors")] == ["adapter_model.safetensors"]


def test_a_selected_adapter_is_not_dropped_silently(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    peft.get_peft_model(small_model("qwen3_moe"), config).save_pretrained(tmp_path / "adapter")
    mb.accelerate(model := small_model("qwen3_moe"))
    mb.load_adapter(model, tmp_path / "adapter")
    with pytest.warns(UserWarning, match="the selected adapter is not saved"):
        model.save_pretrained(tmp_path / "model")


@pytest.mark.parametrize("wanted", ["w4a16", {1: "nvfp4"}, "fp8-block"], ids=str)
@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss"])
def test_requantizing_on_load_equals_requantizing_in_memory(family, wanted, tmp_path):
    model = saved(small_model(family), "fp8-block", tmp_path)
    if wanted != "fp8-block":
        with pytest.raises(ValueError, match=r"already fp8-block.*requantize=True"):
            mb.load_model(tmp_path, "cpu", quantization=wanted)
    loaded = mb.load_model(tmp_path, "cpu", quantization=wanted, requantize=True)
    mb.accelerate(model, wanted, requantize=True)
    assert layers_of(loaded)[1].config.quantization == (wanted[1] if isinstance(wanted, dict) else wanted)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
