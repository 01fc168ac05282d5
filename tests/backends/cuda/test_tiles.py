"""The CUDA backend's choice of tiles, and the output with each of them."""

import dataclasses

import pytest
import torch

import moe_backends as mb
from moe_backends import reference
from moe_backends.cli.shapes import SHAPES
from moe_backends.specs import experts_specs
from moe_backends_cuda.gpu_info import GpuInfo
from tests.support.cases import with_platform

pytest.importorskip("triton")
from moe_backends.kernels.launch.strategy import QuantStrategy
from moe_backends.kernels.launch.tiles import GemmConfig, GroupedConfig, Problem
from moe_backends_cuda.tiles import choose_tiles

TOKENS = sorted({round(1.3**power) for power in range(36)})
OTHER_SHAPES = {
    "gpt-oss-20b": mb.MoEConfig(2880, 2880, 32, 4, activation="swiglu_oai", expert_bias=True, dtype=torch.float16),
    "shared": mb.MoEConfig(7168, 2048, 1, 1),
    "weighted-input": mb.MoEConfig(
        1024, 1024, 16, 2, activation="gelu", expert_bias=True, router=mb.RouterConfig(weight_on_input=True)
    ),
}


def token_count_for_each_choice(config, choose, max_tokens=TOKENS[-1]):
    (spec,) = experts_specs(config)
    return sorted(
        {choose(Problem(spec, tokens, True)): tokens for tokens in reversed(TOKENS) if tokens <= max_tokens}.values()
    )


@pytest.mark.parametrize("shared_memory", [101376, 65536])
@pytest.mark.parametrize("capability", [(8, 6), (9, 0), (13, 1)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_an_unknown_gpu_gets_tiles_that_fit(shared_memory, capability, dtype):
    gpu = GpuInfo("never heard of", capability, shared_memory)
    for shape in SHAPES.values():
        (spec,) = experts_specs(
            mb.MoEConfig(shape.hidden_size, shape.intermediate_size, shape.num_logical_experts, 2, dtype=dtype)
        )
        for tokens in (16, 512, 8192):
            tiles = choose_tiles(Problem(spec, tokens, True), gpu)
            for tile in (tiles.gate_up, tiles.down) if isinstance(tiles, GroupedConfig) else ():
                assert tile.num_stages * (tile.block_m + tile.block_n) * tile.block_k * dtype.itemsize <= shared_memory


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("sizes", [(136, 72), (256, 128), (131, 67)])
def test_each_choice_on_a_small_shape(kernels, sizes, dtype):
    config = mb.MoEConfig(*sizes, 4, 2, expert_bias=True, dtype=dtype)
    for tokens in token_count_for_each_choice(config, kernels.backend.platform(kernels.device).tiles, max_tokens=600):
        kernels.check(config, tokens)


@pytest.mark.parametrize("use_tma", [False, True])
@pytest.mark.parametrize("tokens", [150, 200])
def test_the_largest_tiles(kernels, tokens, use_tma):
    """The heuristics never give small shapes these tiles. At 150 tokens the last tile takes the `halve_m` branch."""
    gate_up = GemmConfig(128, 128, 32, 8, 3, halve_m=True, use_tma=use_tma)
    tiles = GroupedConfig(gate_up, dataclasses.replace(gate_up, use_tma_a=use_tma))
    if use_tma and kernels.backend.platform(kernels.device).gpu.capability < (9, 0):
        pytest.skip("needs TMA")
    with_platform(kernels, tiles=lambda problem: tiles).check(mb.MoEConfig(136, 72, 2, 2, expert_bias=True), tokens)


@pytest.mark.parametrize("quantization", [None, "w8a8-int8"])
def test_one_token_with_many_routes_is_not_unrolled(quantization):
    (spec,) = experts_specs(mb.MoEConfig(2048, 8192, 64, 64, quantization=quantization))
    assert isinstance(choose_tiles(Problem(spec, 1, True), GpuInfo.of("Hopper", (9, 0))), GroupedConfig)


def test_an_expert_with_more_tiles_than_a_band(kernels):
    kernels.check(mb.MoEConfig(32, 160, 1, 1), 24 * 128 + 30)


@pytest.mark.gpu
@pytest.mark.parametrize("config", [*SHAPES.values(), *OTHER_SHAPES.values()], ids=[*SHAPES, *OTHER_SHAPES])
def test_each_choice_on_a_real_shape(kernels, config):
    """A right answer with one tile proves nothing about another."""
    layer, weights = kernels.layer(config)
    with_a_half_tile = 168 * config.num_logical_experts // config.top_k  # rows change tiles from call to call
    choices = token_count_for_each_choice(config, kernels.backend.platform(kernels.device).tiles)
    for tokens in [*choices, with_a_half_tile, 8192]:
        x = torch.randn(tokens, config.hidden_size, dtype=config.dtype, device=kernels.device)
        logits = torch.randn(tokens, config.num_logical_experts, device=kernels.device)
        y = layer(x, router_logits=logits)
        want = reference.forward(config, weights, x, routes=layer.route(logits), dtype=torch.float32)
        assert ((y - want).norm(dim=1) / want.norm(dim=1)).max() <= 1e-2, tokens
        assert all(torch.equal(layer(x, router_logits=logits), y) for _ in range(10)), tokens


@pytest.mark.parametrize("shared_memory", [101376, 65536])
def test_an_unknown_gpu_gets_fp8_tiles_that_fit(shared_memory):
    for shape in SHAPES.values():
        (spec,) = experts_specs(dataclasses.replace(shape, quantization="fp8-block"))
        tiles = choose_tiles(
            Problem(spec, 512, True, QuantStrategy(torch.float8_e4m3fn)),
            GpuInfo("never heard of", (9, 0), shared_memory),
        )
        for tile in (tiles.gate_up, tiles.down):
            assert tile.num_stages * (tile.block_m + tile.block_n) * tile.block_k <= shared_memory
