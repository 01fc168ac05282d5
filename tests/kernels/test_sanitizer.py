"""compute-sanitizer over small odd shapes, on every kernel, with and without TMA."""

import dataclasses
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import moe_backends as mb
from moe_backends.testing import gradients
from moe_backends.testing.adapters import mixed_adapters
from moe_backends.testing.subject import Subject
from moe_backends_cuda.hopper import toolchain
from tests.support.cases import EVERY_OPTION, Target
from tests.support.hopper import GEMV_CASES, SANITIZED, TRAINING_CASES, needs_hopper

SANITIZER = shutil.which("compute-sanitizer")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(SANITIZER is None, reason="needs compute-sanitizer")]


def odd_shapes():
    gpu = Target("cuda", torch.device("cuda", 0))
    for config, counts in [
        (dataclasses.replace(EVERY_OPTION, dtype=torch.bfloat16), (1, 3, 45, 701, 4301)),
        (mb.MoEConfig(136, 8, 260, 2), (1030,)),
        (mb.MoEConfig(37, 19, 5, 3, num_zero_experts=1, expert_bias=True, dtype=torch.float16), (1, 7, 301)),
        (mb.MoEConfig(20, 12, 33, 3, dtype=torch.float32), (2, 67)),
        (mb.MoEConfig(144, 48, 3, 2, quantization="fp8-block"), (1, 11)),
        (mb.MoEConfig(96, 32, 3, 2, quantization=mb.Quantization("w4a8", group_size=64, zero_points=True)), (1, 11)),
        (mb.MoEConfig(96, 160, 3, 2, quantization="mxfp4"), (1, 170)),
        (mb.MoEConfig(37, 19, 3, 2, quantization="nvfp4"), (11,)),
        (mb.MoEConfig(96, 32, 3, 2, quantization=mb.Quantization("w4a4-nvfp4", static_activations=True)), (1, 11)),
    ]:
        for tokens in counts:
            gpu.check(config, tokens)
    for sizes, counts in [((37, 19, 5, 3), (1, 301)), ((40, 264, 19, 3), (1, 3))]:
        mixed_adapters(Subject.find(gpu.backend, gpu.device), mb.MoEConfig(*sizes, dtype=torch.float16), counts)
    print("all checked")


def training():
    subject, on_input = Subject.find("cuda"), mb.RouterConfig(weight_on_input=True)
    gradients.gradients(subject, mb.MoEConfig(37, 19, 5, 3, expert_bias=True, router=on_input), (7, 401))
    gradients.adapter_gradients(subject, mb.MoEConfig(96, 160, 3, 2, quantization="w4a16"), (170,))
    gradients.gradients(subject, mb.MoEConfig(264, 8, 37, 1, router=mb.RouterConfig("sigmoid", False)), (40,))
    print("all checked")


def on_two_sms():
    """Give each thread block several jobs, so that it reuses its stages and its tile of results."""
    from moe_backends_cuda.hopper.driver import Kernel

    Kernel.multiprocessors = property(lambda self: 2, lambda self, count: None)


def with_every_lane_arriving():
    """`ARRIVING_LANES` in warps.cuh says why racecheck needs this."""
    toolchain._OPTIONS += ("-DARRIVING_LANES=32",)


def native_training(name):
    on_two_sms()
    TRAINING_CASES[name].check_gradients(1, (19, 170))
    print("all checked")


def native(number):
    on_two_sms()
    case, index = SANITIZED[number]
    case.check(index, (3, 150))
    print("all checked")


def native_gemv(names):
    for name in names:
        GEMV_CASES[name].check(None, (1, 3))
    print("all checked")


def overrun():
    layer, _, x = Target("cuda", torch.device("cuda", 0)).probe()
    layer.experts.down.data = layer.experts.down[:3].clone()
    layer(x, routes=mb.LogicalRoutes(torch.tensor([[0, 3]]).cuda(), torch.ones(1, 2).cuda()))
    torch.cuda.synchronize()


def sanitize(tool, call):
    ours = "regex=^_(route|act_quant|rank|scatter|presort|shrink|combine|gate_up|down|stable_rank|transpose)$"
    ours += "|^_(route_dots|route_quant|lora_activate|activation_backward|round_weight|sum_splits|logits_gem.)$"
    ours += "|grouped_gemm$|wgrad$|decode_gemv$"
    command = [SANITIZER, "--tool", tool, "--error-exitcode", "1", "--kernel-name", ours]
    if tool == "memcheck":  # cuda.bindings asks the driver for functions that it may lack
        command += ["--report-api-errors", "no"]
    elif call.startswith(("native(", "native_training(")):
        call = f"with_every_lane_arriving(); {call}"
    return subprocess.run(
        [*command, sys.executable, "-c", f"from {__name__} import *; {call}"],
        capture_output=True,
        text=True,
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},  # torch's memory pool would hide an overrun
    )


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize(
    "call",
    [
        "odd_shapes()",
        "training()",
        *(pytest.param(f"native_training({name!r})", marks=needs_hopper) for name in ("swiglu_oai", "interleaved")),
        *(pytest.param(f"native({n})", marks=needs_hopper) for n in range(len(SANITIZED))),
        *(pytest.param(f"native_gemv({list(GEMV_CASES)[n::4]})", marks=needs_hopper, id=f"gemv {n}") for n in range(4)),
    ],
)
def test_it_finds_nothing(tool, call):
    result = sanitize(tool, call)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-2000:]
    assert "all checked" in result.stdout


def test_it_finds_a_planted_overrun():
    assert "Invalid __global__ read" in sanitize("memcheck", "overrun()").stdout
