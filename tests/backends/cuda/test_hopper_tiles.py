"""The choice of tiles on Hopper, and the native GEMV's plans, without a GPU."""

import dataclasses
import re
from types import SimpleNamespace

import pytest
import torch

import moe_backends as mb
from moe_backends.cli.shapes import SHAPES
from moe_backends.quantization.formats import FORMATS
from moe_backends.specs import router_spec
from moe_backends_cuda.gpu_info import GpuInfo
from tests.support.hopper import GEMV_CASES, Case, problem_of, strides_of
from tests.support.machine_code import disassemble, stack_bytes

pytest.importorskip("cuda.bindings")
from moe_backends.kernels.launch.strategy import QuantStrategy
from moe_backends.kernels.launch.tiles import GroupedConfig
from moe_backends.kernels.launch.tuning import record
from moe_backends.kernels.projection import projections
from moe_backends.kernels.routing import RouterParams
from moe_backends_cuda.hopper import cost_model
from moe_backends_cuda.hopper.cost_model import Card
from moe_backends_cuda.hopper.gemv_plan import gemv_plans
from moe_backends_cuda.hopper.platform import HopperPlatform
from moe_backends_cuda.hopper.tiles import gemv_tiles
from moe_backends_cuda.hopper.toolchain import find_toolchain

GPU, H200 = GpuInfo.of("a card", (9, 0)), Card(132, 1980, 4.8e6)
GROUPED = mb.RouterConfig("sigmoid", True, 2.5, 8, 4, True)
COMPILED = {
    "fp8-block": Case(dataclasses.replace(SHAPES["deepseek-v3-tp8"], quantization="fp8-block", router=GROUPED)),
    "w4a16, adapted": Case(dataclasses.replace(SHAPES["qwen3-30b"], quantization="w4a16"), adapted=True),
    "w4a4-mxfp4": Case(dataclasses.replace(SHAPES["mixtral-8x7b"], quantization="w4a4-mxfp4")),
}


def plans_of(case):
    problem, router = case.problem, RouterParams.of(router_spec(case.config))
    if (tiles := gemv_tiles(problem, Card())) is None:
        return []
    both = projections(problem.spec, strides_of(problem.spec), QuantStrategy(has_fp8=True))
    plans = gemv_plans(both, tiles, router)
    return [*plans, *(plan.shrink for plan in plans if case.adapted)]


@pytest.mark.parametrize(
    "case",
    [
        *(pytest.param(case, id=name) for name, case in COMPILED.items()),
        *(pytest.param(case, id=f"small {name}", marks=pytest.mark.exhaustive) for name, case in GEMV_CASES.items()),
    ],
)
def test_the_gemv_compiles_with_no_spill(case):
    assert plans_of(case)
    for plan in plans_of(case):
        kernel = SimpleNamespace(asm={"cubin": find_toolchain().compile(plan.header)})
        code = disassemble(kernel)
        assert stack_bytes(kernel) == 0
        assert "HMMA" in code
        assert "ACQBULK" in code, "it does not wait for the previous kernel"
        assert not re.search(r"desc\[UR\d*[13579]\]", code), "ptxas wrote an illegal copy with a cache hint"


def test_the_gemv_fits_in_shared_memory_wherever_it_is_offered():
    finest = mb.Quantization("w4a16", group_size=32, zero_points=True, scale_dtype=torch.float32)
    shapes = [*SHAPES.values(), *(mb.MoEConfig(size, size // 8, 16, 8) for size in (32 * 8, 27136, 61440, 2**17))]
    configs = [dataclasses.replace(shape, quantization=each) for shape in shapes for each in (None, finest, *FORMATS)]
    sizes = [plan.shared_bytes for config in configs for plan in plans_of(Case(config, adapted=True))]
    assert len(sizes) > 200
    assert max(sizes) <= GPU.shared_memory


@pytest.mark.parametrize("quantization", [None, "fp8-block", "w4a16", "mxfp8", "mxfp4", "nvfp4"])
def test_two_down_blocks_of_wide_experts_share_an_sm(quantization):
    _, down = plans_of(Case(dataclasses.replace(SHAPES["mixtral-8x7b"], quantization=quantization)))
    assert 2 * (down.shared_bytes + 1024) <= 228 * 1024


@pytest.mark.parametrize(
    "changes",
    [
        {"dtype": torch.float32},
        {"hidden_size": 2056},
        {"top_k": 17},
        {"quantization": mb.Quantization("w4a16", group_size=96)},
        {"quantization": mb.Quantization("w4a16", group_index=True)},
        {"quantization": mb.Quantization("w8a8-fp8", static_activations=True)},
        {"quantization": "w4a4-nvfp4"},
        {"quantization": "mxfp8", "dtype": torch.float16},
        {"quantization": "mxfp4", "dtype": torch.float16},
    ],
    ids=str,
)
def test_experts_that_the_gemv_cannot_run_are_left_to_triton(changes):
    problem = problem_of(SHAPES["qwen3-30b"])
    assert gemv_tiles(problem, Card())
    assert not gemv_tiles(dataclasses.replace(problem, aligned=False), Card())
    assert not gemv_tiles(problem_of(dataclasses.replace(SHAPES["qwen3-30b"], **changes)), Card())


@pytest.mark.parametrize(
    ("shape", "quantization", "tokens", "kind", "block_m"),
    [
        ("mixtral-8x7b", "w4a16", 1, "HopperGemvConfig", None),
        ("mixtral-8x7b", "w4a16", 4, "HopperGemmConfig", 32),
        ("mixtral-8x7b", "mxfp8", 1, "HopperGemvConfig", None),
        ("mixtral-8x7b", None, 16, "GemmConfig", 16),
        ("mixtral-8x7b", None, 8192, "GemmConfig", 128),
        ("qwen3-30b", "w4a16", 4, "HopperGemvConfig", None),
        ("qwen3-30b", "fp8-block", 128, "HopperGemmConfig", 64),
        ("qwen3-30b", None, 3000, "HopperGemmConfig", 128),
        ("qwen3-30b", "w4a16", 960, "HopperGemmConfig", 96),
        ("qwen3-30b", "w4a16", 1760, "HopperGemmConfig", 128),
        ("qwen3-30b", "w4a8", 640, "HopperGemmConfig", 64),
        ("qwen3-30b", "w4a8", 8192, "HopperGemmConfig", 96),
        ("qwen3-next", "w4a16", 307, "HopperGemmConfig", 32),
        ("qwen3-next", "w4a16", 1433, "HopperGemmConfig", 64),
        ("deepseek-v3-tp8", "w4a16", 8, "HopperGemmConfig", 32),
    ],
)
def test_the_cost_model_picks_what_was_fastest_on_an_h200(shape, quantization, tokens, kind, block_m):
    problem = problem_of(dataclasses.replace(SHAPES[shape], quantization=quantization), tokens)
    tile = HopperPlatform(GPU, lambda: H200).tiles(problem).down
    assert (type(tile).__name__, getattr(tile, "block_m", None)) == (kind, block_m)


@pytest.mark.parametrize(("tokens", "rows"), [(1, 16), (40, 16), (40, 40), (500, 32), (1000, 64), (9000, 16)])
def test_the_expected_tiles_are_those_of_random_routes(tokens, rows):
    loads = torch.stack([torch.rand(tokens, 128).topk(8).indices.flatten().bincount(minlength=128) for _ in range(20)])
    found = (loads / rows).ceil().sum(1).mean().item()
    assert cost_model._expected_blocks(problem_of(SHAPES["qwen3-30b"], tokens), rows) == pytest.approx(found, rel=0.03)


@pytest.mark.parametrize("fraction", [1e-4, 0.125, 1])
@pytest.mark.parametrize("experts", [1, 3, 64])
def test_any_share_of_the_experts_gets_tiles(experts, fraction):
    platform = HopperPlatform(GPU)
    for quantization in (None, "fp8-block", "w4a8", "mxfp8"):
        config = dataclasses.replace(SHAPES["qwen3-30b"], quantization=quantization)
        for tokens in (2, 9, 300, 2**20):
            problem = problem_of(config, tokens, num_local_experts=experts, local_route_fraction=fraction)
            assert tokens <= 8 or platform.tiles(problem).down.block_m
            assert platform.tiles(problem).down.block_n


def test_a_cards_bandwidth_comes_from_its_memory_clock(monkeypatch):
    h100 = SimpleNamespace(
        multi_processor_count=132, clock_rate=1980000, memory_clock_rate=2619000, memory_bus_width=5120
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: h100)
    assert dataclasses.astuple(Card.of(torch.device("cuda", 0))) == pytest.approx(dataclasses.astuple(Card()), rel=1e-3)


def test_routes_to_other_ranks_count_against_the_gemv():
    config = dataclasses.replace(SHAPES["qwen3-next"], quantization="w4a16")
    problem = problem_of(config, 8, num_local_experts=64, local_route_fraction=1 / 8)
    assert isinstance(HopperPlatform(GPU, lambda: H200).tiles(problem), GroupedConfig)


def test_a_tuning_table_stores_the_gemv_under_fixed_names():
    tile = {"kind": "HopperGemvConfig", "columns": 16, "depth": 128}
    want = {"kind": "FewTokenTiles", "gate_up": tile | {"warps": 4}, "down": tile | {"warps": 8, "stages": 3}}
    assert record(gemv_tiles(problem_of(SHAPES["qwen3-30b"]), Card())) == want
