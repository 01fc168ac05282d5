"""Adapters in the decode pipeline."""

import dataclasses

import pytest
import torch

import moe_backends as mb
from moe_backends import reference
from moe_backends.testing.adapters import mixed_reference, random_adapter
from tests.support.cases import assert_close, with_platform

pytest.importorskip("triton")
from moe_backends.kernels.decode import lora
from moe_backends.kernels.launch.tiles import DecodeConfig, GemvConfig

ON_INPUT = mb.RouterConfig(weight_on_input=True)
SMALL = mb.MoEConfig(32, 24, 4, 2, dtype=torch.float32)


@pytest.fixture
def decoding(kernels, monkeypatch):
    """A target that decodes at every batch size, in several blocks with a ragged end, and with few programs."""
    monkeypatch.setattr(lora, "_MAX_BLOCK_N", 16)
    monkeypatch.setattr(lora, "_MAX_PARTIAL_SUMS", 4)
    tiles = DecodeConfig(GemvConfig(16, 256, 1), GemvConfig(16, 256, 1, 2))
    return with_platform(kernels, tiles=lambda problem: tiles)


def check(target, config, layer, adapters, ids):
    x = torch.randn(len(ids), config.hidden_size).to(config.dtype)
    logits, ids = torch.randn(len(ids), config.counts.num_router_columns), torch.tensor(ids)
    y = layer(x.to(target.device), logits.to(target.device), adapter_ids=ids.to(target.device))
    weights = {name: tensor.cpu() for name, tensor in layer.read_weights().items()}
    assert_close(y, mixed_reference(config, weights, adapters, x, logits, ids), reference.tolerance(config))


@pytest.mark.parametrize(
    "config",
    [
        dataclasses.replace(SMALL, intermediate_size=40, top_k=3, expert_bias=True, activation="swiglu_oai"),
        dataclasses.replace(SMALL, activation="relu2", router=ON_INPUT, num_zero_experts=2),
        mb.MoEConfig(64, 32, 3, 1, quantization="w8a8-int8"),
    ],
    ids=["bias", "weight on the input", "quantized"],
)
def test_each_token_gets_its_own_adapter(decoding, config):
    """The last adapter takes the first one's columns and further ones, on both sides of the second one's."""
    layer, _ = decoding.layer(config)
    second, last = random_adapter(config, 15, shared_outer=True), random_adapter(config, 11, seed=1)
    first = layer.add_adapter(random_adapter(config, 2, seed=2))
    adapters = {layer.add_adapter(second): second}
    layer.remove_adapter(first)
    adapters[layer.add_adapter(last)] = last
    check(decoding, config, layer, adapters, [0, -1, 1])


def test_an_adapter_for_one_projection(decoding):
    layer, _ = decoding.layer(SMALL)
    whole = random_adapter(SMALL, 3)
    parts = dataclasses.replace(whole, gate=None, up=None), dataclasses.replace(whole, gate=None, down=None)
    check(decoding, SMALL, layer, {layer.add_adapter(each): each for each in parts}, [0, 1])


def test_a_trainable_adapter_beside_a_frozen_one(decoding):
    layer, _ = decoding.layer(SMALL)
    frozen, trainable = random_adapter(SMALL, 3), random_adapter(SMALL, 2, seed=1)
    adapters = {layer.add_adapter(frozen): frozen, layer.add_adapter(trainable, trainable=True): trainable}
    with torch.no_grad():
        check(decoding, SMALL, layer, adapters, [1, 0])


def test_interleaved_rows_give_what_two_halves_do(decoding):
    layer, _ = decoding.layer(SMALL)
    slot, runner = layer.add_adapter(random_adapter(SMALL, 3)), layer.adapters.runner
    batch = mb.backend.Batch(torch.randn(1, 32).to(decoding.device), None, decoding.tensor([slot]).int())
    routes = mb.routes.LocalRoutes(decoding.tensor([[3, 1]]).int(), decoding.tensor([[0.7, 0.3]]))
    weights, rows = layer.experts.weights | layer.adapters.weights, torch.arange(48).view(2, 24).T.flatten()
    want = runner.experts.run(weights, batch, routes)
    weights |= {name: weights[name][:, rows] for name in ("gate_up", "gate_up_lora_b")}
    spec = dataclasses.replace(runner.spec, borrowed=True, interleaved=True)
    assert_close(runner.backend.build(spec, runner.device).run(weights, batch, routes), want)


def test_an_unknown_id_gives_nan_unless_every_route_is_skipped(decoding):
    layer, _ = decoding.layer(SMALL)
    layer.add_adapter(random_adapter(SMALL, 1))
    batch = mb.backend.Batch(torch.randn(3, 32).to(decoding.device), None, decoding.tensor([5, 5, 0]).int())
    routes = decoding.routes([[0, -1], [-1, -1], [-1, 2]], [[0.5, 0.5]] * 3)
    weights = layer.experts.weights | layer.adapters.weights
    y = layer.adapters.runner.experts.run(weights, batch, mb.routes.LocalRoutes(routes.ids.int(), routes.weights))
    assert y[0].isnan().all()
    assert not y[1].any()
    assert y[2].isfinite().all()
