"""Training an adapter for a model's experts, alone and beside PEFT."""

import copy
import json
import shutil
import subprocess
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard

import moe_backends as mb
from moe_backends.integrations.transformers import trained_folder
from moe_backends.lora.factors import named_factors
from tests.support.cases import assert_close
from tests.support.models import logits, small_model
from tests.support.ranks import run_ranks

peft = pytest.importorskip("peft")
pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning:peft"),
    pytest.mark.filterwarnings("ignore:.*(subfolder trainable/experts|not applied here|differ in scale)"),
]

TOKENS = torch.randint(3, 64, (8, 9), generator=torch.Generator().manual_seed(3))


def frozen(base, *arguments, **keywords):
    model = copy.deepcopy(base)
    mb.accelerate(model, *arguments, **keywords)
    return model.requires_grad_(False)


def with_peft(model, **options):
    options = {"r": 2, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"]} | options
    return peft.get_peft_model(model, peft.LoraConfig(**options))


def factors(model):
    return {name: each for name, each in model.named_parameters() if ".adapters.trainable." in name}


def step(model, count=2):
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 0.03)
    for _ in range(count):
        model(TOKENS, labels=TOKENS, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return logits(model)


def assert_same_layers(got, want):
    assert list(got.layers) == list(want.layers)
    for number, layer in want.layers.items():
        torch.testing.assert_close(named_factors(got.layers[number]), named_factors(layer), rtol=0, atol=0)


def test_it_starts_as_the_base_model_and_only_the_experts_are_frozen():
    base = small_model("gpt_oss")
    model = frozen(base).requires_grad_()
    number = mb.lora.add_trainable(model, rank=3, alpha=5)
    assert_close(logits(model), logits(base))
    is_frozen = {name for name, each in model.named_parameters() if not each.requires_grad}
    assert is_frozen == {name for name, _ in base.named_parameters() if ".experts." in name}
    with pytest.warns(UserWarning, match="trainable parameters are not part of an adapter, such as model.embed"):
        layer = mb.lora.from_model(model).layers[1]
    assert (layer.name, layer.gate.a is layer.up.a, layer.down.scale) == ("model.layers.1.mlp", True, 5 / 3)
    for each in layer.projections.values():
        assert (len(each.a), each.rank, bool(each.b.any())) == (16, 3, False)
        assert 0.95 < each.a.abs().max() * each.a.shape[2] ** 0.5 <= 1

    with pytest.raises(ValueError, match="has a trainable adapter already, with the number 0"):
        mb.lora.add_trainable(model)
    with pytest.raises(ValueError, match="has adapters"):
        mb.accelerate(model, "w8a16", requantize=True)
    mb.select_adapters(model, -1)
    with pytest.raises(ValueError, match="cannot keep the trainable adapter"):
        mb.restore(model)
    mb.unload_adapter(model, number)
    mb.restore(model)
    assert model.state_dict().keys() == base.state_dict().keys()


def test_bad_input_changes_nothing(monkeypatch):
    base = small_model("qwen3_moe")
    model = frozen(base).requires_grad_()
    for given, keywords, message in [
        (base, {}, "not accelerated"),
        (model, {"rank": 0}, "rank must be"),
        (model, {"alpha": float("nan")}, "alpha must be"),
        (model, {"shared_outer": 1}, "shared_outer must be"),
        (with_peft(frozen(base), target_parameters=["experts.down_proj"]), {}, "PEFT has an adapter for the experts"),
        (frozen(small_model("ernie4_5_vl_moe_text")), {}, "does not identify these"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            mb.lora.add_trainable(given, **keywords)
    with pytest.raises(ValueError, match="has no trainable adapter"):
        mb.lora.from_model(model)

    def run_out(*arguments, **keywords):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(model.model.layers[1].mlp.layer, "add_adapter", run_out)
    with pytest.raises(torch.OutOfMemoryError):
        mb.lora.add_trainable(model)
    assert not factors(model)
    assert all(each.requires_grad for each in model.parameters())
    assert_close(logits(model), logits(base))


@pytest.mark.parametrize(
    "family", ["qwen3_moe", "gpt_oss", "mixtral", "granitemoe", "llama4_text", "gemma4_text", "nemotron_h"]
)
def test_load_adapter_and_peft_give_the_trained_logits(family, tmp_path):
    base = small_model(family)
    mb.lora.add_trainable(model := frozen(base), rank=3, alpha=5)
    want = step(model)
    assert mb.reference.relative_error(logits(base), want) > 1e-2
    mb.lora.from_model(model).save(tmp_path, "fused")
    mb.load_adapter(served := frozen(base), tmp_path)
    assert_close(logits(served), want)
    assert_close(logits(peft.PeftModel.from_pretrained(base, tmp_path)), want)


@pytest.mark.parametrize("peft_comes_first", [True, False])
def test_it_trains_beside_peft_and_both_are_saved_in_every_layout(peft_comes_first, tmp_path):
    small_model("qwen3_moe").save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    options = {"layers_to_transform": [1], "use_rslora": True, "modules_to_save": ["model.norm"], "lora_dropout": 0.1}
    model = with_peft(frozen(base), **options) if peft_comes_first else frozen(base)
    mb.lora.add_trainable(model, rank=4, alpha=6, shared_outer=True)
    model = (model if peft_comes_first else with_peft(model, **options)).eval()
    want, adapter = step(model), mb.lora.from_model(model)
    assert all(each.any() for name, each in model.named_parameters() if "lora_" in name)
    assert adapter.other_scales["model.layers.1.self_attn.q_proj"] == 6 / 2**0.5
    with model.disable_adapter():
        assert_close(logits(model), logits(base))
    assert torch.equal(logits(model), want)

    for layout in mb.lora.Layout:
        adapter.save(folder := tmp_path / layout, layout)
        assert json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"] == base.name_or_path
        assert_same_layers(loaded := mb.lora.load(folder), adapter)
        torch.testing.assert_close(loaded.others, adapter.others)
        if layout.is_read_by_peft:
            assert_close(logits(peft.PeftModel.from_pretrained(copy.deepcopy(base), folder)), want)
    mb.load_adapter(resumed := frozen(base), tmp_path / "fused", trainable=True)
    resumed = peft.PeftModel.from_pretrained(resumed, tmp_path / "fused", is_trainable=True)
    assert_same_layers(mb.lora.from_model(resumed), adapter)
    assert_close(logits(resumed), want)
    assert all(each.requires_grad for each in factors(resumed).values())


@pytest.mark.parametrize("quantization", [None, "w8a16"])
def test_pefts_copy_of_the_adapter_is_dropped_even_if_the_first_expert_has_no_update(quantization, tmp_path):
    base = small_model("qwen3_moe")
    mb.lora.add_trainable(model := with_peft(frozen(base, quantization)), rank=2)
    step(model)
    for each in factors(model).values():
        each.detach()[0] = 0
    mb.lora.from_model(model).save(tmp_path, "fused")
    served = peft.PeftModel.from_pretrained(frozen(base, quantization), tmp_path, is_trainable=True)
    mb.load_adapter(served, tmp_path, trainable=True)
    assert dict(served.named_parameters()).keys() == dict(model.named_parameters()).keys()
    assert_close(logits(served), logits(model))


def test_an_adapter_of_peft_that_no_file_can_hold_with_ours_is_refused():
    base = small_model("qwen3_moe")
    for options, message in [({"use_dora": True}, "use_dora"), ({"target_parameters": ["down_proj"]}, "two adapters")]:
        mb.lora.add_trainable(model := frozen(base))
        with pytest.raises(ValueError, match=message):
            mb.lora.from_model(with_peft(model, **options))
    with pytest.warns(UserWarning, match="PEFT has an adapter for the experts too"):
        logits(model)


def test_checkpointing_compiling_and_copying_keep_the_gradients():
    model = frozen(small_model("gpt_oss", num_hidden_layers=1))
    mb.lora.add_trainable(model, rank=2)
    step(model.train(), 1)

    def gradients(model, call):
        model.zero_grad()
        call(TOKENS, use_cache=False).logits.square().mean().backward()
        return {name: each.grad for name, each in factors(model).items()}

    want = gradients(model, model)
    for mode in ("reentrant", "not reentrant", "compiled"):
        other = copy.deepcopy(model)
        if mode != "compiled":
            other.gradient_checkpointing_enable({"use_reentrant": mode == "reentrant"})
        call = torch.compile(other, fullgraph=True, backend="aot_eager") if mode == "compiled" else other
        for name, got in gradients(other, call).items():
            assert_close(got, want[name], 1e-4)


def train(model, folder, resume=None, **options):
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=2, max_steps=4, save_steps=2, learning_rate=0.02, report_to=[],
        disable_tqdm=True, use_cpu=True, **options,
    )  # fmt: skip
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    scores = iter([{"score": 1}, {"score": 0}])
    trainer = transformers.Trainer(model, arguments, None, data, data[:2], compute_metrics=lambda _: next(scores))
    trainer.train(resume and str(resume))
    return logits(model.eval())


@pytest.mark.parametrize(("source", "has_peft"), [("dense", False), ("w4a16", True), ("quantized folder", False)])
def test_trainer_saves_and_resumes(source, has_peft, tmp_path):
    small_model("granitemoe", hidden_size=128, intermediate_size=128).save_pretrained(tmp_path / "base")
    if source == "quantized folder":
        mb.load_model(tmp_path / "base", "cpu", quantization="w4a16").save_pretrained(tmp_path / "base")

    def opened():
        return mb.load_model(tmp_path / "base", "cpu", quantization="w4a16" if source == "w4a16" else None)

    def prepared(**options):
        mb.lora.add_trainable(model := opened(), **{"rank": 2, "shared_outer": has_peft} | options)
        return with_peft(model, task_type="CAUSAL_LM") if has_peft else model

    want = train(model := prepared(), tmp_path / "run")
    assert all(each.any() for each in factors(model).values())
    middle, last = tmp_path / "run/checkpoint-2", tmp_path / "run/checkpoint-4"
    assert_close(train(prepared(), tmp_path / "resumed", middle), want)
    with pytest.raises(ValueError, match="another rank, alpha or shared_outer"):
        train(prepared(alpha=1), tmp_path / "resumed", middle)

    if has_peft:
        served = peft.PeftModel.from_pretrained(opened(), last)
    else:
        with pytest.warns(UserWarning, match="also holds a trained adapter"):
            served = mb.load_model(last, "cpu")
    mb.load_adapter(served, last)
    assert_close(logits(served), want)

    best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "metric_for_best_model": "score"}
    train(model := prepared(), tmp_path / "best", **best)
    saved = mb.lora.load(tmp_path / "best/checkpoint-2/trainable/experts")
    assert_same_layers(trained_folder.gather(model, None, True), saved)
    with pytest.raises(FileNotFoundError, match="has no trainable/experts to restore it from"):
        train(prepared(), tmp_path / "resumed", tmp_path / "base")


@pytest.mark.parametrize("shared_outer", [False, True])
def test_an_adapter_that_was_saved_before_its_first_step_resumes_with_the_same_shapes(shared_outer, tmp_path):
    base = small_model("qwen3_moe")
    mb.lora.add_trainable(model := frozen(base), 2, shared_outer=shared_outer)
    state = copy.deepcopy(model.state_dict())
    want = step(model)
    for _ in range(2):  # the second replaces the first
        model.save_pretrained(tmp_path, state_dict=state)
    mb.load_adapter(resumed := frozen(base), tmp_path, trainable=True)
    assert_close(step(resumed), want)
    model.load_state_dict(state)
    assert_close(logits(model), logits(base))


def warnings_of(function, *arguments, **keywords):
    """Return the call's result, and its warnings about a part of a checkpoint that it leaves out."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = function(*arguments, **keywords)
    return result, " ".join(str(each.message) for each in caught if "not applied" in str(each.message))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A base model, the folder of both adapters after training, and the logits with them."""
    base, folder = small_model("qwen3_moe"), tmp_path_factory.mktemp("checkpoint")
    mb.lora.add_trainable(model := frozen(base), 2)
    want = step(model := with_peft(model))
    model.save_pretrained(folder)
    return base, folder, want


def test_a_subfolder_from_an_earlier_save_is_not_taken_for_the_adapter(checkpoint, tmp_path):
    base, folder, _ = checkpoint
    shutil.copytree(folder, copied := tmp_path / "copy", copy_function=shutil.copyfile)
    mb.load_adapter(frozen(base), copied)
    newer = with_peft(copy.deepcopy(base), target_parameters=["experts.down_proj"], init_lora_weights=False)
    newer.save_pretrained(copied)
    with pytest.warns(UserWarning, match="left from an earlier save.* own adapter is loaded instead"):
        mb.load_adapter(served := frozen(base), copied)
    served, said = warnings_of(peft.PeftModel.from_pretrained, served, copied)
    assert not said
    assert_close(logits(served), logits(newer))

    with_peft(frozen(base)).save_pretrained(copied)
    mb.lora.add_trainable(model := frozen(base), 2)
    for load in (mb.load_adapter, trained_folder.restore):
        with pytest.raises(ValueError, match=r"earlier save, because adapter_model\.safetensors was written after it"):
            load(model, copied)
    mb.load_adapter(frozen(base), copied / "trainable/experts")

    for _ in range(2):  # the second makes the subfolder current again
        model.save_pretrained(whole := tmp_path / "whole")
        trained_folder.restore(model, whole)
        small_model("qwen3_moe", vocab_size=96).save_pretrained(whole)
        with pytest.warns(UserWarning, match=r"earlier save, because model\.safetensors"):
            other = mb.load_model(whole, "cpu")
        with pytest.raises(ValueError, match="earlier save"):
            mb.load_adapter(other, whole)
    (whole / "model.safetensors").unlink()
    mb.load_adapter(frozen(base), whole)


def test_loading_half_of_a_checkpoint_warns_and_loading_the_other_half_does_not(checkpoint):
    base, folder, want = checkpoint
    for model in (with_peft(frozen(base)), served := frozen(base)):
        assert "PeftModel.from_pretrained" in warnings_of(mb.load_adapter, model, folder)[1]
    served, said = warnings_of(peft.PeftModel.from_pretrained, served, folder)
    assert not said
    assert_close(logits(served), want)

    assert "moe_backends.load_adapter" in warnings_of(frozen(base).load_adapter, str(folder))[1]
    mb.lora.add_trainable(untrained := frozen(base), 2)
    for model in (untrained, frozen(base)):
        resumed, said = warnings_of(peft.PeftModel.from_pretrained, model, folder, is_trainable=True)
        assert "moe_backends.load_adapter" in said
    assert not warnings_of(mb.load_adapter, resumed, folder, trainable=True)[1]
    assert_close(logits(resumed), want)
    assert all(each.requires_grad == ("lora_" in name) for name, each in resumed.named_parameters())

    trained_folder.restore(untrained, folder)  # as Trainer does
    assert not warnings_of(peft.PeftModel.from_pretrained, untrained, folder)[1]


_WITHOUT_TRAINING = """
import sys, pytest, moe_backends as mb
from tests.support.models import small_model

mb.accelerate(model := small_model("qwen3_moe"))
assert not {"peft", "transformers.trainer"} & sys.modules.keys()
import peft, transformers

with pytest.warns(UserWarning, match="also holds an adapter for the experts"):
    model = peft.PeftModel.from_pretrained(model, sys.argv[1], is_trainable=True)
arguments = transformers.TrainingArguments(sys.argv[2], report_to=[], use_cpu=True)
with pytest.raises(ValueError, match="call moe_backends.lora.add_trainable"):
    transformers.Trainer(model, arguments, None, [{"input_ids": [3]}]).train(sys.argv[1])
"""


def test_a_program_that_never_adds_a_trainable_adapter_is_told_that_the_checkpoint_has_one(checkpoint, tmp_path):
    subprocess.run([sys.executable, "-c", _WITHOUT_TRAINING, checkpoint[1], tmp_path], check=True)


@pytest.mark.parametrize("quantization", [None, "w8a16"])
def test_the_qlora_recipe_trains_the_experts(quantization):
    mb.lora.add_trainable(model := frozen(small_model("qwen3_moe").bfloat16(), quantization), 2)
    model = peft.prepare_model_for_kbit_training(model)
    with pytest.warns(UserWarning, match="is frozen and every B is still zero"):
        mb.lora.from_model(model)
    step(model := with_peft(model))
    assert all(each.any() for each in factors(model).values())


def test_peft_leaves_factors_frozen_that_were_frozen_on_purpose():
    mb.lora.add_trainable(model := frozen(small_model("qwen3_moe")), 2)
    for_inference = with_peft(copy.deepcopy(model).requires_grad_(False), inference_mode=True)
    for_inference.add_adapter("second", peft.LoraConfig(target_modules=["q_proj"]))
    assert not any(each.requires_grad for each in factors(for_inference).values())
    for name, each in factors(model).items():
        each.requires_grad_(name.endswith("_b"))
    assert all(each.requires_grad == name.endswith("_b") for name, each in factors(with_peft(model)).items())


@pytest.mark.parametrize("is_wrapped", [True, False])
def test_pefts_switches_turn_both_adapters_off_and_on(is_wrapped):
    base = small_model("qwen3_moe")
    mb.lora.add_trainable(model := frozen(base), 2)
    if is_wrapped:
        model = with_peft(model)
        disable, enable = model.disable_adapter_layers, model.enable_adapter_layers
    else:
        model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
        disable, enable = model.disable_adapters, model.enable_adapters
    want = step(model)
    disable(), disable()
    if is_wrapped:
        with model.disable_adapter():
            assert_close(logits(model), logits(base))
    assert_close(logits(model), logits(base))
    enable(), enable()
    assert torch.equal(logits(model), want)

    mb.select_adapters(model, -1)
    only_peft = logits(model)
    mb.select_adapters(model, 0)
    disable()
    mb.select_adapters(model, -1)
    enable()
    assert torch.equal(logits(model), only_peft)


def _on_two_ranks(folder):
    base = small_model("qwen3_moe")
    torch.manual_seed(5)
    mb.lora.add_trainable(alone := frozen(base), 3)
    first, want = mb.lora.from_model(alone), step(alone)
    trained = mb.lora.from_model(alone)
    alone.save_pretrained(folder / "alone")
    dist.barrier()
    for parallel in (mb.Parallel(dist.group.WORLD), mb.Parallel(None, dist.group.WORLD)):
        model = frozen(base, parallel=parallel)
        torch.manual_seed(5 + dist.get_rank())
        mb.lora.add_trainable(model, 3)
        assert_same_layers(mb.lora.from_model(model), first)
        assert_close(step(model), want, 1e-3)
        trained_folder.restore(model, folder / "alone")
        assert_close(logits(model), want)
        model.save_pretrained(folder / "parallel", state_dict=model.state_dict() if parallel.expert_group else None)
        assert_same_layers(mb.lora.load(folder / "parallel/trainable/experts"), trained)

    mb.lora.add_trainable(model := frozen(base), 3)
    for module in (*model.model.layers, model):
        fully_shard(module)
    trained_folder.restore(model, folder / "alone")
    assert_same_layers(mb.lora.from_model(model), trained)
    assert_close(step(model), step(alone), 1e-3)


def test_on_two_ranks(tmp_path):
    run_ranks(2, _on_two_ranks, tmp_path)
