"""Each format through each of the kernels' ways of multiplying it."""

import dataclasses

import pytest
import torch

import moe_backends as mb
from moe_backends import reference
from moe_backends.quantization.formats import FORMATS
from moe_backends.specs import experts_specs
from tests.support.cases import QUANTIZATIONS, assert_close, with_platform

pytest.importorskip("triton")
from moe_backends.kernels.methods import Method
from moe_backends.kernels.platform import GroupedTiles, MatrixTile, Problem
from moe_backends.kernels.rounding import Rounding
from moe_backends.kernels.staging import Stager, Staging

every_format = pytest.mark.parametrize("quantization", QUANTIZATIONS, ids=lambda q: q.name)


def check(target, config, counts):
    """Row by row, so that one wrong tile is not lost among many right ones."""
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


@pytest.mark.parametrize("grid", dict.fromkeys(known.inputs for known in FORMATS.values() if known.inputs), ids=str)
def test_inputs_are_rounded_exactly_as_the_reference_says(kernels, grid):
    rows = (torch.randn(24, 200) * torch.logspace(-30, 30, 24)[:, None]).bfloat16().float()
    rows[0], rows[1, :150], rows[2, 7], rows[3, 9] = 0, 0, torch.nan, torch.inf
    group = None if grid.group_size == "channel" else grid.group_size
    rounding = Rounding(grid.element, 200, group, grid.scale == "e8m0", None)
    got = Stager(Staging(200, rounding, None), kernels.backend.platform(kernels.device))(rows.to(kernels.device))[0].cpu()
    good = got.isfinite().all(1)
    assert (~good).nonzero().flatten().tolist() == [2, 3]
    assert torch.equal(got[good], reference.round_inputs(grid, rows[good]))


@every_format
def test_aligned_widths_that_end_in_a_partial_group(kernels, quantization):
    check(kernels, mb.MoEConfig(160, 32, 2, 2, quantization=quantization, expert_bias=True), (1, 5, 40))


@every_format
def test_odd_widths(kernels, quantization):
    router = mb.RouterConfig(weight_on_input=True)
    check(kernels, mb.MoEConfig(37, 131, 2, 1, quantization=quantization, router=router, dtype=torch.float16), (7,))


@pytest.mark.parametrize("name", ["fp8-block", "w8a8-fp8", "mxfp8", "nvfp4"])
def test_fp8_on_a_card_that_has_none(kernels, name):
    check(with_platform(kernels, fp8=None), mb.MoEConfig(64, 64, 2, 1, quantization=name), (1, 5))


@pytest.mark.parametrize("name", ["fp8-block", "w4a4-mxfp4"])
def test_rounding_in_the_first_gemms_last_step(kernels, name):
    tile = MatrixTile(16, 256, 128, 4, 2)
    target = with_platform(kernels, tiles=lambda problem: GroupedTiles(tile, dataclasses.replace(tile, columns=64)))
    check(target, mb.MoEConfig(128, 160, 2, 1, quantization=name), (9,))


@pytest.mark.gpu
@every_format
def test_each_choice_on_a_large_shape(kernels, quantization):
    config = mb.MoEConfig(2048, 1056, 16, 2, quantization=quantization)
    (spec,), platform = experts_specs(config), kernels.backend.platform(kernels.device)
    method = Method.for_gemm(spec, True, platform.fp8)
    counts = {platform.tiles(Problem(spec, tokens, True, method)): tokens for tokens in (1, 5, 40, 120, 300, 1350)}
    check(kernels, config, counts.values())
