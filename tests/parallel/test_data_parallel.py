"""Layers under DDP, FSDP2 and autocast train as one process does."""

import copy
import dataclasses
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import moe_backends as mb
from moe_backends.parallel.dtensors import gathered
from moe_backends.testing.adapters import random_adapter
from tests.support.ranks import run_ranks
from tests.support.training import CONFIG, CPU, assert_near, assert_same, gradient, layers, shuffled

HIDDEN = CONFIG.hidden_size
MIXED = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


def models(parallel, config=CONFIG):
    """Return a model for one rank and one for many, each a linear layer and then a MoE layer."""
    first = nn.Linear(HIDDEN, HIDDEN, dtype=config.dtype)
    return (nn.Sequential(copy.deepcopy(first), layer) for layer in layers(config, parallel))


def train(wrapped, model, plain, limit=2e-5, ranks_per_batch=1, call=None):
    """Take steps on the mean of the ranks' losses, with a rebalance and clipping in each."""
    optimizers = [torch.optim.SGD(each.parameters(), 0.05, momentum=0.9) for each in (model, plain)]
    batches, own = dist.get_world_size() // ranks_per_batch, dist.get_rank() // ranks_per_batch
    for step in range(3):
        x, grad = torch.randn(2, batches, 5, HIDDEN, dtype=plain[1].config.dtype)
        want = plain(x) if call is None else call(x)
        (want * grad).sum().div(batches).backward()
        (y := wrapped(x[own])).mul(grad[own]).sum().backward()
        assert_near(y, want[own], limit)
        assert_same(model[1], plain[1], gradient, limit)
        assert_near(gathered(model[0].weight.grad), plain[0].weight.grad, limit)
        model[1].rebalance(shuffled(model[1], step), optimizer=optimizers[0])
        assert_near(mb.clip_grad_norm_(model, 1), torch.nn.utils.clip_grad_norm_(plain.parameters(), 1), limit)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        assert_same(model[1], plain[1], limit=limit)


def updates_the_bias_by_all_tokens(layer, plain, ranks_per_batch=1):
    logits = torch.randn(dist.get_world_size() // ranks_per_batch, 5, CONFIG.num_logical_experts)
    load = layer.update_selection_bias(logits=logits[dist.get_rank() // ranks_per_batch])
    assert torch.equal(load, plain.update_selection_bias(logits=logits))
    assert torch.equal(layer.router.selection_bias, plain.router.selection_bias)


def skips_a_step_on_all_ranks(layer):
    for is_fused in (False, True):
        optimizer, scaler = torch.optim.AdamW(layer.parameters(), fused=is_fused), torch.amp.GradScaler("cpu", 4.0)
        before = layer.router.router.clone()
        scaler.scale(layer(torch.randn(3, HIDDEN)).sum()).backward()
        if dist.get_rank() == 1:
            layer.experts.down.grad[0, 0, 0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        assert scaler.get_scale() == 2
        assert torch.equal(layer.router.router, before)


def refuses_different_placements(layer):
    with pytest.raises(ValueError, match="need the same placement"):
        layer.rebalance(shuffled(layer, dist.get_rank()))


def under_ddp():
    world = dist.group.WORLD
    plain, model = models(None)
    train(wrapped := DistributedDataParallel(model), model, plain)
    dist.all_reduce(load := model[1].expert_load())
    assert torch.equal(load, plain[1].expert_load())
    updates_the_bias_by_all_tokens(model[1], plain[1])
    refuses_different_placements(model[1])
    del wrapped
    model[1].rebalance(shuffled(model[1], dist.get_rank()))
    with pytest.raises(ValueError, match="different placements"):
        DistributedDataParallel(model)

    for wrap in (DistributedDataParallel, lambda model: DistributedDataParallel(checkpoint_wrapper(model)), replicate):
        plain, model = models(mb.Parallel(world, dispatch="all-to-all"))
        train(wrapped := wrap(model), model, plain)
        updates_the_bias_by_all_tokens(model[1], plain[1])
    skips_a_step_on_all_ranks(layers(CONFIG, mb.Parallel(world, dispatch="all-to-all"))[1])

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "inner"))
    plain, model = models(mb.Parallel(tensor_group=mesh["inner"]))
    wrapped = DistributedDataParallel(model, process_group=mesh["replicas"].get_group())
    train(wrapped, model, plain, ranks_per_batch=2)
    updates_the_bias_by_all_tokens(model[1], plain[1], ranks_per_batch=2)

    _, model = models(mb.Parallel(mesh["inner"], dispatch="all-gather"))
    with pytest.raises(ValueError, match="replica_group"):
        DistributedDataParallel(model)
    plain, model = models(mb.Parallel(mesh["inner"], dispatch="all-gather", replica_group=mesh["replicas"]))
    train(DistributedDataParallel(model), model, plain)
    assert torch.equal(model[1].expert_load(), plain[1].expert_load())

    _, model = models(mb.Parallel(world))
    with pytest.warns(RuntimeWarning, match="same tokens"):
        DistributedDataParallel(model)
    model.requires_grad_(False)[1].add_adapter(random_adapter(CONFIG, 2), trainable=True)
    with pytest.raises(ValueError, match="without DistributedDataParallel"):
        DistributedDataParallel(model)


def test_ddp():
    run_ranks(4, under_ddp)


def in_bfloat16(model):
    """Return a function that does what a mixed-precision policy does, for a model with float32 masters."""
    rounded = copy.deepcopy(model).bfloat16()

    def call(x):
        weights = {key: each.bfloat16() for key, each in model.named_parameters()}
        return torch.func.functional_call(rounded, weights, x.bfloat16())

    return call


def under_fsdp():
    everyone = init_device_mesh("cpu", (4,))
    plain, model = models(None)
    train(fully_shard(model, mesh=everyone), model, plain)
    updates_the_bias_by_all_tokens(model[1], plain[1])
    refuses_different_placements(model[1])
    with pytest.raises(RuntimeError, match="register_fsdp_forward_method"):
        model[1].router_logits(torch.randn(3, HIDDEN))

    plain, layer = layers(CONFIG, None)
    fully_shard(layer, mesh=everyone, reshard_after_forward=True)
    for x in (torch.randn(2, 3, HIDDEN), torch.randn(3, HIDDEN, requires_grad=True)):
        for each in (layer, plain):
            y = each(x, logits := each.router_logits(x))
            y += x
            (y.square().sum() + each.z_loss(logits)).backward()
        assert_same(layer, plain, gradient)

    _, model = models(mb.Parallel(dist.group.WORLD))
    with pytest.warns(RuntimeWarning, match="same tokens"):
        fully_shard(model, mesh=everyone, ignored_params=set(model[1].parameters()))(torch.randn(3, HIDDEN))

    plain, model = models(None)
    fully_shard(model[1], mesh=everyone, mp_policy=MIXED)
    train(fully_shard(model, mesh=everyone, mp_policy=MIXED), model, plain, 3e-2, call=in_bfloat16(plain))

    plain, model = models(None, dataclasses.replace(CONFIG, dtype=torch.bfloat16))
    fully_shard(model[1].router, mesh=everyone)  # its parameters are float32
    train(fully_shard(model, mesh=everyone), model, plain, 3e-2)

    parallel = mb.Parallel(dist.group.WORLD, dispatch="all-to-all")
    plain, model = models(parallel)
    train(fully_shard(model, mesh=everyone, ignored_params=set(model[1].parameters())), model, plain)
    _, model = models(parallel)
    with pytest.raises(RuntimeError, match="ignored_params"):
        fully_shard(model, mesh=everyone)(torch.randn(3, HIDDEN))

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "experts"))
    parallel = mb.Parallel(mesh["experts"], dispatch="all-to-all")
    plain, model = models(parallel)
    fully_shard(model[1], mesh=mesh["replicas"])
    train(fully_shard(model, mesh=everyone), model, plain)
    updates_the_bias_by_all_tokens(model[1], plain[1])
    _, model = models(parallel)
    with pytest.raises(RuntimeError, match="replica_group"):
        fully_shard(model, mesh=everyone, ignored_params=set(model[1].parameters()))(torch.randn(3, HIDDEN))


def test_fsdp():
    run_ranks(4, under_fsdp)


def test_autocast(target):
    layer, _ = layers(CONFIG, None, target)
    halved, x = copy.deepcopy(layer).bfloat16(), target.randn(9, HIDDEN).requires_grad_()
    want = halved(x.bfloat16(), layer.router_logits(x))
    want.sum().backward()
    wanted, x.grad, halved.router.router.grad = x.grad, None, layer.router.router.grad.clone()
    layer.zero_grad()
    with torch.autocast(target.device.type, torch.bfloat16):
        y = layer(x)
        assert (y.dtype, layer(x.half()).dtype, halved(x).dtype) == (torch.float32, torch.float16, torch.float32)
        assert torch.equal(y, want.float())
        assert torch.equal(halved(x), y)
        with torch.no_grad():
            assert torch.equal(layer(x), y)
            served = layer.eval()(x)
        with pytest.raises(TypeError, match="dtype"):
            layer(x.long())
    assert_near(served, layer(x))
    y.sum().backward()
    assert_near(x.grad, wanted)
    assert_near(layer.router.router.grad, halved.router.router.grad)
    assert layer.experts.down.grad.dtype == torch.float32
    assert_near(layer.experts.down.grad, halved.experts.down.grad)


def test_a_rebalance_that_leaves_momentum_behind_warns():
    _, layer = layers(CONFIG, None)
    optimizer = torch.optim.AdamW(layer.parameters())
    with warnings.catch_warnings(action="error"):
        layer.rebalance(shuffled(layer, 0))
        layer(torch.randn(3, HIDDEN)).sum().backward()
        optimizer.step()
        layer.rebalance(layer.placement)
        layer.rebalance(shuffled(layer, 1), optimizer=optimizer)
    with pytest.warns(RuntimeWarning, match="pass optimizer="):
        layer.rebalance(shuffled(layer, 2))


def test_clipping_checks_its_arguments():
    layer, _ = layers(CONFIG, None, CPU)
    assert mb.clip_grad_norm_(layer, 1) == 0
    with pytest.raises(TypeError, match="model must be a Module"):
        mb.clip_grad_norm_(layer.parameters(), 1)
    with pytest.raises(ValueError, match="max_norm"):
        mb.clip_grad_norm_(layer, -1)
