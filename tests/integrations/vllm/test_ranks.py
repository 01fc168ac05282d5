"""Two real gloo ranks. They are forked, because importing vLLM again would take longer than all of these tests."""

import dataclasses

import pytest
import torch
import torch.multiprocessing
from vllm.config import ParallelConfig, VllmConfig
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

import moe_backends as mb
from tests.integrations.vllm.checkpoints import FORMATS, checkpoint
from tests.integrations.vllm.engine import Layer, assert_close, config_of, inputs, process_groups

pytestmark = pytest.mark.usefixtures("plugin")


def run_rank(rank, store, parallel):
    torch.set_num_threads(1)
    with process_groups(store, rank, **parallel):
        for name, (_, _, quantization) in FORMATS.items():
            torch.manual_seed(0)
            config = config_of(num_logical_experts=7, intermediate_size=256, quantization=quantization)
            stored, (x, logits) = checkpoint(config, name), inputs(config)
            routes = mb.reference.route(config, logits)
            routes = dataclasses.replace(routes, ids=routes.ids.masked_fill(torch.rand(19, 2) < 0.2, -1))
            engine = VllmConfig(parallel_config=ParallelConfig(**parallel))
            layer = Layer(config, stored, engine, custom_routing_function=fixed_router(routes))
            assert layer.experts.moe_backends_verdict.taken
            if parallel["enable_expert_parallel"]:
                assert (layer.experts.expert_map >= 0).sum() == 4 - rank
                out_of_range = dataclasses.replace(routes, ids=torch.full_like(routes.ids, 7))
                assert not layer.experts.forward_modular(x, out_of_range.weights, out_of_range.ids).any()
            else:
                assert layer.method.moe_kernel.fused_experts.runner.spec.intermediate_size == 128
            assert_close(config, layer(x, logits), mb.reference.forward(config, stored.weights, x, routes=routes))


def fixed_router(routes):
    return lambda *_, **__: (routes.weights, routes.ids.int())


def all_gatherv(communicator, tensors, dim, sizes):
    gathered = [None] * communicator.world_size
    torch.distributed.all_gather_object(gathered, tensors, communicator.device_group)
    return [torch.cat(parts, dim) for parts in zip(*gathered, strict=True)]


def reduce_scatterv(communicator, tensor, dim, sizes, **options):
    torch.distributed.all_reduce(tensor, group=communicator.device_group)
    return tensor.split(sizes, dim)[communicator.rank_in_group]


def run_replica(rank, store, parallel):
    """Each rank has tokens of its own, which vLLM gathers before the experts and scatters after them."""
    torch.set_num_threads(1)
    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = all_gatherv, reduce_scatterv  # vLLM lacks both
    parallel = parallel | {"data_parallel_rank": rank}
    with process_groups(store, rank, **parallel):
        for name in ("dense", "fp8", "compressed-int4"):
            torch.manual_seed(0)
            config = config_of(intermediate_size=256, quantization=FORMATS[name][2])
            stored, counts = checkpoint(config, name), torch.tensor([5, 9])
            x, logits = [inputs(config, count) for count in counts][rank]
            layer = Layer(config, stored, VllmConfig(parallel_config=ParallelConfig(**parallel)))
            assert layer.experts.moe_backends_verdict.taken
            got = layer(x, logits, num_tokens=len(x), num_tokens_across_dp=counts)
            assert_close(config, got, mb.reference.forward(config, stored.weights, x, router_logits=logits))


@pytest.mark.parametrize("expert_parallel", [False, True], ids=["tensor-parallel", "expert-parallel"])
@pytest.mark.parametrize(("run", "size"), [(run_rank, "tensor_parallel_size"), (run_replica, "data_parallel_size")])
def test_two_ranks_match_the_reference(run, size, expert_parallel, tmp_path):
    arguments = tmp_path / "store", {size: 2, "enable_expert_parallel": expert_parallel}
    ranks = torch.multiprocessing.start_processes(run, arguments, 2, join=False, start_method="fork")
    try:
        assert ranks.join(120) or ranks.join(120)
    finally:
        for process in ranks.processes:
            process.kill()
