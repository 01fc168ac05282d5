"""experts_implementation="moe_backends" against transformers' eager experts."""

import warnings

import pytest
import torch
import transformers

import moe_backends.integrations.transformers as hook
from moe_backends import functional
from tests.support.cases import assert_close
from tests.support.families import randn_routes, small_config, small_module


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
