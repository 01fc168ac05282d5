"""Exchanges of fixed capacity in a CUDA graph, over NCCL with one rank."""

import pytest
import torch
import torch.distributed as dist

import moe_backends as mb
from tests.layer.test_graphs import capture
from tests.support.cases import Target, assert_close
from tests.support.ranks import parallel_layer, recording, run_ranks

pytestmark = pytest.mark.gpu


def captured(dispatch, quantization):
    gpu = Target("cuda", torch.device("cuda", 0))
    extras = {"num_redundant_experts": 2, "num_zero_experts": 1, "shared_intermediate_size": 128}
    config = mb.MoEConfig(256, 128, 4, 2, quantization=quantization, **extras)
    single, weights = gpu.layer(config)
    layer = parallel_layer(gpu, config, weights, mb.Parallel(dist.group.WORLD, dispatch=dispatch))
    x = gpu.randn(11, 256, dtype=config.dtype)
    assert_close(layer(x), single(x))
    with recording() as calls:
        replay = capture(lambda: layer(x, capacity=16))
    assert [name for name, _ in calls] == ["all_gather", "all_to_all"] * 2
    for logical_ids in ([3, 2, 1, 0, 0, 3], [1, 1, 1, 2, 3, 0]):
        x.normal_()
        layer.rebalance(mb.Placement(logical_ids))
        assert_close(replay(), single(x))
    assert layer(x[:0]).shape == (0, 256)
    torch.cuda.set_sync_debug_mode("error")
    layer(x, capacity=16)
    torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("quantization", [None, "fp8-block"])
@pytest.mark.parametrize("dispatch", ["all-gather", "all-to-all"])
def test_a_replay_follows_new_input_and_a_rebalance(dispatch, quantization):
    run_ranks(1, captured, dispatch, quantization, backend="nccl")
