"""The router's losses and bias update equal those of one process with all the tokens."""

import dataclasses
import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import moe_backends as mb
from tests.support.ranks import Layout, run_ranks
from tests.support.training import CONFIG, assert_near, assert_same, gradient, layers, shuffled

SOFTMAX = dataclasses.replace(CONFIG, router=mb.RouterConfig(selection_bias=True), num_zero_experts=2)


def by_definition(layer, logits):
    """Return the load-balancing loss, the z-loss and the load."""
    scores = logits.softmax(1) if layer.config.router.scoring == "softmax" else F.normalize(logits.sigmoid(), 1)
    load = layer.route(logits).ids.flatten().bincount(minlength=logits.shape[1])
    balancing = logits.shape[1] * (scores.mean(0) * load / load.sum()).sum()
    return balancing, logits.logsumexp(1).square().mean(), load[: layer.config.num_logical_experts]


def compare(config, parallel, own, total, group=None):
    plain, layer = layers(config, parallel)
    layer.rebalance(shuffled(layer, 0))
    x, mask = torch.randn(total, config.hidden_size), torch.arange(total) % 4 != 1
    for each in (plain, layer):
        each.requires_grad_(False).router.router.requires_grad_()
    *wanted, load = by_definition(plain, plain.router_logits(x[mask]))
    logits = layer.router_logits(x[own]).masked_fill(~mask[own, None], math.nan)
    found = [loss(logits, mask[own], group=group) for loss in (layer.load_balancing_loss, layer.z_loss)]
    for got, want in zip(found, wanted, strict=True):
        assert_near(got, want)
        plain.zero_grad(), layer.zero_grad()
        got.backward(retain_graph=True), want.backward(retain_graph=True)
        if group is not None:  # as DDP would
            dist.all_reduce(layer.router.router.grad.div_(group.size()), group=group)
        assert_same(layer, plain, gradient)

    bias = plain.router.selection_bias.clone()
    bias[: len(load)] += 0.25 * (load.float().mean() - load).sign()
    assert torch.equal(layer.update_selection_bias(0.25, logits=logits, mask=mask[own], group=group), load)
    assert torch.equal(layer.router.selection_bias, bias)

    plain.load_weights(selection_bias=bias)
    with torch.no_grad():
        plain(x), layer(x[own])
    assert torch.equal(layer.update_selection_bias(group=group), plain.update_selection_bias())
    assert torch.equal(layer.router.selection_bias, plain.router.selection_bias)
    assert not layer.expert_load().any()


@pytest.mark.parametrize("config", [CONFIG, SOFTMAX])
def test_one_rank(config):
    compare(config, None, slice(None), 19)


def on_ranks():
    layout, counts = Layout(2, 2), (9, 0, 3, 7)
    for number, parallel in enumerate(layout.every_way()):
        for is_averaged in (False, True):
            way = dataclasses.replace(parallel, average_gradients=is_averaged)
            compare((CONFIG, SOFTMAX)[number % 2], way, *layout.own_rows(parallel, counts))
    compare(CONFIG, None, *Layout(4).own_rows(mb.Parallel(dispatch="all-gather"), counts), dist.group.WORLD)

    _, layer = layers(CONFIG, parallel)
    with pytest.raises(ValueError, match="own groups"):
        layer.z_loss(torch.zeros(1, 6), group=dist.group.WORLD)


def test_many_ranks():
    run_ranks(4, on_ranks)


def test_no_tokens_and_bad_arguments():
    layer, _ = layers(CONFIG, None)
    logits = layer.router_logits(torch.randn(2, 3, CONFIG.hidden_size))
    assert logits.shape == (2, 3, 6)
    for loss in (layer.load_balancing_loss, layer.z_loss):
        assert loss(logits, torch.zeros(2, 3, dtype=torch.int64)) == loss(logits[:0]) == 0
        with pytest.raises(ValueError, match="one entry for each of 6 tokens"):
            loss(logits, torch.ones(5, dtype=torch.bool))
        with pytest.raises(ValueError, match="last dimension"):
            loss(logits[..., 1:])
    with pytest.raises(ValueError, match="needs logits="):
        layer.update_selection_bias(mask=torch.ones(6, dtype=torch.bool))
    with pytest.raises(ValueError, match="no selection bias"):
        layers(dataclasses.replace(CONFIG, router=mb.RouterConfig()), None)[0].update_selection_bias()
