"""Accelerated models on two ranks get the stock model's logits and gradients."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import moe_backends as mb
from moe_backends.parallel.dtensors import gathered
from tests.support.models import logits, small_model
from tests.support.ranks import run_ranks
from tests.support.training import assert_near, shuffled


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
    for parallel in (ways[1], mb.Parallel()):
        _, other = accelerated(family, parallel=parallel)
        dcp.load(state := get_model_state_dict(other), checkpoint_id=folder)
        set_model_state_dict(other, state)
        assert_near(logits(other), logits(stock), 1e-4)
    under_trainer(folder)


class Rebalancing(transformers.TrainerCallback):
    def on_step_end(self, arguments, state, control, model, optimizer, **others):
        for layer in (each for each in model.modules() if isinstance(each, mb.MoELayer)):
            layer.rebalance(shuffled(layer, state.global_step), optimizer=optimizer)


def under_trainer(folder):
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    data = [{"input_ids": each, "labels": each} for each in torch.randint(3, 64, (4, 7))]
    parallel = mb.Parallel(dist.group.WORLD, dispatch="all-to-all")

    def trained(model, name, resume=None):
        arguments = transformers.TrainingArguments(
            folder / name, use_cpu=True, ddp_backend="gloo", per_device_train_batch_size=1, max_steps=4, save_steps=2,
            learning_rate=0.02, adam_epsilon=1e-3, max_grad_norm=0.1, report_to=[], disable_tqdm=True,
        )  # fmt: skip
        trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Rebalancing()])
        trainer.train(resume and str(folder / resume / "checkpoint-2"))
        dist.barrier()
        return logits(model.eval())

    stock, model = accelerated("qwen2_moe", parallel=parallel)
    want = trained(stock, "stock")
    assert_near(trained(model, "parallel"), want, 1e-4)
    assert_near(logits(type(stock).from_pretrained(folder / "parallel" / "checkpoint-4")), want, 1e-4)
    assert_near(trained(accelerated("qwen2_moe", parallel=parallel)[1], "resumed", "parallel"), want, 1e-4)
    with pytest.raises(ValueError, match="same ranks and Parallel"):
        trained(model, "refused", "stock")
    (folder / f"parallel/checkpoint-2/optimizer_experts/rank_{rank}.safetensors").write_bytes(b"cut short")
    with pytest.raises(ValueError, match=f"rank_{rank}.safetensors is damaged"):
        trained(model, "damaged", "parallel")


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


def saving_sharded_layers(folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "experts"))
    stock, model = accelerated("qwen2_moe", parallel=mb.Parallel(mesh["experts"], dispatch="all-to-all"))
    for decoder_layer in model.model.layers:
        fully_shard(decoder_layer.mlp.layer, mesh=mesh["replicas"])
    fully_shard(model, mesh=init_device_mesh("cpu", (4,)))
    model.save_pretrained(
        folder, state_dict=get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    )
    if dist.get_rank() == 0:
        assert_near(logits(type(stock).from_pretrained(folder)), logits(stock.eval()))


def test_saving_parallel_layers_that_fsdp_has_sharded(tmp_path):
    run_ranks(4, saving_sharded_layers, tmp_path)


def under_fsdp():
    sharded_models()
    sharded_parallel_model()


def test_fsdp():
    run_ranks(2, under_fsdp)
