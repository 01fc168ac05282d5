"""`accelerate` changes no answer, in any family."""

import copy
import functools
import gc
import weakref

import pytest
import torch
import transformers

import moe_backends as mb
from tests.support.cases import assert_close
from tests.support.models import FAMILIES, OWN_ROUTER, logits, small_model


def layers(model):
    return [module for module in model.modules() if isinstance(module, mb.MoELayer)]


def taken(report):
    return [entry.taken for entry in report.entries]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_logits_and_the_names_stay_the_same(family):
    model = small_model(family)
    options = {"moe_mm_token_type_ids": torch.arange(22).view(2, 11) % 2} if "vl" in family else {}
    want, shapes = logits(model, **options), [(name, tensor.shape) for name, tensor in model.state_dict().items()]
    parameters = [(name, id(parameter)) for name, parameter in model.named_parameters()]
    report = mb.accelerate(model)
    assert set(taken(report)) == {"experts" if family in OWN_ROUTER else "block"}, report
    assert_close(logits(model, **options), want, 1e-4)
    assert all(layer.expert_load().sum() for layer in layers(model))
    assert [(name, tensor.shape) for name, tensor in model.state_dict().items()] == shapes
    assert [(name, id(parameter)) for name, parameter in model.named_parameters()] == parameters


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text", "jamba", "gemma4_text"])
@pytest.mark.parametrize("recorded_before", [False, True])
def test_router_logits_are_still_given(family, recorded_before):
    model, tokens = small_model(family), torch.randint(64, (1, 9))
    want = (model if recorded_before else copy.deepcopy(model)).model(tokens, output_router_logits=True).router_logits
    mb.accelerate(model)
    got = model.model(tokens, output_router_logits=True).router_logits
    assert_close(torch.stack(got), torch.stack(want), 1e-4)


@pytest.mark.parametrize("family", ["qwen2_moe", "granitemoehybrid", "phimoe"])
def test_training_reaches_what_was_trainable(family):
    model, tokens = small_model(family), torch.randint(64, (2, 9))
    model.model.layers[0].requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.requires_grad &= not name.endswith(("experts.down_proj", "mlp.gate.weight"))
    sizes = []
    for change in (lambda model: None, mb.accelerate):
        change(model)
        model.zero_grad()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        sizes.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]).sort().values)
    assert_close(sizes[1], sizes[0], 1e-4)


def test_jitter_applies_in_training_alone():
    model = small_model("mixtral", router_jitter_noise=0.1).train()
    assert taken(mb.accelerate(model)) == ["block"] * 2
    assert not torch.equal(logits(model), logits(model))
    assert torch.equal(logits(model.eval()), logits(model))


def test_each_blocks_dense_weights_are_freed_before_the_next_is_built(monkeypatch):
    model, alive = small_model("qwen2_moe", num_hidden_layers=3), []
    old = [weakref.ref(decoder.mlp.experts.down_proj.untyped_storage()) for decoder in model.model.layers]
    build = mb.MoELayer.__init__
    monkeypatch.setattr(
        mb.MoELayer,
        "__init__",
        lambda *given, **named: alive.append(sum(r() is not None for r in old)) or build(*given, **named),
    )
    gc.disable()
    try:
        mb.accelerate(model, "w8a16")
        assert (alive, [each() for each in old]) == ([3, 2, 1], [None] * 3)
    finally:
        gc.enable()


@pytest.mark.parametrize("family", ["qwen3_moe", "gemma4_text"])
def test_a_format_gives_the_answer_of_its_weights(family):
    model = small_model(family)
    stock, report = copy.deepcopy(model), mb.accelerate(model, "w4a16")
    for entry, layer in zip(report.entries, layers(model), strict=True):
        weights = layer.read_weights()
        stock.get_submodule(entry.name).experts.load_state_dict(
            {"gate_up_proj": weights["gate_up"], "down_proj": weights["down"]}
        )
        assert (entry.backend, entry.format, layer.experts.down.dtype) == ("cpu", "w4a16", torch.uint8)
    assert_close(logits(model), logits(stock), 1e-4)


def test_the_report_says_what_became_of_each_layer():
    model = small_model("qwen3_moe", num_hidden_layers=6)
    blocks = [decoder.mlp for decoder in model.model.layers]
    blocks[2].gate.top_k = 1
    blocks[3].experts.act_fn = torch.nn.Mish()
    blocks[4].forward = functools.partial(blocks[4].forward)
    want = logits(model)
    with pytest.warns(RuntimeWarning, match=r"did not take every layer:\nmodel.layers.3.mlp"):
        report = mb.accelerate(model)
    assert str(report).splitlines() == [
        "model.layers.{0-1,5}.mlp: whole block on cpu in float32",
        "model.layers.2.mlp: routed experts only on cpu in float32, because on sample tokens the block does not "
        "compute what its config says",
        "model.layers.3.mlp: left alone, because no layer can express the activation",
        "model.layers.4.mlp: routed experts only on cpu in float32, because the forward of its "
        "Qwen3MoeSparseMoeBlock was replaced",
    ]
    assert_close(logits(model), want, 1e-4)


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("nemotron_h", {"moe_latent_size": 16}, "a latent space"),
        ("mellum", {}, "routing of mellum is not in the table"),
    ],
)
def test_a_block_with_no_entry_keeps_its_own_code_around_our_experts(family, options, reason):
    model = small_model(family, **options)
    want, report = logits(model), mb.accelerate(model)
    assert (set(taken(report)), reason in str(report)) == ({"experts"}, True)
    assert_close(logits(model), want, 1e-4)


@pytest.mark.parametrize("top_k", [2, 7])
def test_experts_take_any_number_of_routes(top_k):
    model = small_model("gemma4_text")
    arguments = torch.randn(5, 32), torch.rand(5, 16).topk(top_k).indices, torch.rand(5, top_k)
    want = model.model.layers[0].experts(*arguments)
    mb.accelerate(model)
    assert_close(model.model.layers[0].experts(*arguments), want)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_model_is_taken_whole_and_generates(dtype):
    model = small_model("qwen3_moe").to(dtype)
    assert taken(mb.accelerate(model)) == ["block"] * 2
    assert model.generate(torch.tensor([[5, 6]]), min_new_tokens=3, max_new_tokens=3).shape == (1, 5)


def test_a_changed_rule_shows_in_16_bits_too():
    model = small_model("deepseek_v3").bfloat16()
    assert taken(mb.accelerate(copy.deepcopy(model))) == ["block"]
    model.model.layers[1].mlp.gate.topk_group = 4
    assert taken(mb.accelerate(model)) == ["experts"]


def test_a_float32_norm_before_a_bfloat16_block():
    model = small_model("qwen3_moe").bfloat16()
    mb.accelerate(model)
    block, x = model.model.layers[0].mlp, torch.randn(1, 5, 32).bfloat16()
    with torch.autocast("cpu"):
        assert torch.equal(block(x.float()), block(x).float())


def test_nothing_to_take_is_an_error_that_changes_nothing():
    with pytest.raises(ValueError, match="LlamaForCausalLM has no experts"):
        mb.accelerate(small_model("llama"))
    model = small_model("mixtral")
    names = list(model.state_dict())
    with pytest.raises(ValueError, match="quantization must be one of"):
        mb.accelerate(model, "int3")
    with pytest.raises(ValueError, match=r"can be taken:\n.*no input scale"):
        mb.accelerate(model, mb.Quantization("w8a8-fp8", static_activations=True))
    with pytest.raises(mb.BackendError, match="unknown backend"):
        mb.accelerate(model, backend="fast")
    with pytest.raises(ValueError, match="weights are not loaded"):
        mb.accelerate(copy.deepcopy(model).to("meta"))
    assert list(model.state_dict()) == names
    mb.accelerate(model)
    with pytest.raises(ValueError, match="accelerated already"):
        mb.accelerate(model)


def test_an_adapter_on_the_experts_is_never_dropped():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(small_model("qwen3_moe"), config)
    with pytest.raises(ValueError, match="merge that first"):
        mb.accelerate(model, "w8a16")
    want, merged = logits(model), model.merge_and_unload()
    assert taken(mb.accelerate(merged)) == ["block"] * 2
    assert_close(logits(merged), want, 1e-4)


def test_a_model_whose_inner_model_was_accelerated_is_saved_and_copied(tmp_path):
    model, other = small_model("deepseek_v3"), small_model("deepseek_v3")
    for each in (model, other):
        mb.accelerate(each.model, "w8a16")
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(mb.load_model(tmp_path, "cpu")), logits(model))
    other.load_state_dict(model.state_dict())
    assert torch.equal(logits(other), logits(model))
    assert torch.equal(logits(copy.deepcopy(model)), logits(model))


def test_it_compiles_whole_with_a_static_cache(target):
    model, prompt = small_model("qwen3_moe").to(target.device), target.tensor([[5, 6, 7]])
    options = {"min_new_tokens": 3, "max_new_tokens": 3, "do_sample": False, "cache_implementation": "static"}
    want = model.generate(prompt, **options, disable_compile=True)
    mb.accelerate(model, backend=target.backend)
    compiling = transformers.CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
    compiling._compile_all_devices = True
    torch.compiler.reset()
    assert torch.equal(model.generate(prompt, **options, compile_config=compiling), want)
    assert hasattr(model, "_compiled_call")


def test_a_block_whose_own_code_fails_still_gets_our_experts():
    model = small_model("qwen3_moe", moe_intermediate_size=139)
    model.set_experts_implementation("eager")
    want = logits(model)
    model.set_experts_implementation("grouped_mm")
    report = mb.accelerate(model)
    assert (taken(report), "own code failed on sample tokens" in str(report)) == (["experts"] * 2, True)
    assert_close(logits(model), want, 1e-4)
