"""Offloaded layers with known weights."""

import torch

import moe_backends as mb
from moe_backends import reference
from moe_backends.testing.weights import random_tensors
from tests.support.cases import assert_close

CONFIG = mb.MoEConfig(64, 32, 11, 3, dtype=torch.float32)


def offloaded(device, config=CONFIG, residents=4, stream_tokens=50, backend=None):
    layer = mb.MoELayer(config, device, backend, offload=mb.Offload(residents, stream_tokens))
    layer.load_weights(**random_tensors(config, layer.device))
    return layer


def tokens_for(layer, count):
    return torch.randn(count, layer.config.hidden_size).to(layer.device, layer.config.dtype)


def expected(layer, x):
    weights = {name: tensor.cpu() for name, tensor in layer.read_weights().items()}
    return reference.forward(layer.config, weights, x.cpu())


def check(layer, counts=(1, 9, 70)):
    """Compare calls on the CPU and a streamed one with the reference."""
    for count in counts:
        x = tokens_for(layer, count)
        y = layer(x)
        assert (y.device, y.dtype) == (x.device, x.dtype)
        assert_close(y, expected(layer, x), reference.tolerance(layer.config))


def favour(layer, experts):
    """Make these experts the ones with the highest load."""
    layer.expert_load(reset=True)
    ids = torch.tensor(experts, device=layer.device)[:, None].expand(-1, layer.config.top_k)
    layer(tokens_for(layer, len(ids)), routes=mb.LogicalRoutes(ids, torch.ones_like(ids, dtype=torch.float32)))
