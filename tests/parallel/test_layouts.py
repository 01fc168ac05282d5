"""Every layout and dispatcher gives the output of one process."""

import copy
import dataclasses

import pytest
import torch

import moe_backends as mb
from moe_backends import reference
from moe_backends.parallel.placement import default_placement
from tests.support.cases import EVERY_OPTION, QUANTIZATIONS, Target, assert_close
from tests.support.ranks import Layout, parallel_layer, run_ranks
from tests.support.training import shuffled

LAYOUTS = [Layout(2), Layout(1, 2), Layout(3), Layout(1, 3), Layout(4), Layout(1, 4), Layout(2, 2)]
BATCHES = [(9, 1, 0, 4), (0, 0, 0, 0), (0, 5, 3, 0), (1, 1, 1, 1)]
EXTRAS = {"num_redundant_experts": 2, "num_zero_experts": 2, "expert_bias": True}
DENSE = [
    EVERY_OPTION,
    mb.MoEConfig(64, 96, 5, 3, shared_intermediate_size=32, **EXTRAS),
    mb.MoEConfig(32, 40, 7, 2, shared_intermediate_size=1, shared_expert_gate=True, dtype=torch.float16),
    mb.MoEConfig(
        9, 2, 5, 1, activation="relu2", router=mb.RouterConfig(weight_on_input=True), dtype=torch.float32, **EXTRAS
    ),
]
FAMILIES = ["fp8-block", "w8a8-int8", "w4a16", "w4a4-mxfp4"]


def with_ties_rounded_like(y, single, x, logits, own):
    """Return, for each row of `y`, the closest of the layer's outputs for `x` and for `x` a few last bits away.

    A CPU's matmul sums a shard in another order than the whole. So an activation that lies on the boundary between two
    quantized values may round either way, and each of the two outputs is right.
    """
    layer = copy.deepcopy(single)  # whose load counts stay as they are
    outputs = torch.stack([layer(x * (1 + step), logits)[own] for step in (0, -1e-6, 1e-6)])
    return outputs[(outputs - y).norm(dim=2).argmin(0), torch.arange(len(y))]


def compare(target, layout, configs, capacities=(None, 9), batches=BATCHES):
    ways = layout.every_way()
    for config in configs:
        single, weights = target.layer(config)
        rounds_inputs = any(each and each.format.inputs for each in config.quantizations)
        for parallel in ways:
            layer = parallel_layer(target, config, weights, parallel)
            assert layer.placement == default_placement(config.counts, layout.experts)
            for step, counts in enumerate(batches):
                own, total = layout.own_rows(parallel, counts)
                x = target.randn(total, config.hidden_size, dtype=config.dtype)
                logits = target.randn(total, config.counts.num_router_columns)
                want = single(x, logits)[own]
                for capacity in capacities:
                    layer.expert_load(reset=True)
                    y = layer(x[own], logits[own], capacity=capacity)
                    case = f"{config} {parallel} {counts} {capacity}"
                    assert (y.dtype, y.shape) == (want.dtype, want.shape), case
                    error = reference.relative_error(y, want)
                    if error > 1e-5 and config.dtype == torch.float32 and rounds_inputs:
                        error = reference.relative_error(y, with_ties_rounded_like(y, single, x, logits, own))
                    assert error <= (1e-5 if config.dtype == torch.float32 else 1e-2), f"{error:.2e} {case}"
                    assert torch.equal(layer.expert_load(), single.expert_load()), case
                    assert torch.equal(layer(x[own], logits[own], capacity=capacity), y), case
                single.expert_load(reset=True)
                layer.rebalance(shuffled(layer, step))


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_dense(target, layout):
    run_ranks(layout.size, compare, target, layout, DENSE)


def quantized(quantization, dtype):
    """Return a config whose experts are 3.5 blocks of 128 wide, and whose shared expert is 1.5."""
    return mb.MoEConfig(160, 448, 5, 3, shared_intermediate_size=192, quantization=quantization, dtype=dtype, **EXTRAS)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_each_family_of_formats(target, layout):
    configs = [quantized(name, torch.bfloat16) for name in FAMILIES]
    run_ranks(layout.size, compare, target, layout, configs, (None,), BATCHES[:3])


@pytest.mark.parametrize("layout", [Layout(2, 2), Layout(1, 3)], ids=str)
def test_every_format_in_float32(layout):
    # The formats draw from one random stream, and `with_ties_rounded_like` does not resolve every tie that it may give.
    in_order = sorted(QUANTIZATIONS, key=lambda quantization: quantization.name == "w4a4-nvfp4")
    configs = [quantized(quantization, torch.float32) for quantization in in_order]
    run_ranks(layout.size, compare, Target("portable", torch.device("cpu")), layout, configs, (9,), BATCHES[::2])


def compare_in_the_interpreter(layout):
    from tests.support.interpreter import InterpretedBackend, repair

    repair()
    config = mb.MoEConfig(32, 64, 5, 2, shared_intermediate_size=16)
    compare(Target(InterpretedBackend(), torch.device("cpu")), layout, [config], (None,), [(1, 0), (6, 1)])


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests run the kernels for real")
def test_the_kernels():
    pytest.importorskip("triton")
    run_ranks(2, compare_in_the_interpreter, Layout(2))


def given_routes(target):
    layout, config = Layout(2, 2), DENSE[1]
    single, weights = target.layer(config)
    x = target.randn(4, 3, 64, dtype=config.dtype)
    ids, factors = torch.randint(-1, 7, (4, 3, 3)).to(target.device), target.randn(4, 3, 3)
    ids[0, 0], ids[0, 1], x[1, 1], factors[2, 2] = -1, 4, torch.nan, torch.nan
    want = single(x, routes=mb.LogicalRoutes(ids, factors))
    for parallel in layout.every_way():
        own, _ = layout.own_rows(parallel, (4, 0, 0, 0) if parallel.dispatch == "replicated" else (2, 1, 0, 1))
        y = parallel_layer(target, config, weights, parallel)(x[own], routes=mb.LogicalRoutes(ids[own], factors[own]))
        assert torch.equal(y.isnan(), want[own].isnan())
        assert_close(y.nan_to_num(), want[own].nan_to_num())


def test_skipped_repeated_and_nan_routes(target):
    run_ranks(4, given_routes, target)


def quantizing_per_shard(target):
    config = mb.MoEConfig(64, 128, 2, 1, quantization="w8a8-int8")
    single, weights = target.layer(config)
    layer = parallel_layer(target, config, weights, mb.Parallel(*Layout(1, 2).groups(), round_per_shard=True))
    assert layer.experts.down.shape == (2, 64, 64)
    x, whole = target.randn(50, 64, dtype=config.dtype), single.read_weights()
    halves = zip(whole["gate_up"].view(2, 2, 2, 64, 64).unbind(2), whole["down"].chunk(2, 2), strict=True)
    half = dataclasses.replace(config, intermediate_size=64)
    assert_close(
        layer(x), sum(reference.forward(half, whole | {"gate_up": g.flatten(1, 2), "down": d}, x) for g, d in halves)
    )


def test_round_per_shard_gives_the_sum_of_narrower_layers(target):
    run_ranks(2, quantizing_per_shard, target)


def compiled():
    target, layout = Target("portable", torch.device("cpu")), Layout(2)
    single, weights = target.layer(EVERY_OPTION)
    for parallel in layout.every_way():
        layer = parallel_layer(target, EVERY_OPTION, weights, parallel)
        layer = torch.compile(layer, backend="aot_eager", fullgraph=parallel.dispatch == "replicated")
        for counts in [(5, 2), (3, 0)]:
            own, total = layout.own_rows(parallel, counts)
            x = target.randn(total, 40)
            assert_close(layer(x[own]), single(x)[own])


def test_under_torch_compile():
    run_ranks(2, compiled)
