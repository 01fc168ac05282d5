"""Accelerated models on two ranks get the stock model's logits and gradients."""

import copy

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import moe_backends as mb
from moe_backends.parallel.dtensors import gathered
from tests.support.models import logits, small_model
from tests.support.ranks import run_ranks
from tests.support.training import assert_near


def accelerated(family, dtype=torch.float32, **options):
    stock = small_model(family).to(dtype).train()
    mb.accelerate(model := copy.deepcopy(stock), **options)
    return stock, model


def steps(wrapped, model, tokens, clip=mb.clip_grad_norm_):
    """Return the logits and the gradients' norm of each step."""
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.5), []
    for batch in tokens:
        output = wrapped(batch, labels=batch, use_cache=False)
        output.loss.backward()
        seen.append((output.logits.detach(), gathered(clip(model, 0.5))))
        optimizer.step()
        optimizer.zero_grad()
    return seen


def stock_clip(model, limit):
    return torch.nn.utils.clip_grad_norm_(model.parameters(), limit)


def parallel_models(folder):
    world, tokens = dist.group.WORLD, torch.randint(3, 64, (2, 2, 7))
    ways = [mb.Parallel(world), mb.Parallel(tensor_group=world), mb.Parallel(world, dispatch="all-to-all")]
    # They have a gated shared expert, a router that stays the model's own, and a shared expert outside the block.
    for family, is_hooked in (
        ("qwen2_moe", False),
        ("qwen2_moe", True),
        ("gemma4_text", False),
        ("granitemoehybrid", False),
    ):
        for parallel in ways:
            stock, model = accelerated(family, parallel=parallel)
            if is_hooked:  # so that the block's own code runs
                model.model.layers[0].mlp.shared_expert.register_forward_hook(lambda *arguments: None)
                model.model.layers[1].mlp.shared_expert_gate.register_forward_hook(lambda *arguments: None)
                model.gradient_checkpointing_enable()
            is_split = parallel.dispatch != "replicated"
            own = slice(dist.get_rank(), dist.get_rank() + 1) if is_split else slice(None)
            wrapped = DistributedDataParallel(model) if is_split else model
            found = steps(wrapped, model, tokens[:, own])
            for (got, norm), (want, wanted_norm) in zip(found, steps(stock, stock, tokens, stock_clip), strict=True):
                assert_near(got, want[own], 1e-4, family)
                assert_near(norm, wanted_norm, 1e-4, family)
            assert_near(logits(model), logits(stock), 1e-4, family)

    dcp.save(get_model_state_dict(wrapped), checkpoint_id=folder)
    _, other = accelerated(family, parallel=ways[1])
    dcp.load(state := get_model_state_dict(other), checkpoint_id=folder)
    set_model_state_dict(other, state)
    assert_near(logits(other), logits(stock), 1e-4)


def test_parallel_layers(tmp_path):
    run_ranks(2, parallel_models, tmp_path)


def sharded_models():
    mesh, tokens = init_device_mesh("cpu", (2,)), torch.randint(3, 64, (2, 3, 2, 7))[dist.get_rank()]
    mixed = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    cases = [(torch.float32, MixedPrecisionPolicy(), 1e-4), (torch.float32, mixed, 0.05), (torch.bfloat16, mixed, 0.05)]
    for dtype, policy, limit in cases:
        # With every expert chosen, rounding cannot change a route.
        stock = small_model("qwen2_moe", num_experts=3).to(dtype).train()
        mb.accelerate(model := copy.deepcopy(stock))
        for each in (stock, model):
            for module in (*each.model.layers, each):
                fully_shard(module, mesh=mesh, mp_policy=policy)
        for got, want in zip(steps(model, model, tokens), steps(stock, stock, tokens, stock_clip), strict=True):
            assert_near(got[0], want[0], limit)
            assert_near(got[1], want[1], limit)
        for each in (stock, model):
            each(tokens[0], labels=tokens[0], use_cache=False).loss.backward()
        for name, parameter in stock.named_parameters():
            if ".mlp." in name:
                assert_near(gathered(model.get_parameter(name).grad), gathered(parameter.grad), 2 * limit, name)
        assert model.model.layers[0].mlp.layer.expert_load().any()


def sharded_parallel_model():
    mesh, tokens = init_device_mesh("cpu", (2,)), torch.randint(3, 64, (2, 3, 2, 7))[dist.get_rank()]
    stock, model = accelerated("qwen2_moe", parallel=mb.Parallel(mesh, dispatch="all-gather"))
    for each in (stock, model):
        experts = {parameter for name, parameter in each.named_parameters() if ".layer." in name}
        for module in (*each.model.layers, each):
            fully_shard(module, mesh=mesh, ignored_params=experts)
    for got, want in zip(steps(model, model, tokens), steps(stock, stock, tokens, stock_clip), strict=True):
        assert_near(got[0], want[0], 1e-4)
        assert_near(got[1], want[1], 1e-4)


def under_fsdp():
    sharded_models()
    sharded_parallel_model()


def test_fsdp():
    run_ranks(2, under_fsdp)
