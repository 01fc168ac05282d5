"""Adapters that PEFT wrote, in whole models."""

import copy
import dataclasses
import json

import pytest
import torch

import moe_backends as mb
from tests.support.cases import assert_close
from tests.support.models import logits, small_model

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def trained(base, folder, **options):
    """PEFT's merged model, for an adapter that it saves in `folder`."""
    options = {"r": 3, "lora_alpha": 4, "target_modules": [], "target_parameters": EXPERTS} | options
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(init_lora_weights=False, **options))
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.merge_and_unload()


def accelerated(base):
    model = copy.deepcopy(base)
    mb.accelerate(model)
    return model


def layers_of(model):
    return [module for module in model.modules() if isinstance(module, mb.MoELayer)]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {}),
        ("qwen3_moe", {"use_rslora": True, "rank_pattern": {r"1\.mlp\.experts\.down_proj": 2}}),
        ("qwen3_moe", {"target_modules": ["gate_proj", "up_proj", "down_proj"], "target_parameters": None}),
        ("gpt_oss", {}),
        ("gpt_oss", {"target_parameters": EXPERTS[:1], "alpha_pattern": {"gate_up_proj": 7}}),
        ("llama4_text", {}),
        ("granitemoe", {}),
        ("gemma4_text", {}),
        ("nemotron_h", {"target_parameters": ["experts.up_proj", "experts.down_proj"]}),
    ],
)
def test_the_logits_are_those_of_pefts_merged_model(tmp_path, family, options):
    base = small_model(family)
    want, model = logits(trained(base, tmp_path, **options)), accelerated(base)
    assert mb.reference.relative_error(logits(model), want) > 1e-2
    mb.load_adapter(model, tmp_path)
    assert_close(logits(model), want, 1e-5)


@pytest.mark.parametrize("layout", ["per-expert", "stacked-3d"])
def test_a_converted_adapter_gives_the_same_logits(tmp_path, layout):
    base = small_model("gpt_oss")
    want, model = logits(trained(base, tmp_path / "peft")), accelerated(base)
    mb.lora.load(tmp_path / "peft").save(tmp_path / layout, layout)
    mb.load_adapter(model, tmp_path / layout)
    assert_close(logits(model), want, 1e-5)


def test_unsloths_adapter_for_gpt_oss(tmp_path):
    """Unsloth gives each expert linear modules of its own, which PEFT then adapts."""
    base = small_model("gpt_oss")
    listed, stock = copy.deepcopy(base), copy.deepcopy(base)
    for experts in (layer.mlp.experts for layer in listed.model.layers):
        for name in ("gate_up_proj", "down_proj"):
            stack = experts._parameters.pop(name)
            experts.add_module(f"{name}s", torch.nn.ModuleList(torch.nn.Linear(*each.shape) for each in stack))
            for linear, weight in zip(getattr(experts, f"{name}s"), stack, strict=True):
                linear.weight.data = weight.T.clone()
    patterns = {"rank_pattern": {"down_projs.3": 2}, "alpha_pattern": {r"gate_up_projs\.\d": 7}}
    merged = trained(listed, tmp_path / "unsloth", target_modules=r".*_projs\.\d+", target_parameters=None, **patterns)
    for name, stack in base.state_dict().items():
        if name.endswith(tuple(EXPERTS)):
            stack.copy_(torch.stack([linear.weight.T for linear in merged.get_submodule(f"{name}s")]))
    config = json.loads((path := tmp_path / "unsloth" / "adapter_config.json").read_text())
    path.write_text(json.dumps(config | {"auto_mapping": None}))  # the names alone must tell the order of the rows
    mb.lora.load(tmp_path / "unsloth").save(tmp_path / "converted", "fused", uniform=True)
    for folder in ("unsloth", "converted"):
        mb.load_adapter(model := accelerated(stock), tmp_path / folder)
        assert_close(logits(model), logits(base), 1e-5)


@pytest.mark.parametrize("family", ["qwen3_moe", "gemma4_text"])
def test_each_sequence_gets_its_own_adapter(tmp_path, family):
    base = small_model(family)
    model = accelerated(base)
    first_layer = [f"0.{'mlp.' * (family == 'qwen3_moe')}{name}" for name in EXPERTS]
    wanted = {
        0: logits(trained(base, tmp_path / "0")),
        1: logits(trained(base, tmp_path / "1", r=5, target_parameters=first_layer)),
        -1: logits(base),
    }
    assert [mb.load_adapter(model, tmp_path / name) for name in "01"] == [0, 1]
    for first, second in [(0, 1), (-1, 0), (1, -1), (-1, -1)]:
        mb.select_adapters(model, [first, second])
        assert_close(logits(copy.deepcopy(model)), torch.stack([wanted[first][0], wanted[second][1]]), 1e-5)
    mb.select_adapters(model, [0, 1])
    with pytest.raises(ValueError, match="for 2 sequences, and the batch has 1"):
        model(torch.arange(3, 9)[None])
    with pytest.raises(ValueError, match=r"no adapter 2; those that are loaded are \[0, 1\]"):
        mb.select_adapters(model, 2)


def test_beams_keep_their_sequences_adapter(tmp_path):
    base, prompts = small_model("qwen3_moe"), torch.tensor([[5, 6, 7]] * 2)
    merged, model = trained(base, tmp_path, lora_alpha=60), accelerated(base)
    mb.select_adapters(model, torch.tensor([-1, mb.load_adapter(model, tmp_path)]).repeat_interleave(3))
    options = {"num_beams": 3, "min_new_tokens": 6, "max_new_tokens": 6}
    want = [each.generate(prompts[:1], **options)[0].tolist() for each in (base, merged)]
    assert want[0] != want[1]
    assert model.generate(prompts, **options).tolist() == want


def test_an_unloaded_adapters_number_is_not_used_again(tmp_path):
    base = small_model("qwen3_moe")
    trained(base, tmp_path / "old")
    want, model = logits(trained(base, tmp_path / "new")), accelerated(base)
    old = mb.load_adapter(model, tmp_path / "old")
    with pytest.raises(ValueError, match="adapter 0 is selected"):
        mb.unload_adapter(model, old)
    mb.select_adapters(model, -1)
    mb.unload_adapter(model, old)
    assert mb.load_adapter(model, tmp_path / "new") == 1
    assert [layer.adapters.slots for layer in layers_of(model)] == [{0}, {0}]
    assert_close(logits(model), want, 1e-5)
    with pytest.raises(ValueError, match="no adapter 0"):
        mb.select_adapters(model, old)


@pytest.mark.parametrize(
    ("family", "parameters", "sizes"),
    [
        ("gpt_oss", EXPERTS, {}),
        ("llama4_text", EXPERTS[1:], {}),
        ("llama4_text", EXPERTS[1:], {"intermediate_size": 32}),
    ],
)
def test_the_model_beats_what_the_adapter_says_of_its_base(tmp_path, family, parameters, sizes):
    base = small_model(family, **sizes)
    want, model = logits(trained(base, tmp_path, target_parameters=parameters)), accelerated(base)
    path = tmp_path / "adapter_config.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"auto_mapping": None, "base_model_name_or_path": "mixtral"})
    )
    mb.load_adapter(model, tmp_path)
    assert_close(logits(model), want, 1e-5)


def test_gate_and_up_are_never_mixed_up(tmp_path):
    base = small_model("gpt_oss")
    want, model = logits(trained(base, tmp_path / "peft")), accelerated(base)
    with pytest.warns(UserWarning, match="base is unknown"):
        mb.lora.Adapter(mb.lora.load(tmp_path / "peft").layers).save(tmp_path / "concatenated", "fused")
    for adapter in (tmp_path / "concatenated", mb.lora.load(tmp_path / "concatenated", interleaved=True)):
        mb.load_adapter(model, adapter)
        assert_close(logits(model), want, 1e-5)
    misread = mb.lora.load(tmp_path / "peft", interleaved=False)
    misread.save(tmp_path / "misread", "per-expert")
    for adapter in (misread, tmp_path / "misread"):
        with pytest.raises(ValueError, match="read with interleaved=False, and gpt_oss needs True"):
            mb.load_adapter(model, adapter)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "phimoe"])
@pytest.mark.parametrize("peft_first", [True, False])
def test_an_adapter_that_peft_loads_too_is_applied_once(tmp_path, family, peft_first):
    base = small_model(family)
    want = logits(trained(base, tmp_path, target_modules=["q_proj", "o_proj"]))
    model = accelerated(base)
    if peft_first:
        model = peft.PeftModel.from_pretrained(model, tmp_path)
    with pytest.warns(UserWarning, match="not applied here"):
        mb.load_adapter(model, tmp_path)
    if not peft_first:
        model = peft.PeftModel.from_pretrained(model, tmp_path)
    assert_close(logits(model), want, 1e-5)


def test_another_adapter_in_peft_adds_to_ours(tmp_path):
    base = small_model("qwen3_moe")
    merged = trained(base, tmp_path / "ours")
    want = logits(trained(merged, tmp_path / "pefts"))
    model = peft.PeftModel.from_pretrained(accelerated(base), tmp_path / "pefts")
    mb.load_adapter(model, tmp_path / "ours")
    assert_close(logits(model), want, 1e-5)


def test_a_quantized_model_takes_an_adapter(tmp_path):
    small_model("qwen3_moe").save_pretrained(tmp_path / "base")
    model, base = mb.load_model(tmp_path / "base", "cpu", quantization="w8a16"), small_model("qwen3_moe")
    base = type(base).from_pretrained(tmp_path / "base")
    for decoder, layer in zip(base.model.layers, layers_of(model), strict=True):
        weights = layer.read_weights()
        decoder.mlp.experts.load_state_dict({"gate_up_proj": weights["gate_up"], "down_proj": weights["down"]})
    want = logits(trained(base, tmp_path / "adapter"))
    mb.load_adapter(model, tmp_path / "adapter")
    assert_close(logits(model), want, 1e-5)


def test_what_is_not_applied_is_reported(tmp_path):
    base = small_model("qwen3_moe")
    trained(base, tmp_path / "both", target_modules=["q_proj"])
    trained(base, tmp_path / "attention", target_modules=["q_proj"], target_parameters=None)
    with pytest.warns(UserWarning, match="4 tensors .* are not applied here, such as .*q_proj"):
        mb.load_adapter(accelerated(base), tmp_path / "both")
    with pytest.raises(ValueError, match="nothing for routed experts"):
        mb.load_adapter(accelerated(base), tmp_path / "attention")
    with pytest.raises(ValueError, match=r"call moe_backends\.accelerate on it first"):
        mb.load_adapter(base, tmp_path / "both")


def test_an_adapter_that_does_not_fit_leaves_the_model_as_it_was(tmp_path):
    base = small_model("qwen3_moe")
    trained(base, tmp_path)
    model, (first, second) = accelerated(base), mb.lora.load(tmp_path).layers.values()
    before = logits(model)
    for layers, message in [
        ({0: first, 1: dataclasses.replace(second, down=second.up)}, "for down; this layer needs"),
        ({0: first, 2: second}, "no accelerated block there"),
        ({0: dataclasses.replace(first, name="model.encoder.layers.0.mlp")}, "experts in model.encoder.layers.0.mlp"),
        ({0: dataclasses.replace(first, name="model.layers.0.mpl")}, "experts in model.layers.0.mpl"),
    ]:
        with pytest.raises(ValueError, match=message):
            mb.load_adapter(model, mb.lora.Adapter(layers))
    assert not any(layer.adapters and layer.adapters.slots for layer in layers_of(model))
    assert torch.equal(logits(model), before)
    assert mb.load_adapter(model, tmp_path) == 0


@pytest.mark.parametrize("tokens", [1, 40])
def test_an_adapter_on_interleaved_stock_weights_runs_on_each_backend(target, tokens, tmp_path):
    base = small_model("gpt_oss", num_hidden_layers=1)
    merged, x = trained(base, tmp_path).to(target.device), target.randn(1, tokens, 32)
    mb.accelerate(base.to(target.device), backend=target.backend)
    mb.load_adapter(base, tmp_path)
    with torch.no_grad():
        assert_close(*(each.model.layers[0].mlp(x)[0] for each in (base, merged)), 1e-4)
