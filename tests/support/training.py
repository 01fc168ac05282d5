"""Comparing a trained layer, on any ranks and in any placement, with a plain one."""

import dataclasses
import random

import torch

import moe_backends as mb
from moe_backends import reference
from moe_backends.layer.parts import keyword_for
from moe_backends.parallel.dtensors import gathered
from moe_backends.testing.weights import random_tensors
from tests.support.cases import EVERY_OPTION, Target
from tests.support.ranks import parallel_layer

CPU = Target("portable", torch.device("cpu"))
CONFIG = dataclasses.replace(EVERY_OPTION, num_redundant_experts=3)


def layers(config, parallel, target=CPU, seed=0):
    """Return two trainable layers with the same weights: one on a single rank without replicas, and a parallel one."""
    weights = random_tensors(config, target.device, seed=seed)
    plain, _ = target.layer(dataclasses.replace(config, num_redundant_experts=0), weights)
    return plain.requires_grad_(), parallel_layer(target, config, weights, parallel).requires_grad_()


def shuffled(layer, seed):
    chance, config = random.Random(seed), layer.config
    experts = range(config.num_logical_experts)
    ids = [*experts, *chance.choices(experts, k=config.num_redundant_experts)]
    return mb.Placement(chance.sample(ids, len(ids)), layer.placement.num_ranks)


def own_part(layer, key, whole):
    """Return the part of a plain layer's tensor that `layer` should have."""
    if key.startswith(("gates.", "latent.")):
        return whole
    slots, is_shared = layer.parts.layout.slots, key.startswith("shared.")
    rows = whole if is_shared or len(whole) == 1 else whole[list(layer.placement.logical_ids[slots.start : slots.stop])]
    shard, name = (layer.shared if is_shared else layer.experts).shard, key.rpartition(".")[2]
    span = slice(shard.start, shard.end)
    if name in ("gate_up", "gate_up_bias", "gate_lora_b", "up_lora_b"):
        return rows.unflatten(1, (-1, shard.width))[:, :, span].flatten(1, 2)
    if name in ("down", "down_lora_a"):
        return rows[:, :, span]
    return torch.zeros_like(rows) if keyword_for(key) == "down_bias" and shard.start else rows


def assert_near(got, want, limit=2e-5, case=""):
    assert got.shape == want.shape, case
    error = reference.relative_error(got.detach(), want.detach())
    assert error <= limit, f"relative error {error:.2e} in {case}"


def assert_same(layer, plain, read=lambda parameter: parameter, limit=2e-5, case=""):
    """Compare `read` of each trainable parameter. That is the weights by default."""
    wanted = {key: each for key, each in plain.named_parameters() if each.requires_grad}
    assert wanted
    for key, whole in wanted.items():
        got = gathered(read(layer.get_parameter(key)))
        assert_near(got, own_part(layer, key, read(whole)), limit, f"{key} {case}")


def gradient(parameter):
    return parameter.grad
