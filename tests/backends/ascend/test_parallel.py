"""The backend over gloo ranks, with the core's dispatchers and with the model of MC2."""

import dataclasses
import math
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import moe_backends as mb
from moe_backends import reference
from moe_backends.routes import STRAY, PhysicalRoutes
from moe_backends.testing.adapters import random_adapter
from moe_backends_ascend import FusedExchange, exchange, machine
from tests.backends.ascend.modelled import on_model
from tests.backends.ascend.test_backend import CPU, FORMATS
from tests.support.cases import assert_close
from tests.support.ranks import Layout, parallel_layer, run_ranks

CONFIG = mb.MoEConfig(1024, 64, 5, 3, num_redundant_experts=3, num_zero_experts=1, shared_intermediate_size=64)


def compare(target, config, layout, parallel, counts, routes=None):
    portable, weights = CPU.layer(config)
    layer, (own, total) = parallel_layer(target, config, weights, parallel), layout.own_rows(parallel, counts)
    layer.rebalance(mb.Placement([1, 2, 3, 4, 4, 1, 2, 0], layout.experts))
    x = torch.randn(total, config.hidden_size).to(config.dtype)
    want = reference.forward(config, portable.read_weights(), x, routes=routes)
    y = layer(x[own], routes=routes and mb.LogicalRoutes(routes.ids[own], routes.weights[own]))
    assert_close(y, want[own], reference.tolerance(config))
    return layer


def fused(target, group):
    mock.patch.object(machine, "find_npu", target.backend.npu).start()
    mock.patch.object(exchange, "communicator", target.backend.ops.communicator).start()
    return FusedExchange(group)


def every_format_and_dispatcher(layout):
    target = on_model("A5")
    for parallel in layout.every_way():
        for quantization in FORMATS:
            compare(
                target,
                dataclasses.replace(CONFIG, hidden_size=64, intermediate_size=256, quantization=quantization),
                layout,
                parallel,
                [5, 3],
            )


@pytest.mark.parametrize("layout", [Layout(experts=2), Layout(tensor=2)], ids=str)
def test_every_format_with_redundant_experts(layout):
    run_ranks(2, every_format_and_dispatcher, layout)


def through_mc2(chip):
    target, layout = on_model(chip), Layout(experts=2)
    parallel, calls = mb.Parallel(dist.group.WORLD, dispatch=fused(target, dist.new_group())), target.backend.ops.calls
    for quantization in FORMATS if chip == "A5" else [None]:
        compare(target, dataclasses.replace(CONFIG, quantization=quantization), layout, parallel, [4, 7])
    calls.clear()
    compare(target, dataclasses.replace(CONFIG, shared_intermediate_size=0, expert_bias=True), layout, parallel, [2, 2])
    assert "npu_moe_distribute_combine_v2" in calls
    assert "npu_moe_init_routing_v2" not in calls, "sorted rows were sorted again"

    for counts in ([3, 0], [0, 0]):
        compare(target, CONFIG, layout, parallel, counts)
    compare(target, CONFIG, layout, dataclasses.replace(parallel, capacity=8), [8, 1])
    compare(CPU, CONFIG, layout, parallel, [4, 7])
    ids = torch.tensor([[0, 0, 0], [-1, -1, -1], [2, -1, 2], [5, 1, 0], [-1, 4, -1], [1, 2, 1]])
    routes = mb.LogicalRoutes(ids, torch.rand(6, 3).masked_fill(ids < 0, math.nan))
    compare(target, CONFIG, layout, parallel, [4, 2], routes)

    calls.clear()
    layer = compare(target, CONFIG, layout, parallel, [513, 1])
    assert "npu_moe_distribute_dispatch_v2" not in calls

    invalid = PhysicalRoutes(torch.tensor([[0, STRAY, 1], [0, 1, 7]]), torch.ones(2, 3))
    sent = layer.dispatcher.ep.dispatch(torch.ones(2, 1024).bfloat16(), invalid, True)
    y = sent.combine(sent.receive(None)[0].x)
    assert (y[0].isnan().all(), y[1].unique().tolist()) == (True, [3])


@pytest.mark.parametrize("chip", ["A2", "A5"])
def test_the_fused_exchange(chip):
    run_ranks(2, through_mc2, chip)


def with_hierarchy_in_the_environment():
    os.environ.update(HCCL_INTRA_PCIE_ENABLE="1", HCCL_INTRA_ROCE_ENABLE="0")
    for target in map(on_model, ("A2", "A3")):
        parallel = mb.Parallel(dist.group.WORLD, dispatch=fused(target, dist.new_group()))
        compare(target, dataclasses.replace(CONFIG, shared_intermediate_size=0), Layout(2), parallel, [4, 7])


def test_the_environment_does_not_choose_the_fused_exchanges_algorithm():
    run_ranks(2, with_hierarchy_in_the_environment)


def with_tensor_parallelism():
    """In int8 each TP rank holds whole experts, so it has fewer slots than the exchange returns counts for."""
    target, layout = on_model("A3"), Layout(2, 2)
    own = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][dist.get_rank() % 2]
    parallel = mb.Parallel(*layout.groups(), fused(target, own))
    for quantization in (None, "w8a8-int8"):
        compare(target, dataclasses.replace(CONFIG, quantization=quantization), layout, parallel, [4, 7])


def test_the_fused_exchange_with_tensor_parallelism():
    run_ranks(4, with_tensor_parallelism)


def refusals():
    target, world = on_model("A3"), dist.group.WORLD
    with pytest.raises(ValueError, match="a group of its own"):
        mb.MoELayer(CONFIG, "cpu", target.backend, mb.Parallel(world, dispatch=fused(target, world)))
    parallel = mb.Parallel(world, dispatch=fused(target, dist.new_group()))
    for options, reason in [
        ({"hidden_size": 512}, "hidden_size of 1024 to 8192"),
        ({"num_redundant_experts": 0}, "2 ranks cannot share 5"),
        ({"router": mb.RouterConfig(weight_on_input=True)}, "weight on the input"),
    ]:
        with pytest.raises(ValueError, match=reason):
            mb.MoELayer(dataclasses.replace(CONFIG, **options), "cpu", target.backend, parallel)
    layer = parallel_layer(CPU, CONFIG, CPU.layer(CONFIG)[1], parallel)
    ids = torch.tensor([layer.add_adapter(random_adapter(CONFIG, 2))])
    with pytest.raises(ValueError, match="FusedExchange cannot carry adapters"):
        layer(torch.ones(1, 1024).bfloat16(), adapter_ids=ids)


def test_the_fused_exchange_refuses_unsupported_layers():
    run_ranks(2, refusals)
