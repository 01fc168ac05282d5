"""compute-sanitizer over small odd shapes, on every kernel and both ways of reading weights."""

import dataclasses
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import moe_backends as mb
from tests.support.cases import EVERY_OPTION, Target

pytestmark = pytest.mark.gpu
SANITIZER = shutil.which("compute-sanitizer")


def odd_shapes():
    gpu = Target("cuda", torch.device("cuda", 0))
    for config, counts in [
        (dataclasses.replace(EVERY_OPTION, dtype=torch.bfloat16), (1, 3, 45, 701, 4301)),
        (mb.MoEConfig(37, 19, 5, 3, num_zero_experts=1, expert_bias=True, dtype=torch.float16), (1, 7, 301)),
        (mb.MoEConfig(20, 12, 33, 3, dtype=torch.float32), (2, 67)),
    ]:
        for tokens in counts:
            gpu.check(config, tokens)
    print("all checked")


@pytest.mark.skipif(SANITIZER is None, reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_it_finds_nothing(tool):
    ours = "regex=^_(route|rank|scatter|grouped_gemm|combine|gate_up|down)$"
    command = [SANITIZER, "--tool", tool, "--error-exitcode", "1", "--kernel-name", ours]
    result = subprocess.run(
        [*command, sys.executable, "-c", f"from {__name__} import odd_shapes; odd_shapes()"],
        capture_output=True,
        text=True,
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},  # or an overrun lands in torch's own pool
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-2000:]
    assert "all checked" in result.stdout
