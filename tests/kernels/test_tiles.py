"""The CUDA backend's choice of tiles, and the output with each of them."""

import pytest
import torch

import moe_backends as mb
from moe_backends import reference
from moe_backends.cli.shapes import SHAPES
from moe_backends.specs import experts_specs
from moe_backends_cuda.card import Card

pytest.importorskip("triton")
from moe_backends.kernels.platform import GroupedTiles, Problem
from moe_backends_cuda.tiles import choose_tiles

TOKENS = sorted({round(1.3**power) for power in range(36)})


def token_count_for_each_choice(config, choose):
    (spec,) = experts_specs(config)
    return sorted({choose(Problem(spec, tokens, True)): tokens for tokens in reversed(TOKENS)}.values())


@pytest.mark.parametrize("shared_memory", [101376, 65536])
@pytest.mark.parametrize("capability", [(8, 6), (9, 0), (13, 1)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_an_unknown_card_gets_tiles_that_fit(shared_memory, capability, dtype):
    card = Card("never heard of", capability, shared_memory)
    for shape in SHAPES.values():
        (spec,) = experts_specs(
            mb.MoEConfig(shape.hidden_size, shape.intermediate_size, shape.num_logical_experts, 2, dtype=dtype)
        )
        for tokens in (16, 512, 8192):
            tiles = choose_tiles(Problem(spec, tokens, True), card)
            for tile in (tiles.gate_up, tiles.down) if isinstance(tiles, GroupedTiles) else ():
                assert tile.stages * (tile.rows + tile.columns) * tile.depth * dtype.itemsize <= shared_memory


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("sizes", [(136, 72), (512, 256), (131, 67)])
def test_each_choice_on_a_small_shape(kernels, sizes, dtype):
    config = mb.MoEConfig(*sizes, 4, 2, expert_bias=True, dtype=dtype)
    for tokens in token_count_for_each_choice(config, kernels.backend.platform(kernels.device).tiles):
        kernels.check(config, tokens)


def test_an_expert_with_more_tiles_than_a_band(kernels):
    kernels.check(mb.MoEConfig(32, 160, 1, 1), 17 * 128 + 30)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "config",
    [*SHAPES.values(), mb.MoEConfig(2880, 2880, 32, 4, activation="swiglu_oai", expert_bias=True, dtype=torch.float16)],
    ids=[*SHAPES, "gpt-oss-20b"],
)
def test_each_choice_on_a_real_shape(kernels, config):
    """A right answer with one tile proves nothing about another."""
    layer, weights = kernels.layer(config)
    for tokens in [*token_count_for_each_choice(config, kernels.backend.platform(kernels.device).tiles), 8192]:
        x = torch.randn(tokens, config.hidden_size, dtype=config.dtype, device=kernels.device)
        logits = torch.randn(tokens, config.num_logical_experts, device=kernels.device)
        y = layer(x, router_logits=logits)
        want = reference.forward(config, weights, x, routes=layer.route(logits), dtype=torch.float32)
        assert ((y - want).norm(dim=1) / want.norm(dim=1)).max() <= 1e-2, tokens
        assert all(torch.equal(layer(x, router_logits=logits), y) for _ in range(10)), tokens
