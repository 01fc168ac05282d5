"""A real model, loaded by name."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from typer.testing import CliRunner

import moe_backends as mb
import moe_backends.integrations.transformers as hook
from moe_backends.cli.app import app
from tests.support.cases import assert_close
from tests.support.processes import torchrun

pytestmark = pytest.mark.granite
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT = "Explain why the sky is blue."


def test_its_config():
    router = mb.RouterConfig(score_after_top_k=True, renormalize=False)
    assert mb.MoEConfig.from_pretrained(GRANITE) == mb.MoEConfig(1024, 512, 32, 8, router=router)


def test_one_process_and_two_ranks_generate_the_same_32_tokens_as_eager_experts(monkeypatch):
    calls = []
    monkeypatch.setattr(hook, "fused_experts", lambda *a, **k: calls.append(None) or mb.fused_experts(*a, **k))
    options = ["--dtype", "float32", "--device", "cpu", "--max-new-tokens", "32", "--json"]
    result = CliRunner().invoke(app, ["generate", GRANITE, PROMPT, *options], catch_exceptions=False)
    assert len(calls) == 24 * 32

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
    example = Path(__file__).parents[1] / "examples/parallel_granite.py"
    parallel = json.loads(torchrun(2, example, PROMPT, CUDA_VISIBLE_DEVICES="").stdout)
    assert parallel["token_ids"] == want.tolist()
    assert parallel["slots_here"] == 17
    assert parallel["rebalances"] > 24


def test_a_layer_loads_from_the_hub():
    layer = mb.MoELayer.from_pretrained(GRANITE, layer=5, device="cpu", dtype=torch.float32)
    block = transformers.AutoModelForCausalLM.from_pretrained(GRANITE).model.layers[5].block_sparse_moe.float()
    x = torch.randn(1, 20, 1024)
    assert_close(layer(x), block(x))
