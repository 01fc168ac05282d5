"""Every format through every `QuantStrategy` and tile."""

import dataclasses
import itertools

import pytest
import torch

import moe_backends as mb
from moe_backends import reference
from moe_backends.cli.shapes import SHAPES
from moe_backends.quantization.elements import ELEMENTS
from moe_backends.quantization.formats import FORMATS
from moe_backends.specs import experts_specs
from moe_backends.testing import checks
from moe_backends.testing.subject import Subject
from moe_backends_cuda.gpu_info import GpuInfo
from tests.support.cases import QUANTIZATIONS, assert_close, with_platform

pytest.importorskip("triton")
from moe_backends.kernels.launch.strategy import Instructions, QuantStrategy
from moe_backends.kernels.launch.tiles import GemmConfig, GroupedConfig, Problem
from moe_backends.kernels.quant.activations import ActQuantKernel, InputPrep
from moe_backends.kernels.quant.scales import ActQuant
from moe_backends_cuda.platform import CudaPlatform

every_format = pytest.mark.parametrize("quantization", QUANTIZATIONS, ids=lambda q: q.name)


def check(target, config, counts):
    """Compare with the reference row by row as well, so that one wrong tile is not lost among many right ones."""
    layer, _ = target.layer(config)
    weights = layer.read_weights()
    for tokens in counts:
        x, logits = (
            target.randn(tokens, config.hidden_size, dtype=config.dtype),
            target.randn(tokens, len(weights["down"])),
        )
        y = layer(x, router_logits=logits)
        want = reference.forward(config, weights, x, routes=layer.route(logits), dtype=torch.float32)
        assert_close(y, want, reference.tolerance(config))
        assert ((y - want).norm(dim=1) / want.norm(dim=1)).max() <= 3 * reference.tolerance(config), tokens
        if y.is_cuda:
            assert all(torch.equal(layer(x, router_logits=logits), y) for _ in range(5)), tokens


@pytest.mark.parametrize(
    "input_args", dict.fromkeys(known.inputs for known in FORMATS.values() if known.inputs), ids=str
)
def test_activations_are_quantized_exactly_as_in_the_reference(kernels, input_args):
    rows = (torch.randn(24, 200) * torch.logspace(-30, 30, 24)[:, None]).bfloat16().float()
    rows[0], rows[1, :150], rows[2, 7], rows[3, 9] = 0, 0, torch.nan, torch.inf
    group = None if input_args.group_size == "channel" else input_args.group_size
    act_quant = ActQuant(input_args.element, 200, group, input_args.scale, None)
    quantize = ActQuantKernel(InputPrep(200, act_quant, None), kernels.backend.platform(kernels.device))
    got = quantize(rows.to(kernels.device))[0].cpu()
    good = got.isfinite().all(1)
    assert (~good).nonzero().flatten().tolist() == [2, 3]
    assert torch.equal(got[good], reference.fake_quantize_inputs(input_args, rows[good]))


@every_format
def test_aligned_widths_that_end_in_a_partial_group(kernels, quantization):
    check(kernels, mb.MoEConfig(160, 32, 2, 2, quantization=quantization, expert_bias=True), (1, 5, 40))


@every_format
def test_one_token_of_a_shared_expert_that_is_narrower_than_a_tile(kernels, quantization):
    check(kernels, mb.MoEConfig(160, 64, 1, 1, quantization=quantization), (1,))


@every_format
def test_odd_widths(kernels, quantization):
    router = mb.RouterConfig(weight_on_input=True)
    check(kernels, mb.MoEConfig(37, 131, 2, 1, quantization=quantization, router=router, dtype=torch.float16), (7,))


@pytest.mark.parametrize("name", ["fp8-block", "w8a8-fp8", "mxfp8", "nvfp4"])
def test_fp8_on_a_gpu_without_fp8_instructions(kernels, name):
    check(with_platform(kernels, instructions=Instructions()), mb.MoEConfig(64, 64, 2, 1, quantization=name), (1, 5))


@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize("capability", [(10, 0), (12, 0)], ids=str)
def test_blackwells_fp4_instructions(kernels, capability, is_static):
    if kernels.device.type == "cuda" and torch.cuda.get_device_capability()[0] != capability[0]:
        pytest.skip("needs that GPU, or the interpreter")
    platform = CudaPlatform(GpuInfo.of("Blackwell", capability))
    target = with_platform(kernels, tiles=platform.tiles, instructions=platform.instructions)
    quantization = mb.Quantization("w4a4-nvfp4", static_activations=is_static)
    config = mb.MoEConfig(288, 96, 2, 2, quantization=quantization, expert_bias=True)
    assert QuantStrategy.for_gemm(experts_specs(config)[0], True, platform.instructions).block_scaled
    check(target, config, (5, 140))
    checks.bad_rows(Subject(target.backend, target.device), config)


@pytest.mark.parametrize("name", ["fp8-block", "w4a4-mxfp4", "w4a4-nvfp4"])
@pytest.mark.parametrize("tile", [GemmConfig(16, 256, 128, 4, 2), GemmConfig(16, 128, 128, 4, 2, paired_n=True)])
def test_quantization_in_the_gate_up_epilogue(kernels, name, tile):
    """The last program's second block of columns is out of bounds in both matrices."""
    target = with_platform(kernels, tiles=lambda problem: GroupedConfig(tile, tile))
    check(target, mb.MoEConfig(384, 192, 2, 1, quantization=name, expert_bias=True), (9,))


@pytest.mark.parametrize("name", ["fp8-block", "w8a16", "w4a16", "mxfp4", "nvfp4"])
def test_a_large_block_m_in_float16(kernels, name):
    """Each row has three scales, so every other row's scales start in the middle of a word."""
    check(kernels, mb.MoEConfig(384, 96, 1, 1, quantization=name, dtype=torch.float16), (170,))


def test_scales_that_do_not_start_on_a_word(kernels):
    layer, _ = kernels.layer(mb.MoEConfig(256, 64, 2, 1, quantization="w4a16"))
    x = kernels.randn(9, 256, dtype=torch.bfloat16)
    want, state = layer(x), layer.state_dict()
    for name in (name for name in state if name.endswith("_scale")):
        state[name] = torch.cat([state[name].new_zeros(1), state[name].flatten()])[1:].view_as(state[name])
    layer.load_state_dict(state, assign=True)
    assert_close(layer(x), want)


def choices(config, platform):
    """Return a token count for each tile that a layer can get."""
    (spec,), counts = experts_specs(config), {}
    strategy = QuantStrategy.for_gemm(spec, True, platform.instructions)
    for per_expert in (0, 2.9, 7.9, 17, 19.5, 45, 90, 168, 300):
        tokens = max(1, int(per_expert * spec.num_local_experts / spec.top_k))
        tiles = platform.tiles(Problem(spec, tokens, True, strategy))
        counts |= {tile: counts.get(tile, tokens) for tile in [("gate_up", tiles.gate_up), ("down", tiles.down)]}
    return counts


@every_format
def test_gemv_tiles_give_every_thread_a_16_byte_load(quantization):
    bits, platform = ELEMENTS[quantization.format.weights.element].bits, CudaPlatform(GpuInfo.of("Hopper", (9, 0)))
    for hidden, inner, top_k in itertools.product((64, 4096), (32, 256, 512, 768, 2048, 8192), range(1, 11)):
        (spec,) = experts_specs(mb.MoEConfig(hidden, inner, 16, top_k, quantization=quantization))
        tiles = platform.tiles(Problem(spec, 1, True))
        for tile in () if isinstance(tiles, GroupedConfig) else (tiles.gate_up, tiles.down):
            assert tile.block_routes * tile.block_k * bits >= tile.num_warps * 32 * 128, tile


LARGE_SHAPES = {
    "even": mb.MoEConfig(2048, 1056, 32, 4),
    "narrow": mb.MoEConfig(4096, 256, 32, 8),
    "wide": mb.MoEConfig(2048, 4352, 8, 2, dtype=torch.float16),
    "short": mb.MoEConfig(1024, 512, 32, 8),
    "three-steps": mb.MoEConfig(256, 768, 8, 8),
    "one-route": mb.MoEConfig(256, 256, 2, 1),
    "ten-routes": mb.MoEConfig(256, 512, 12, 10),
}


def to_check(quantization, platform):
    """Map each tile to the first of `LARGE_SHAPES` that gets it, and to a token count."""
    found = {}
    for name, shape in LARGE_SHAPES.items():
        for tile, tokens in choices(dataclasses.replace(shape, quantization=quantization), platform).items():
            found.setdefault(tile, (name, tokens))
    return found


@pytest.mark.gpu
@every_format
@pytest.mark.parametrize("shape", LARGE_SHAPES)
def test_each_choice_on_a_large_shape(kernels, shape, quantization):
    """A right answer with one tile proves nothing about another."""
    cases = to_check(quantization, kernels.backend.platform(kernels.device)).values()
    counts = {1} | {tokens for name, tokens in cases if name == shape}
    check(kernels, dataclasses.replace(LARGE_SHAPES[shape], quantization=quantization), sorted(counts))


@every_format
def test_the_large_shapes_get_every_tile_that_real_models_do(quantization):
    platform = CudaPlatform(GpuInfo.of("Hopper", (9, 0)))
    for shape in SHAPES.values():
        shipped = choices(dataclasses.replace(shape, quantization=quantization), platform)
        assert shipped.keys() <= to_check(quantization, platform).keys()
