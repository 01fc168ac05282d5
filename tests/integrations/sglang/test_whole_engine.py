"""SGLang's whole engine, which takes minutes to start."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.support.models import small_model


@pytest.mark.exhaustive
def test_it_gives_the_tokens_of_transformers_also_after_an_update(tmp_path):
    prompts, want = torch.randint(3, 60, (3, 7)), []
    for name in ("older", "newer"):
        model = small_model("qwen3_moe", eos_token_id=None)
        for parameter in model.parameters():
            parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
        model.save_pretrained(tmp_path / name)
        want.append(model.generate(prompts, max_new_tokens=8, do_sample=False)[:, 7:].tolist())
    arguments = tmp_path / "older", tmp_path / "newer", json.dumps(prompts.tolist())
    command = [sys.executable, "-m", "tests.integrations.sglang.whole_engine", *arguments]
    done = subprocess.run(command, env=os.environ | {"MOE_BACKENDS_SGLANG": "1"}, capture_output=True, text=True)
    assert want[0] != want[1]
    assert json.dumps(want) in done.stdout, done.stdout + done.stderr
    assert f"moe_backends takes {(layers := model.config.num_hidden_layers)} of {layers} MoE layers" in done.stderr
