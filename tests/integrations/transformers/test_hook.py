"""experts_implementation="moe_backends" against transformers' eager experts."""

import importlib
import inspect
import re
import warnings
from pathlib import Path

import pytest
import torch
import transformers

from moe_backends.integrations.transformers import hook
from moe_backends.runtime import functional
from tests.support.cases import assert_close
from tests.support.families import randn_routes, small_config, small_module
from tests.support.models import logits, small_model


@pytest.fixture
def calls(target, monkeypatch):
    """Sends the hook's calls to `target`, and records their arguments."""
    calls = []

    def fused_experts(*arguments, **keywords):
        calls.append(arguments)
        return functional.fused_experts(*arguments, **keywords, backend=target.backend)

    monkeypatch.setattr(hook, "fused_experts", fused_experts)
    return calls


def both_ways(experts, *arguments, forward=None):
    experts.config._experts_implementation = "eager"
    want = experts(*arguments)
    experts.config._experts_implementation = "moe_backends"
    return (experts if forward is None else forward)(*arguments), want


def inputs(device="cpu", tokens=20):
    return [tensor.to(device) for tensor in (8 * torch.randn(tokens, 32), *randn_routes(tokens, 16, 3))]


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "nemotron_h", "gemma4_text", "deepseek_v4", "lfm2_moe"])
def test_each_layout_and_gate_runs_on_the_modules_own_weights(target, calls, family):
    experts = small_module(small_config(family), r"Experts$").to(target.device)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "moe_backends")
        assert_close(*both_ways(experts, *inputs(target.device)))
    ((_, gate_up, down, *_),) = calls
    assert {gate_up.data_ptr(), down.data_ptr()} <= {tensor.data_ptr() for tensor in experts.parameters()}


def hooked_classes():
    for path in sorted((Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")):
        for name in re.findall(r"^@use_experts_implementation.*?^class (\w+)", path.read_text(), re.M | re.S):
            yield pytest.param(f"transformers.models.{path.parent.name}.{path.stem}", name, id=name)


def small_experts(modeling, name):
    """By the first of the family's configs that builds it, with a limit that the values reach."""
    kind, errors = getattr(modeling, name), []
    configs = importlib.import_module(modeling.__name__.replace("modeling_", "configuration_"))
    for candidate in (each for each in vars(configs).values() if getattr(each, "__module__", "") == configs.__name__):
        try:
            config = small_config(candidate)
            for key in {"swiglu_limit", "swiglu_limits", "expert_swiglu_limit_list"} & vars(config).keys():
                setattr(config, key, 0.5 if key == "swiglu_limit" else [0.5] * 99)
            if "num_local_experts" in str(config.to_dict().get("per_layer_config")):
                config = config.per_layer_config[config.num_hidden_layers - 1]
            known = {"layer_idx": 0, "intermediate_size": 24}
            experts = kind(config, **{key: known[key] for key in known.keys() & inspect.signature(kind).parameters})
        except (AttributeError, TypeError) as error:
            errors.append(error)
            continue
        for tensor in experts.state_dict().values():
            tensor.normal_(std=0.2)
        return experts.float()
    raise ExceptionGroup(f"no config builds {name}", errors)


@pytest.mark.parametrize(("module", "name"), list(hooked_classes()))
def test_every_family_that_uses_the_hook(module, name):
    """Outputs and gradients, with a repeated id. Those with a norm or a gate that we lack must say so."""
    experts = small_experts(importlib.import_module(module), name)
    count, hidden, _ = (experts.down_proj.mT if experts.is_transposed else experts.down_proj).shape
    x, (ids, weights) = 8 * torch.randn(20, hidden), randn_routes(20, count, 3)
    ids[0, 1] = ids[0, 0]
    leaves = [x.requires_grad_(), weights.requires_grad_(), *experts.parameters()]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got, want = both_ways(experts, x, ids, weights)
    assert_close(got, want, 1e-4)
    for pair in zip(*(torch.autograd.grad(y.square().sum(), leaves) for y in (got, want)), strict=True):
        assert_close(*pair, 1e-4)
    is_slow = name.startswith(("Ergo", "MuseSpark", "Inkling2"))
    assert sum("cannot express" in str(each.message) for each in caught) == is_slow


def test_pefts_merged_weights_are_seen_on_each_call():
    peft = pytest.importorskip("peft")
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    base = small_model("qwen3_moe")
    plain = logits(base)
    model = peft.get_peft_model(
        base, peft.LoraConfig(target_modules=[], target_parameters=targets, init_lora_weights=False)
    )
    base.set_experts_implementation("eager")
    want = logits(model)
    base.set_experts_implementation("moe_backends")
    assert_close(logits(model), want, 1e-4)
    with model.disable_adapter():
        assert_close(logits(model), plain, 1e-4)
    assert (want - plain).norm() > 0.01 * plain.norm()


def test_training(target, calls):
    experts = small_module(small_config("gpt_oss"), r"Experts$").to(target.device)
    x, ids, weights = inputs(target.device)
    leaves = [x.requires_grad_(), weights.requires_grad_(), *experts.parameters()]
    got, want = (torch.autograd.grad(y.square().sum(), leaves) for y in both_ways(experts, x, ids, weights))
    for pair in zip(got, want, strict=True):
        assert_close(*pair)


def test_ids_of_other_ranks_add_nothing():
    experts = small_module(small_config("mixtral"), r"Experts$")
    experts._is_expert_parallel = True
    x, ids, weights = inputs()
    want = experts(x, ids, weights * (ids < 8))
    assert_close(hook.experts_forward(experts, x, ids.masked_fill(ids >= 8, 16), weights), want)


def test_an_unknown_gate_runs_eagerly_and_says_so_once():
    experts = small_module(small_config("mixtral", hidden_act="mish"), r"Experts$")
    with pytest.warns(RuntimeWarning, match="cannot express the activation in MixtralExperts") as caught:
        results = [both_ways(experts, *inputs()) for _ in range(2)]
    assert len(caught) == 1
    assert_close(*results[0])


@pytest.mark.parametrize("on_the_class", [False, True])
def test_a_clamp_that_no_attribute_announces_is_not_dropped(on_the_class):
    experts = small_module(small_config("mixtral"), r"Experts$")
    plain = type(experts)._apply_gate
    if on_the_class:
        members = {"_apply_gate": lambda self, projected: plain(self, projected.clamp(max=500))}
        experts.__class__ = type("Clamped", (type(experts),), members)
    else:
        experts._apply_gate = lambda projected: plain(experts, projected.clamp(max=500))
    with pytest.warns(RuntimeWarning, match="cannot express"):
        both_ways(experts, *inputs())


def test_compiled_modules_each_keep_their_own_limit():
    torch.compiler.reset()
    for limit in (1.0, 3.0):
        experts = small_module(small_config("deepseek_v4", swiglu_limit=limit), r"Experts$")
        compiled = torch.compile(experts, fullgraph=True, dynamic=True, backend="aot_eager")
        assert_close(*both_ways(experts, *inputs(), forward=compiled))


def test_a_whole_model_by_the_keyword(target, calls, tmp_path):
    config = transformers.Qwen3MoeConfig(
        vocab_size=64, hidden_size=32, moe_intermediate_size=16, num_experts=6, num_experts_per_tok=2,
        num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=2, initializer_range=0.2,
    )  # fmt: skip
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    tokens = torch.randint(64, (2, 9), device=target.device)
    got, want = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation=name).to(target.device)(
            tokens
        )
        for name in ("moe_backends", "eager")
    )
    assert len(calls) == 2
    assert_close(got.logits, want.logits)
