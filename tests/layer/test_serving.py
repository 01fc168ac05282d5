"""What an engine uses: padding, output buffers, warming up, the memory of a call, and profiler ranges."""

import dataclasses
import math

import pytest
import torch

import moe_backends as mb
from moe_backends import chunks, reference
from moe_backends.runtime.memory import PeakMemory
from moe_backends.testing.adapters import random_adapter
from moe_backends.testing.weights import random_tensors
from tests.support.cases import EVERY_OPTION, Target, assert_close, with_platform
from tests.support.ranks import Layout, parallel_layer, run_ranks

PORTABLE = Target("portable", torch.device("cpu"))
WITH_ZERO_EXPERTS = dataclasses.replace(EVERY_OPTION, num_zero_experts=3, router=mb.RouterConfig())


def padded(target, width, shape=(2, 3)):
    """Return random rows with NaN in the padding, and the mask."""
    mask = (torch.arange(math.prod(shape), device=target.device) % 3 != 1).view(shape)
    return target.randn(*shape, width).masked_fill(~mask[..., None], math.nan), mask


@pytest.mark.parametrize("given", ["nothing", "logits", "routes"])
@torch.no_grad()
def test_padding_gives_zeros_and_no_load(target, given):
    config = WITH_ZERO_EXPERTS if given == "logits" else EVERY_OPTION
    (layer, weights), (x, mask) = target.layer(config), padded(target, 40)
    logits = layer.router_logits(x.nan_to_num())
    routes = layer.route(logits)
    garbage = mb.LogicalRoutes(routes.ids.masked_fill(~mask.view(-1, 1), 99), routes.weights)
    options = {"nothing": {}, "logits": {"router_logits": logits}, "routes": {"routes": garbage}}[given]
    rows = x.nan_to_num() if given == "nothing" else x  # a finite padding row must not be counted either
    y = layer(rows, token_mask=mask, adapter_ids=torch.where(mask, -1, 7), **options)
    assert_close(y[mask], reference.forward(config, weights, x[mask]))
    assert not y[~mask].any()
    assert torch.equal(layer.expert_load(), routes.ids[mask.flatten()].flatten().bincount(minlength=9)[:6])


def test_padding_adds_to_no_gradient(target):
    (layer, _), (x, mask) = target.layer(EVERY_OPTION), padded(target, 40)
    inputs = [x.requires_grad_(), *layer.requires_grad_().parameters()]
    got = torch.autograd.grad(layer(x, token_mask=mask).sum(), inputs)
    for found, want in zip(got, torch.autograd.grad(layer(x[mask]).sum(), inputs), strict=True):
        assert_close(found, want)


@pytest.mark.parametrize("is_compiled", [False, True])
@torch.no_grad()
def test_the_output_may_overwrite_the_input(is_compiled):
    (layer, weights), (x, mask) = PORTABLE.layer(EVERY_OPTION), padded(PORTABLE, 40)
    want = reference.forward(EVERY_OPTION, weights, x[mask])
    call = torch.compile(layer, fullgraph=True, backend="aot_eager") if is_compiled else layer
    assert call(x, token_mask=mask, out=x) is x
    assert_close(x[mask], want)
    assert not x[~mask].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"token_mask": torch.ones(3)}, "token_mask has dtype"),
        ({"token_mask": torch.ones(2).bool()}, "token_mask has shape"),
        ({"out": torch.ones(2, 40)}, "out has shape"),
        ({"out": torch.ones(3, 40).half()}, "out has dtype"),
        ({"out": torch.ones(1, 40).expand(3, 40)}, "contiguous"),
        ({"out": torch.ones(3, 40), "x": torch.ones(3, 40).requires_grad_()}, "no gradients"),
    ],
)
def test_a_bad_argument_is_refused_before_any_load_is_counted(options, message):
    layer, _ = PORTABLE.layer(EVERY_OPTION)
    with pytest.raises((TypeError, ValueError), match=message):
        layer(**{"x": torch.ones(3, 40), **options})
    assert not layer.expert_load().any()


def serve_on_two_ranks():
    layout, weights = Layout(experts=2), random_tensors(EVERY_OPTION, PORTABLE.device)
    for parallel in layout.every_way():
        layer = parallel_layer(PORTABLE, EVERY_OPTION, weights, parallel)
        layer.warm_up(4)
        assert len(set(layer.parts.ranks.gather(layer.workspace_bytes(4), layer.device))) == 1
        rows, total = layout.own_rows(parallel, [4, 2])
        torch.manual_seed(0)
        x, mask = padded(PORTABLE, 40, (total,))
        want, out = reference.forward(EVERY_OPTION, weights, x).nan_to_num(), torch.empty_like(x[rows])
        assert layer(x[rows], token_mask=mask[rows], out=out) is out
        assert_close(out, want[rows])
        assert layer.expert_load().sum() == mask.sum() * EVERY_OPTION.top_k


def test_ranks_mask_their_own_tokens():
    run_ranks(2, serve_on_two_ranks)


@pytest.mark.parametrize(
    "options", [{"shared_expert_gate": True}, {"num_zero_experts": 2, "quantization": "w8a8-int8"}]
)
@torch.no_grad()
def test_no_call_needs_a_new_kernel_after_warming_up(kernels, monkeypatch, options):
    from moe_backends.kernels.launch.launcher import Launcher

    target, variants = with_platform(kernels), set()  # a backend of its own, so that no other test has warmed it

    def record(launcher, programs, *arguments):
        variants.add((launcher, *(getattr(argument, "dtype", argument is None) for argument in arguments)))
        for argument in arguments:  # no kernel runs, so ids that are about to be used as indices need a value
            if getattr(argument, "dtype", None) == torch.int64:
                argument.zero_()

    config = mb.MoEConfig(128, 64, 6, 4, shared_intermediate_size=32, **options)
    layer, _ = target.layer(config)
    layer.add_adapter(random_adapter(config, 2))
    monkeypatch.setattr(Launcher, "__call__", record)
    monkeypatch.setattr(target.backend, "device_type", "cuda")
    layer.warm_up(140)
    warmed = set(variants)
    for tokens in (1, 2, 5, 17, 33, 64, 65, 129, 140):
        x = target.randn(tokens, 128, dtype=config.dtype)
        logits = target.randn(tokens, config.counts.num_router_columns, dtype=config.dtype)
        for adapter_ids in (None, target.tensor([0] * tokens)):
            for given in ({}, {"router_logits": logits}, {"routes": layer.route(logits)}, {"add_shared": False}):
                layer(x, adapter_ids=adapter_ids, **given)
    assert variants == warmed
    variants.clear()
    layer.warm_up(140)
    assert not variants


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_preparing_changes_no_output_and_no_load(device):
    target = Target(None, torch.device(device))
    (layer, _), x = target.layer(EVERY_OPTION), target.randn(3, 40)
    y, load = layer(x), layer.expert_load()
    layer.warm_up(200)
    needed = layer.workspace_bytes(3)
    assert torch.equal(layer.expert_load(), load)
    with torch.no_grad(), PeakMemory(layer.device) as memory:
        assert torch.equal(layer(x), y)
    assert y.nbytes < memory.peak <= needed


@pytest.mark.parametrize("max_tokens", [33, 65])
def test_the_workspace_covers_a_shorter_batch_that_has_longer_chunks(monkeypatch, max_tokens):
    monkeypatch.setattr(chunks, "MAX_TOKENS", 32)
    layer, _ = PORTABLE.layer(mb.MoEConfig(32, 256, 2, 2))
    needed = layer.workspace_bytes(max_tokens)
    for tokens in (32, max_tokens - 1, max_tokens):
        x = PORTABLE.randn(tokens, 32, dtype=layer.config.dtype)
        with torch.no_grad(), PeakMemory(layer.device) as memory:
            layer(x)
        assert 0 < memory.peak <= needed
    assert chunks.token_chunks(34, 1) == [slice(0, 17), slice(17, 34)]


def test_peak_memory_counts_what_is_alive_at_once():
    given = torch.ones(1024)
    with PeakMemory(given.device) as memory:
        for _ in range(3):
            (given[:].add_(1) * 2).view(2, -1).neg()
    assert memory.peak == 2 * given.nbytes


def test_the_steps_have_profiler_ranges():
    layer, _ = PORTABLE.layer(EVERY_OPTION)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        layer(torch.randn(3, 40))
    steps = [event.name.split(".")[1] for event in profile.events() if event.name.startswith("moe_backends.")]
    assert steps == ["logits", "route", "dispatch", "shared_expert", "receive", "experts", "combine"]
