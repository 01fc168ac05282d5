"""The ROCm backend's tiles, types and quantization strategies against the reference."""

import itertools

import pytest
import torch

import moe_backends as mb
from moe_backends.kernels.backend import FEATURES
from moe_backends.quantization.formats import FORMATS
from moe_backends.specs import experts_specs
from moe_backends.testing.cases import cases_for
from moe_backends.testing.checks import MODEL_SIZE, MODEL_TOKENS
from moe_backends.testing.subject import Subject
from moe_backends_rocm.gpu_info import GPUS
from tests.support.cases import QUANTIZATIONS, Target, assert_close, column, with_platform
from tests.testing.test_conformance import NEED_A_DEVICE

pytest.importorskip("triton")
from moe_backends.kernels.launch.strategy import QuantStrategy
from moe_backends.kernels.launch.tiles import GemmConfig, GroupedConfig, Problem
from moe_backends_rocm.platform import RocmPlatform
from tests.backends.rocm.compile_report import problem_for
from tests.kernels.test_formats import check

WMMA_TARGETS = "gfx1100", "gfx1201", "gfx1250"


def targets_for(quantization):
    """The MFMA targets differ only in how they multiply FP8 and MX inputs."""
    inputs = quantization and FORMATS[getattr(quantization, "name", quantization)].inputs
    if not inputs or inputs.element == "int8" or inputs.scale == "e4m3":
        return ["gfx90a"]
    return ["gfx90a", "gfx942", "gfx950"] if inputs.scale == "float" else ["gfx90a", "gfx950"]


def kit():
    for case in cases_for(FEATURES):
        for target in (*targets_for(case.config.quantization), *WMMA_TARGETS):
            is_fast = case.title in ("bad rows", "a clamp") and target not in WMMA_TARGETS  # most take ten seconds each
            marks = () if is_fast else pytest.mark.exhaustive
            yield pytest.param(target, case, id=f"{target} {case.name}", marks=marks)


@pytest.mark.parametrize(("target", "case"), list(kit()))
def test_the_kit_passes(rocm, target, case):
    if case.title in NEED_A_DEVICE and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    case.run(Subject(**vars(rocm(target))))


@pytest.mark.parametrize(
    ("target", "quantization"),
    [
        *((target, each) for each in (None, *QUANTIZATIONS) for target in targets_for(each)),
        *zip(itertools.cycle(WMMA_TARGETS), (None, "fp8-block", "mxfp8", "w4a16", "w4a8", "w4a4-mxfp4")),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_widths_that_end_in_a_partial_tile(rocm, target, quantization):
    check(rocm(target), mb.MoEConfig(160, 32, 2, 2, quantization=quantization, expert_bias=True), (5,))


@pytest.mark.parametrize("quantization", [None, "fp8-block", "w4a16"])
def test_one_token(rocm, quantization):
    check(
        rocm("gfx942" if quantization == "fp8-block" else "gfx90a"),
        mb.MoEConfig(64, 32, 4, 3, quantization=quantization),
        (1,),
    )


@pytest.mark.parametrize(("target", "name"), [("gfx942", "fp8-block"), ("gfx950", "mxfp8"), ("gfx950", "w4a4-mxfp4")])
def test_quantization_in_the_gate_up_epilogue(rocm, target, name):
    tile = GemmConfig(32, 256, 128, 4, 2)
    target = with_platform(rocm(target), tiles=lambda problem: GroupedConfig(tile, tile))
    check(target, mb.MoEConfig(384, 192, 2, 1, quantization=name, dtype=torch.float16), (9,))


@pytest.mark.parametrize("way", ["loaded", "restored", "assigned"])
def test_fnuz_loses_nothing_however_often_weights_are_loaded(rocm, way):
    """The weights are -0, 1 and 448, whose bytes FNUZ reads as NaN, 0.5 and 224."""
    options = {"quantization": "w8a8-fp8", "dtype": torch.bfloat16, "top_k": 1, "num_logical_experts": 3}
    target = rocm("gfx942")
    layer, _, x = target.probe(6, **options)
    routes = target.routes([[0], [1], [2]] * 2, [[1.0]] * 6)
    state = {
        name: tensor.clone() for name, tensor in Target("portable", x.device).probe(**options)[0].state_dict().items()
    }
    state["experts.down"][:, 0, 0], state["experts.down_scale"][:, 0] = torch.tensor([0x80, 0x38, 0x7E]), 1
    for _ in range(2):
        if way == "loaded":
            for slot in range(3):
                layer.experts.load({name: state[f"experts.{name}"][slot] for name in ("down", "down_scale")}, [slot])
        else:
            layer.load_state_dict(state, assign=way == "assigned")
        assert column(layer(x, routes=routes)) == [0, 1, 448] * 2
    layer.experts.down[0, 0, 0] = 0x80
    assert layer(x, routes=routes)[0, 0].isnan(), "the product is not in FNUZ"


def test_fnuz_gives_the_answer_of_e4m3fn(rocm):
    config, x = mb.MoEConfig(128, 128, 2, 1, quantization="fp8-block"), torch.randn(5, 128).bfloat16()
    x[:, 1::2] /= 2**14  # these become subnormal, or -0
    layers = [rocm(target).layer(config)[0] for target in ("gfx942", "gfx950")]
    assert_close(layers[0](x), layers[1](x), 1e-30)


@pytest.mark.parametrize("target", GPUS)
def test_the_kits_model_size_reaches_the_widest_tile_of_every_block_m(target):
    platform = RocmPlatform(GPUS[target])
    for name in (None, *FORMATS):
        (spec,) = experts_specs(mb.MoEConfig(**MODEL_SIZE, quantization=name))
        strategy = QuantStrategy.for_gemm(spec, True, platform.instructions)
        tiles = [platform.tiles(Problem(spec, tokens, True, strategy)).down for tokens in MODEL_TOKENS]
        tallest = platform.tiles(Problem(spec, 8192, True, strategy)).down.block_m
        assert [(tile.block_m, tile.block_n) for tile in tiles] == [(16, 128), (32, 128), (64, 128), (tallest, 128)]


@pytest.mark.parametrize(("target", "quantization", "tokens"), [("gfx1201", "w4a16", 5), ("gfx942", "fp8-block", 1)])
def test_the_tuners_tiles_give_the_right_answer(rocm, target, quantization, tokens):
    config, platform = mb.MoEConfig(128, 32, 2, 1, quantization=quantization), RocmPlatform(GPUS[target])
    problem = problem_for(platform, config, tokens)
    others = set(platform.alternatives(problem)) - {platform.tiles(problem)}
    assert len(others) >= 2
    for tiles in others:
        check(with_platform(rocm(target), tiles=lambda problem, tiles=tiles: tiles), config, (tokens,))


def test_a_state_dict_with_fp8_nan_is_refused():
    """FNUZ would read it as 240."""
    layer, _ = Target("portable", torch.device("cpu")).layer(mb.MoEConfig(32, 32, 2, 1, quantization="w8a8-fp8"))
    state = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    state["experts.down"][1, 3, 4] = 0xFF
    with pytest.raises(ValueError, match=r"experts\.down holds NaN"):
        layer.load_state_dict(state)
