"""Every layout and dispatcher trains as one process does."""

import dataclasses
import functools
import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import moe_backends as mb
from moe_backends.parallel import capacity, message
from moe_backends.parallel.all_gather import AllGather
from moe_backends.testing.adapters import random_adapter
from tests.support.ranks import Layout, run_ranks
from tests.support.training import CONFIG, CPU, assert_near, assert_same, gradient, layers, shuffled

FLOAT = {"dtype": torch.float32, "num_redundant_experts": 2, "expert_bias": True}
DENSE = [
    CONFIG,
    # Too narrow to shard, so tensor ranks hold whole experts, and divide the shared expert's tokens.
    mb.MoEConfig(9, 1, 5, 2, num_zero_experts=2, shared_intermediate_size=1, shared_expert_gate=True, **FLOAT),
    dataclasses.replace(CONFIG, latent_size=16, latent_norm_eps=1e-3),
]
QUANTIZED = mb.MoEConfig(128, 256, 4, 2, quantization="w8a8-int8", **FLOAT)
BATCHES = [(9, 1, 0, 4), (0, 5, 3, 0), (0, 0, 0, 0)]


def backward(layer, plain, layout, parallel, counts, limit=2e-5, call=None, **keywords):
    """Run both layers on a new batch, and compare the gradients."""
    own, total = layout.own_rows(parallel, counts)
    x, grad = torch.randn(2, total, layer.config.hidden_size).to(layer.device, layer.config.dtype)
    has_adapter = layer.adapters is not None
    ids = (torch.arange(total, device=layer.device) % 3).clamp(max=1) - 1 if has_adapter else None
    mine = x[own].clone().requires_grad_(own.stop > own.start)
    plain(x.requires_grad_(), adapter_ids=ids).backward(grad)
    (layer if call is None else call)(mine, adapter_ids=ids[own] if has_adapter else None, **keywords).backward(
        grad[own]
    )
    case = f"{layer.config} {parallel} {counts} {keywords}"
    assert_same(layer, plain, gradient, limit, case)
    if len(mine):
        assert_near(mine.grad, x.grad[own], limit, case)


def train(layer, plain, layout, parallel, limit=2e-5):
    optimizers = [torch.optim.AdamW(each.parameters(), 0.01, eps=1e-3) for each in (layer, plain)]
    for step, counts in enumerate(BATCHES):
        backward(layer, plain, layout, parallel, counts, limit, capacity=9 if step % 2 else None)
        layer.rebalance(shuffled(layer, step), optimizer=optimizers[0])  # which moves the gradients too
        assert_near(mb.clip_grad_norm_(layer, 3), torch.nn.utils.clip_grad_norm_(plain.parameters(), 3), limit)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same(layer, plain, limit=limit)
    assert torch.equal(layer.expert_load(), plain.expert_load())


def training(target, layout):
    for number, parallel in enumerate(layout.every_way() if layout.size > 1 else [mb.Parallel()]):
        for config in DENSE:
            plain, layer = layers(config, parallel, target)
            train(layer, plain, layout, parallel)

        plain, layer = layers(CONFIG, parallel, target)
        for each in (plain, layer):
            each.requires_grad_(False)
            each.add_adapter(random_adapter(CONFIG, 3, shared_outer=number % 2 == 0), trainable=True)
        train(layer, plain, layout, parallel)

        if layout.size > 2:
            continue
        plain, layer = layers(QUANTIZED, parallel, target)
        backward(layer, plain, layout, parallel, BATCHES[0], 1e-2)
        plain, layer = layers(dataclasses.replace(CONFIG, dtype=torch.bfloat16), parallel, target)
        backward(layer, plain, layout, parallel, BATCHES[0], 2e-2)


@pytest.mark.parametrize("layout", [Layout(1), Layout(2), Layout(1, 2), Layout(4), Layout(1, 4), Layout(2, 2)], ids=str)
def test_gradients_and_trained_weights_are_one_ranks(target, layout):
    run_ranks(layout.size, training, target, layout)


def recomputing():
    for layout in (Layout(2), Layout(1, 2)):
        for parallel in layout.every_way():
            plain, layer = layers(CONFIG, parallel)
            for is_reentrant, counts in ((False, (6, 0)), (True, (6, 3))):

                def call(x, adapter_ids, layer=layer, is_reentrant=is_reentrant):
                    return checkpoint(layer, x, use_reentrant=is_reentrant)

                backward(layer, plain, layout, parallel, counts, call=call)
            assert torch.equal(layer.expert_load(), plain.expert_load())


def test_activation_checkpointing_keeps_the_ranks_in_step_and_counts_once():
    run_ranks(2, recomputing)


def compiling():
    for dispatch in ("replicated", "all-to-all"):
        layout, parallel = Layout(2), mb.Parallel(dist.group.WORLD, dispatch=dispatch)
        plain, layer = layers(CONFIG, parallel)
        compiled = torch.compile(layer, backend="aot_eager", fullgraph=dispatch == "replicated")
        for seed in range(2):
            backward(layer, plain, layout, parallel, (6, 0), call=compiled)
            layer.rebalance(shuffled(layer, seed))
        assert torch.equal(layer.expert_load(), plain.expert_load())

    def losses(layer, x):
        logits = layer.router_logits(x)
        return layer.z_loss(logits) + layer.load_balancing_loss(logits)

    x = torch.randn(2, 5, CONFIG.hidden_size)
    layer.zero_grad(), plain.zero_grad()
    torch.compile(losses, backend="aot_eager")(layer, x[dist.get_rank()]).backward()
    losses(plain, x).backward()
    assert_near(layer.router.router.grad, plain.router.router.grad)


def test_a_compiled_layer_sums_its_gradients_in_any_placement():
    run_ranks(2, compiling)


class ForwardOnly(AllGather):
    def dispatch(self, x, routes, even):
        return mock.Mock(wraps=super().dispatch(x, routes, even), spec=["receive", "combine"])


def edge_cases():
    layout, world = Layout(2), dist.group.WORLD
    plain, layer = layers(CONFIG, mb.Parallel(world, dispatch=ForwardOnly))
    x = torch.randn(3, CONFIG.hidden_size)
    with pytest.raises(RuntimeError, match="lacks combine_backward"):
        layer(x)
    with torch.no_grad():
        assert_near(layer(x), plain(x))

    for dispatch in ("all-gather", "all-to-all"):
        plain, layer = layers(CONFIG, parallel := mb.Parallel(world, dispatch=dispatch, average_gradients=True))
        for each in plain.parameters():
            each.register_hook(functools.partial(torch.div, other=2))
        backward(layer, plain, layout, parallel, (4, 5))

        # Only the rank with tokens asks for the gradient of x.
        mine = x[: 3 * dist.get_rank()].clone().requires_grad_(dist.get_rank() == 1)
        layer.router.requires_grad_(False)
        wanted = [*layer.experts.parameters(), *[mine] * dist.get_rank()]
        found = torch.autograd.grad(layer(mine).sum(), wanted)
        if dist.get_rank():
            assert_near(found[-1], torch.autograd.grad(plain(mine).sum(), mine)[0])

        messages, real = [], message.Message.read

        def read(self, rows, messages=messages, real=real):
            messages.extend([weakref.ref(self.rows), weakref.ref(rows)])
            return real(self, rows)

        with mock.patch.object(message.Message, "read", read):
            y = layer(x)
        gc.collect()
        assert y.requires_grad
        assert [each() for each in messages] == [None, None]

    # A rank that is over capacity, and that the others cannot know of, still takes part in the backward pass.
    overfull = torch.randn(2 + 3 * dist.get_rank(), CONFIG.hidden_size, requires_grad=True)
    with mock.patch("moe_backends.parallel.token_dispatcher.check_overflow"), mock.patch.object(capacity, "warnings"):
        layer(overfull, capacity=4).sum().backward()
    assert overfull.grad.any() == (dist.get_rank() == 0)


def test_averages_plugins_and_ranks_that_need_less():
    run_ranks(2, edge_cases)


def test_what_cannot_move_is_refused_before_anything_moves():
    _, layer = layers(CONFIG, None)
    before, x = layer.placement, torch.randn(9, CONFIG.hidden_size)
    refused = {
        "col_var": torch.optim.Adafactor(layer.parameters()),  # for a bias, it is a mean over the experts
        "LBFGS": torch.optim.LBFGS(layer.parameters(), 0.01, 1),
        "none of this layer's experts": torch.optim.SGD(layer.router.parameters()),
    }
    for words, optimizer in refused.items():
        optimizer.step(lambda: (loss := layer(x).sum()).backward() or loss.detach())
        weights = layer.experts.down.detach().clone()
        with pytest.raises(ValueError, match=words):
            layer.rebalance(shuffled(layer, 0), optimizer=optimizer)
        assert layer.placement == before
        assert torch.equal(layer.experts.down, weights)
    with pytest.raises(TypeError, match="must be an Optimizer"):
        layer.rebalance(before, optimizer=layer.placement)


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("compiled", ["nothing", "the layer", "the checkpoint"])
def test_a_recomputed_call_is_counted_once(compiled, is_reentrant):
    plain, layer = layers(CONFIG, None, CPU)
    compile_ = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
    inner = compile_(layer) if compiled == "the layer" else layer

    def outer(x, adapter_ids):
        return checkpoint(lambda x: inner(x).relu() - (-inner(x)).relu(), x, use_reentrant=is_reentrant)

    torch.compiler.reset()
    backward(
        layer, plain, Layout(), mb.Parallel(), (7,), call=compile_(outer) if compiled == "the checkpoint" else outer
    )
    assert torch.equal(layer.expert_load(), 2 * plain.expert_load())
