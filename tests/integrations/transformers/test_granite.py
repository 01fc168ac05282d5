"""A real model, loaded by name."""

import copy
import json
from pathlib import Path

import pytest
import torch
import transformers
from typer.testing import CliRunner

import moe_backends as mb
from benchmarks.perplexity import perplexity, take_weights
from moe_backends_command import app
from tests.support.cases import assert_close
from tests.support.models import logits
from tests.support.processes import torchrun
from tests.support.saved import open_stock, per_expert_rule

pytestmark = pytest.mark.granite
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT = "Explain why the sky is blue."


def test_its_config():
    router = mb.RouterConfig(score_after_top_k=True, renormalize=False)
    assert mb.MoEConfig.from_pretrained(GRANITE) == mb.MoEConfig(1024, 512, 32, 8, router=router)


def test_one_process_and_two_ranks_generate_the_same_32_tokens_as_eager_experts():
    options = ["--dtype", "float32", "--device", "cpu", "--max-new-tokens", "32", "--json"]
    result = CliRunner().invoke(app, ["generate", GRANITE, PROMPT, *options], catch_exceptions=False)
    assert "model.layers.{0-23}.block_sparse_moe: whole block on cpu in float32" in result.stderr

    model = transformers.AutoModelForCausalLM.from_pretrained(
        GRANITE, dtype=torch.float32, experts_implementation="eager"
    )
    inputs = transformers.AutoTokenizer.from_pretrained(GRANITE).apply_chat_template(
        [{"role": "user", "content": PROMPT}], add_generation_prompt=True, return_tensors="pt"
    )
    want = model.generate(**inputs, max_new_tokens=32, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    assert len(want) == 32
    assert json.loads(result.stdout)["token_ids"] == want.tolist()

    del model
    example = Path(__file__).parents[3] / "examples/parallel_granite.py"
    parallel = json.loads(torchrun(2, example, PROMPT, CUDA_VISIBLE_DEVICES="").stdout)
    assert parallel["token_ids"] == want.tolist()
    assert parallel["slots_here"] == 17
    assert parallel["rebalances"] > 24


@torch.no_grad()
def test_perplexity_through_accelerate_is_that_of_transformers_on_the_same_weights():
    """On the first six layers; benchmarks/perplexity.py does so for all."""
    text = (Path(__file__).parents[3] / "README.md").read_text()
    windows = transformers.AutoTokenizer.from_pretrained(GRANITE)(text, return_tensors="pt").input_ids[None, :, :128]
    stock = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32, num_hidden_layers=6)
    layer, x = (
        mb.MoELayer.from_pretrained(GRANITE, layer=5, device="cpu", dtype=torch.float32),
        torch.randn(1, 20, 1024),
    )
    assert_close(layer(x), stock.model.layers[5].block_sparse_moe(x))
    for quantization in (None, "w4a16"):
        model = copy.deepcopy(stock)
        assert {entry.taken for entry in mb.accelerate(model, quantization).entries} == {"block"}
        take_weights(stock, model)
        assert perplexity(model, windows) == pytest.approx(perplexity(stock, windows), rel=0.005)


@pytest.mark.parametrize("quantization", ["w4a16", "fp8-block"])
def test_the_quantize_command_on_the_first_two_layers(quantization, tmp_path):
    source, out = str(tmp_path / "source"), str(tmp_path / "out")
    transformers.AutoModelForCausalLM.from_pretrained(GRANITE, num_hidden_layers=2).save_pretrained(source)
    words = ["quantize", source, out, "--quantization", quantization, "--device", "cpu"]
    assert CliRunner().invoke(app, words, catch_exceptions=False).exit_code == 0
    model = mb.load_model(source, "cpu", quantization=quantization)
    assert torch.equal(logits(mb.load_model(out, "cpu")), logits(model))
    mb.restore(model)
    with per_expert_rule("granitemoe"):
        assert_close(logits(open_stock(out)), logits(model), 1e-2)
