"""The native GEMM without a GPU: it compiles, its tiles fit, and its cache survives concurrent use and crashes."""

import dataclasses
import itertools
import multiprocessing
import os
import re
import signal
from types import SimpleNamespace

import pytest
import torch

import moe_backends as mb
from moe_backends.cli.shapes import SHAPES
from moe_backends.quantization.formats import FORMATS
from moe_backends_cuda import backend
from moe_backends_cuda.gpu_info import GpuInfo
from moe_backends_cuda.hopper import toolchain
from moe_backends_cuda.hopper.cache import cubin
from tests.support.hopper import CASES, Case, offered_tiles, plans, problem_of
from tests.support.machine_code import disassemble, stack_bytes

pytest.importorskip("cuda.bindings")
from moe_backends.kernels.backward.wgrad import WgradShape
from moe_backends.kernels.projection import transposed
from moe_backends_cuda.hopper.plan import Plan
from moe_backends_cuda.hopper.platform import HopperPlatform
from moe_backends_cuda.hopper.wgrad import WgradPlan

PLATFORM = HopperPlatform(GpuInfo.of("a card", (9, 0)))
GPT_OSS = mb.MoEConfig(2880, 2880, 32, 4, activation="swiglu_oai", expert_bias=True, quantization="mxfp4")
AWQ = mb.Quantization("w4a16", zero_points=True, scale_dtype=torch.float16)
COMPILED = {
    f"{name or 'bf16'}{', adapted' * adapted}": Case(
        dataclasses.replace(SHAPES["qwen3-30b"], quantization=name), adapted
    )
    for name, adapted in [
        ("fp8-block", False),
        ("fp8-block", True),
        ("w8a8-int8", False),
        (None, True),
        ("w4a16", True),
        ("nvfp4", False),
        ("w8a8-fp8", False),
        ("mxfp8", False),
    ]
} | {
    "mxfp4": Case(GPT_OSS),
    "w4a8": Case(dataclasses.replace(SHAPES["qwen3-30b"], quantization="w4a8")),
    "split scales": Case(dataclasses.replace(SHAPES["qwen3-30b"], quantization=AWQ)),
}


def check_compiled(plan, mmas_per_wait=2):
    kernel = SimpleNamespace(asm={"cubin": toolchain.find_toolchain().compile(plan.header)})
    code = disassemble(kernel)
    mmas, waits = len(re.findall(r"\b[HQI]GMMA\.", code)), code.count("WARPGROUP.DEPBAR")
    assert "UTMALDG" in code
    assert "ACQBULK" in code, "it does not wait for the previous kernel"
    assert 0 < mmas_per_wait * waits <= mmas, "ptxas waits after each wgmma"
    return stack_bytes(kernel)


def projections_to_compile():
    """Each kernel takes NVRTC ten seconds or more, so the cases take turns with gate_up and down."""
    for (number, name), (index, projection) in itertools.product(enumerate(COMPILED), enumerate(["gate_up", "down"])):
        yield pytest.param(
            name, index, id=f"{name}-{projection}", marks=[pytest.mark.exhaustive] * (number % 2 != index)
        )


@pytest.mark.parametrize(("name", "index"), list(projections_to_compile()))
def test_it_compiles_with_no_spill(name, index):
    case = COMPILED[name]
    tiles = case.tiles[{"mxfp8": 2, "nvfp4": 4}.get(name, -2)]
    assert check_compiled(plans(case.problem, tiles)[index]) == 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", COMPILED)
def test_no_tile_spills(name):
    case = COMPILED[name]
    assert [check_compiled(plan) for tiles in case.tiles for plan in plans(case.problem, tiles)] == [0] * 2 * len(
        case.tiles
    )


@pytest.mark.parametrize("kernel", ["gate_up", "down backward", "wgrad"])
def test_the_kernels_for_training_compile_with_no_spill(kernel):
    problem = problem_of(SHAPES["qwen3-30b"], 8192)
    gate_up, down = plans(problem, PLATFORM.tiles(problem))
    tile = PLATFORM.backward_tiles(problem).down
    plan = {
        "gate_up": Plan(dataclasses.replace(gate_up.projection, keeps_preactivation=True), gate_up.tile, None),
        "down backward": Plan(transposed(gate_up.projection, down.projection)[0], tile, None),
        "wgrad": WgradPlan(WgradShape(128, 8, torch.bfloat16, 1536, 2048, False, True)),
    }[kernel]
    assert check_compiled(plan, mmas_per_wait=1 if kernel == "wgrad" else 2) == 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CASES)
def test_every_branch_compiles(name):
    mmas_per_wait = 1 if name == "w4a8, narrow groups" else 2  # it scales the result of each 32-column wgmma
    for tiles in CASES[name].tiles:
        for plan in plans(CASES[name].problem, tiles):
            check_compiled(plan, mmas_per_wait)


def test_every_offered_tile_fits_at_least_two_stages():
    configs = [case.config for case in CASES.values()]
    configs += [dataclasses.replace(shape, quantization=name) for shape in SHAPES.values() for name in (None, *FORMATS)]
    for name, group_size, zero_points, scale_dtype in itertools.product(
        ("w4a16", "w8a16", "w4a8"), (32, 64, "channel"), (False, True), (torch.bfloat16, torch.float32)
    ):
        fine = mb.Quantization(name, group_size=group_size, zero_points=zero_points, scale_dtype=scale_dtype)
        configs += [mb.MoEConfig(2880, width, 32, 4, quantization=fine) for width in (32, 2880, 2912)]
    for problem in map(problem_of, configs):
        for gate_up, down in (plans(problem, tiles) for tiles in offered_tiles(problem)):
            saving = dataclasses.replace(gate_up.projection, keeps_preactivation=True)
            for plan in (gate_up, down, dataclasses.replace(gate_up, projection=saving)):
                assert plan.num_stages >= 2, plan
                assert (plan.shared_bytes + 1024) * plan.tile.blocks_per_sm <= 228 * 1024, plan


@pytest.mark.parametrize(
    "changes",
    [
        {"dtype": torch.float32},
        {"hidden_size": 2056},
        {"quantization": "nvfp4", "hidden_size": 2080},
        {"quantization": mb.Quantization("w4a16", group_size=96)},
        {"quantization": mb.Quantization("w4a16", group_index=True)},
        {"quantization": mb.Quantization("w8a8-fp8", static_activations=True)},
        {"quantization": mb.Quantization("w4a8", group_size=96)},
        {"quantization": "mxfp4", "dtype": torch.float16},
    ],
    ids=str,
)
def test_experts_without_a_native_mainloop_use_triton(changes):
    problem = problem_of(SHAPES["qwen3-30b"], 1024)
    assert offered_tiles(problem)
    assert not offered_tiles(dataclasses.replace(problem, aligned=False))
    assert not offered_tiles(problem_of(dataclasses.replace(SHAPES["qwen3-30b"], **changes), 1024))


@pytest.mark.parametrize(
    ("capability", "has_headers", "words"),
    [
        ((9, 0), True, "and the native kernels (CUTLASS "),
        ((9, 0), False, 'no native kernels, because CUTLASS\'s headers are missing; install the "hopper" extra'),
        ((8, 0), True, "no native kernels, because they are for sm_90 only"),
    ],
)
def test_the_backend_says_which_kernels_a_gpu_gets(monkeypatch, capability, has_headers, words):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(backend, "find_gpu", lambda device: GpuInfo.of("a card", capability))
    monkeypatch.setattr(backend, "find_toolchain", toolchain.find_toolchain.__wrapped__)
    if not has_headers:
        monkeypatch.setattr(toolchain.importlib.util, "find_spec", lambda name: None)
    cuda, device = backend.CudaBackend(), torch.device("cuda", 0)
    assert words in cuda.probe(device).summary
    assert type(cuda.platform(device)).__name__ == ("HopperPlatform" if words.startswith("and") else "CudaPlatform")


def test_a_compile_error_is_reported():
    with pytest.raises(toolchain.ToolchainError, match="planted"):
        toolchain.find_toolchain().compile("#error planted\n")


class Echo(toolchain.Toolchain):
    def compile(self, header):
        return header.encode() * 100_000


class Broken(toolchain.Toolchain):
    def compile(self, header):
        raise AssertionError("compiled again")


ECHO, BROKEN = Echo((13, 0), (4, 2, 0), ()), Broken((13, 0), (4, 2, 0), ())


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("MOE_BACKENDS_CACHE", str(tmp_path))
    return tmp_path / "kernels"


def in_processes(count, work):
    processes = [multiprocessing.get_context("fork").Process(target=work) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_many_processes_fill_the_cache_at_once(cache):
    def work():
        assert all(cubin(ECHO, str(n)) == ECHO.compile(str(n)) for n in range(10))

    assert in_processes(8, work) == [0] * 8
    assert len(list(cache.iterdir())) == 10
    assert cubin(BROKEN, "3") == ECHO.compile("3")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_process_killed_while_it_writes_blocks_nobody(cache):
    def work():
        os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL)
        cubin(ECHO, "a")

    assert in_processes(1, work) == [-signal.SIGKILL]
    assert cubin(ECHO, "a") == cubin(BROKEN, "a") == ECHO.compile("a")


@pytest.mark.parametrize("damage", [lambda entry: b"", lambda entry: entry[:-1], lambda entry: entry[:-1] + b"?"])
def test_a_damaged_entry_is_compiled_again(cache, damage):
    cubin(ECHO, "a")
    (entry,) = cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cubin(ECHO, "a") == cubin(BROKEN, "a") == ECHO.compile("a")


def test_another_toolchain_does_not_share_entries(cache):
    cubin(ECHO, "a")
    with pytest.raises(AssertionError, match="compiled again"):
        cubin(dataclasses.replace(BROKEN, nvrtc=(13, 1)), "a")


def test_the_key_follows_a_header_that_another_header_includes(tmp_path):
    keys = []
    for number, content in enumerate(["int a;", "int a;", "int b;"]):
        (folder := tmp_path / str(number) / "cutlass").mkdir(parents=True)
        (folder / "numeric_types.h").write_text('#include "half.h"')
        (folder / "half.h").write_text(content)
        keys.append(dataclasses.replace(ECHO, includes=(str(folder.parent),)).key("a"))
    assert keys[0] == keys[1] != keys[2]


def test_a_cache_that_cannot_be_written_only_warns(cache):
    cache.write_text("a file")
    with pytest.warns(UserWarning, match="cannot keep compiled kernels"):
        assert cubin(ECHO, "a") == ECHO.compile("a")
