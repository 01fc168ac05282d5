"""Two real gloo ranks."""

import dataclasses
from unittest import mock

import pytest
import torch
from vllm.config import ParallelConfig, VllmConfig
from vllm.distributed import get_ep_group
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.distributed.eplb.eplb_communicator import TorchDistGlooStagedEplbCommunicator
from vllm.distributed.eplb.rebalance_execute import rearrange_expert_weights_inplace
from vllm.model_executor.layers.fused_moe.router import base_router

import moe_backends as mb
from tests.integrations.vllm.checkpoints import checkpoint
from tests.integrations.vllm.engine import Layer, assert_matches, process_groups
from tests.support.engines import FORMATS, assert_close, config_of, inputs, on_two_ranks

pytestmark = pytest.mark.usefixtures("plugin")


def run_rank(rank, store, parallel):
    torch.set_num_threads(1)
    with process_groups(store, rank, **parallel):
        for name, (_, _, quantization) in FORMATS.items():
            torch.manual_seed(0)
            config = config_of(num_logical_experts=3, intermediate_size=256, quantization=quantization)
            stored, (x, logits) = checkpoint(config, name), inputs(config)
            routes = mb.reference.route(config, logits)
            routes = dataclasses.replace(routes, ids=routes.ids.masked_fill(torch.rand(19, 2) < 0.2, -1))
            engine = VllmConfig(parallel_config=ParallelConfig(**parallel))
            layer = Layer(config, stored, engine, custom_routing_function=fixed_router(routes))
            assert layer.experts.moe_backends_verdict.taken
            if parallel["enable_expert_parallel"]:
                assert (layer.experts.expert_map >= 0).sum() == 2 - rank
                out_of_range = dataclasses.replace(routes, ids=torch.full_like(routes.ids, 3))
                assert not layer.experts.forward_modular(x, out_of_range.weights, out_of_range.ids).any()
            else:
                assert layer.method.moe_kernel.fused_experts.runner.spec.intermediate_size == 128
            # Each rank quantizes its own shard's activations, which matters where a scale covers a whole token.
            shards = (
                [(config, stored.weights)] if parallel["enable_expert_parallel"] else halves(config, stored.weights)
            )
            assert_close(
                config, layer(x, logits), sum(mb.reference.forward(*each, x, routes=routes) for each in shards)
            )


def halves(config, weights):
    gate_up, down = weights["gate_up"].unflatten(1, (2, 2, -1)), weights["down"].unflatten(2, (2, -1))
    shards = [{"gate_up": gate_up[:, :, half].flatten(1, 2), "down": down[:, :, half]} for half in (0, 1)]
    return [(dataclasses.replace(config, intermediate_size=128), weights | shard) for shard in shards]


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
    on_two_ranks(run, tmp_path / "store", {size: 2, "enable_expert_parallel": expert_parallel})


def to_physical(topk_ids, logical_to_physical_map, logical_replica_count, **_):
    """Send an expert's tokens to its replicas in turn. vLLM has this step only as a GPU kernel."""
    replicas = torch.arange(len(topk_ids))[:, None] % logical_replica_count[topk_ids]
    return logical_to_physical_map[topk_ids, replicas].int()


def set_placement(layer, logical_ids):
    slots = [[slot for slot, held in enumerate(logical_ids) if held == expert] for expert in range(6)]
    table = torch.tensor([own + [-1] * (3 - len(own)) for own in slots])
    layer.moe.set_eplb_state(0, torch.zeros(1, 8), table[None], (table >= 0).sum(1)[None])
    state = layer.moe.eplb_state
    state.should_record_tensor, state.num_unpadded_tokens_tensors = torch.tensor(False), [None]


def run_rebalance(rank, store):
    """There are 6 logical experts, 8 physical ones and 4 local ones."""
    torch.set_num_threads(1)
    base_router.eplb_map_to_physical_and_record, torch.accelerator.current_stream = to_physical, mock.Mock()
    parallel = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
    old, new = [0, 1, 2, 3, 4, 5, 0, 1], [5, 4, 3, 2, 1, 5, 0, 5]
    with process_groups(store, rank, **parallel):
        for name in ("dense", "fp8", "awq", "fp8-tensor", "compressed-nvfp4", "compressed-w4a8", "mxfp4"):
            torch.manual_seed(0)
            config = config_of(num_logical_experts=6, quantization=FORMATS[name][2])
            stored, engine = checkpoint(config, name), VllmConfig(parallel_config=ParallelConfig(**parallel))
            engine.parallel_config.enable_eplb = True  # the constructor refuses it on a CPU
            layer = Layer(config, stored, engine, enable_eplb=True, num_redundant_experts=2)
            assert layer.method.moe_kernel.fused_experts.runner.spec.num_local_experts == 4
            set_placement(layer, old)
            assert_matches(layer, config, stored.weights)

            group, weights = get_ep_group().cpu_group, list(layer.moe.get_expert_weights())
            rearrange_expert_weights_inplace(
                torch.tensor([old]), torch.tensor([new]), [weights], [torch.empty_like(w) for w in weights],
                group, TorchDistGlooStagedEplbCommunicator(group),
            )  # fmt: skip
            set_placement(layer, new)
            assert_matches(layer, config, stored.weights)


def test_eplb_moves_redundant_experts_between_two_ranks(tmp_path):
    on_two_ranks(run_rebalance, tmp_path / "store")
