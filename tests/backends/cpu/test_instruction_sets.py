"""Every instruction set computes what the plain C definition does, and that computes what the reference does."""

import dataclasses
import math
from unittest import mock

import pytest
import torch

import moe_backends as mb
from moe_backends import reference
from moe_backends.backend import Batch
from moe_backends.portable.experts import PortableExperts
from moe_backends.routes import LocalRoutes
from moe_backends.testing import report
from moe_backends.testing.adapters import mixed_adapters
from moe_backends.testing.cases import cases_for
from moe_backends.testing.subject import Subject, expect_close
from moe_backends_cpu import compiler
from moe_backends_cpu.backend import FEATURES, CpuBackend
from moe_backends_cpu.instruction_sets import INSTRUCTION_SETS
from tests.backends.cpu.builds import backend_for, runnable, system_compiler
from tests.support.cases import ACTIVATIONS, EVERY_OPTION, QUANTIZATIONS, assert_close

CPU = torch.device("cpu")
NEED_A_DEVICE = "graph replay", "model size", "model size gradients"
# The build for "sanitized" runs the code of "amx", and that for "avx512-bf16" all the code of "avx512-vnni".
BUILDS = "avx2", "avx512", "avx512-bf16", "neon", "sanitized"
ROWS = 1, 2, 3, 4, 5, 17, 35  # of each expert: every GEMV, and the GEMM's short, whole and partial tiles
WIDE_GROUPS = mb.Quantization("w4a16", group_size=96), mb.Quantization("w8a16", group_size=32, group_index=True)
FORMATS = [None, *QUANTIZATIONS, *WIDE_GROUPS]


def configs():
    """Yield each format at sizes that end in a partial word, vector, strip and panel, with the options in turn."""
    for index, quantization in enumerate(FORMATS):
        activation, on_input = ACTIVATIONS[index % len(ACTIVATIONS)], mb.RouterConfig(weight_on_input=index % 3 == 0)
        options = {"quantization": quantization, "activation": activation, "router": on_input}
        yield mb.MoEConfig(531, 21, len(ROWS), 1, expert_bias=index % 2 == 0, **options)
        yield mb.MoEConfig(16, 131, len(ROWS), 1, dtype=torch.float32, **options)
    yield mb.MoEConfig(133, 70, len(ROWS), 1, dtype=torch.float16, expert_bias=True)
    yield mb.MoEConfig(128, 64, len(ROWS), 1, dtype=torch.float16, quantization="w8a8-fp8")
    yield mb.MoEConfig(1, 1, len(ROWS), 1, quantization="mxfp4")


def with_every_code(layer):
    """Overwrite the quantized weights with random finite codes, since rounding normal values leaves some unused."""
    quantization = layer.config.quantizations[0]
    for name, tensor in layer.experts.weights.items():
        if name in ("gate_up", "down") and quantization:
            codes = torch.randint(256, tensor.shape, dtype=torch.uint8)
            is_nan = (codes % 128 == 127) & (quantization.format.weights.element == "e4m3")
            tensor.copy_(codes.masked_fill(is_nan, 0).view(tensor.dtype))
        elif name.endswith("_group_index"):
            tensor.copy_(tensor[..., torch.randperm(tensor.shape[-1])])
    return layer


@pytest.fixture(scope="module")
def defined(tmp_path_factory):
    """For each config: a layer, a call that gives each expert its number of rows, and the plain C output."""
    torch.manual_seed(0)
    ids = torch.arange(len(ROWS)).repeat_interleave(torch.tensor(ROWS))[torch.randperm(sum(ROWS)), None]
    routes, cases = mb.LogicalRoutes(ids, torch.rand(ids.shape) + 0.5), []
    with backend_for("plain", tmp_path_factory.mktemp("plain")) as backend:
        for config in configs():
            layer = with_every_code(Subject(backend, CPU).layer(config)[0])
            x = torch.randn(len(ids), config.hidden_size).to(config.dtype)
            cases.append((layer, x, routes, layer(x, routes=routes)))
    return cases


@pytest.fixture
def _no_fallback():
    with mock.patch.object(PortableExperts, "run", side_effect=AssertionError("the kernels were not used")):
        yield


@pytest.mark.usefixtures("_no_fallback")
def test_plain_c_follows_the_reference(defined):
    for layer, x, routes, y in defined:
        want = reference.forward(layer.config, layer.read_weights(), x, routes=routes)
        expect_close(layer.config, y, want, str(layer.config))


@pytest.mark.usefixtures("_no_fallback")
@pytest.mark.parametrize("name", BUILDS)
def test_an_instruction_set_follows_plain_c(name, defined, tmp_path):
    with backend_for(name, tmp_path) as backend:
        for plain, x, routes, want in defined:
            layer = mb.MoELayer(plain.config, CPU, backend)
            layer.load_state_dict(plain.state_dict())
            expect_close(layer.config, layer(x, routes=routes), want.double(), str(layer.config))
            spoiled = layer(x.index_fill(0, torch.arange(0, len(x), 2), math.nan), routes=routes)
            assert spoiled[0::2].isnan().any(1).all()
            assert_close(spoiled[1::2], want[1::2], reference.tolerance(layer.config))

        # The router, the fused call, adapters, and more rows than a block has.
        subject = Subject(backend, CPU)
        layer, weights = subject.layer(EVERY_OPTION)
        for tokens in (1, 601):
            x = torch.randn(tokens, EVERY_OPTION.hidden_size)
            assert_close(layer(x), reference.forward(EVERY_OPTION, weights, x))
        subject.compare(layer, weights, 3)
        mixed_adapters(subject, mb.MoEConfig(37, 19, 3, 2, quantization="w8a8-int8"))


def failures(backend):
    results = [report.run_case(case, Subject(backend, CPU)) for case in cases_for(FEATURES)]
    return [result for result in results if result.status != "passed" and result.title not in NEED_A_DEVICE]


def test_the_backend_passes_the_kit():
    assert failures(CpuBackend()) == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [*INSTRUCTION_SETS, "sanitized"])
def test_each_instruction_set_passes_the_kit(name, tmp_path):
    with backend_for(name, tmp_path) as backend:
        assert failures(backend) == []


def test_the_real_instructions_compile(monkeypatch):
    """A model needs none of the options that the real instructions do. The GEMV uses no such instruction."""
    runnable("amx")
    monkeypatch.setattr(compiler, "sources", lambda instructions: [compiler.SOURCE / "panel.c"])
    for name in ("avx512-bf16", "amx"):
        instructions = INSTRUCTION_SETS[name]
        strict = dataclasses.replace(instructions, options=(*instructions.options, "-Wall", "-Werror"))
        assert b"ELF" in system_compiler().compile(strict)[:4]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_output_is_rounded_as_by_torch(dtype):
    """With every route skipped, the output is the addend: here every value of the dtype, and the points between."""
    values = torch.arange(-(2**15), 2**15).short().view(dtype).float()
    middles = values + (values.roll(-1) - values) / 2
    addend = torch.cat([values, middles, middles.nextafter(values), 1.001 * values]).view(-1, 512)
    experts = Subject(CpuBackend(), CPU).layer(mb.MoEConfig(512, 1, 1, 1, dtype=dtype))[0].experts
    x, routes = addend.to(dtype), LocalRoutes(torch.full((len(addend), 1), -1), torch.ones(len(addend), 1))
    for given in (addend, x):
        torch.testing.assert_close(experts.run(Batch(x, given), routes), x, rtol=0, atol=0, equal_nan=True)
