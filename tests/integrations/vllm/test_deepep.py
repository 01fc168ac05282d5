"""vLLM's two DeepEP exchanges on two gloo ranks. DeepEP needs GPUs, so a model of its buffer moves the tokens."""

import importlib
import math
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from vllm.config import ParallelConfig, VllmConfig
from vllm.model_executor.layers.fused_moe import all2all_utils

import moe_backends as mb
from tests.integrations.vllm.checkpoints import checkpoint
from tests.integrations.vllm.engine import Layer, Shared, process_groups
from tests.support.engines import FORMATS, assert_close, config_of, inputs, on_two_ranks

LOCAL, DONE = 2, SimpleNamespace(event=None)


def gathered(*tensors):
    dist.all_gather_object(parts := [None, None], tensors)
    return [torch.cat(each) for each in zip(*parts, strict=True)]


def own_sum(rows, count):
    """Sum the ranks' rows for all tokens, and return those of this rank's `count` tokens."""
    dist.all_reduce(rows)
    return rows[:count] if dist.get_rank() == 0 else rows[len(rows) - count :]


class Buffer:
    capture = get_dispatch_config = get_combine_config = staticmethod(lambda *_: None)

    def get_dispatch_layout(self, **_):
        return [None] * 5

    def dispatch(self, x, topk_idx, topk_weights, **_):
        """Return the tokens that have a route to this rank, with local ids, and -1 for their other routes."""
        rows, ids, weights = gathered(x, topk_idx, topk_weights)
        ids = (ids % LOCAL).where(ids // LOCAL == dist.get_rank(), -1)
        wanted, counts = (ids >= 0).any(1), [int((ids == expert).sum()) for expert in range(LOCAL)]
        return rows[wanted], ids[wanted], weights[wanted], counts, (wanted, len(x)), DONE

    def combine(self, x, handle, **_):
        wanted, count = handle
        total = torch.zeros(len(wanted), x.shape[1]).index_put_((wanted,), x.float())
        return own_sum(total, count).to(x.dtype), None, DONE

    def low_latency_dispatch(self, x, ids, max_tokens, num_experts, use_fp8, **_):
        """Return each local expert's tokens at the start of its buffer, whose other rows are undefined."""
        assert not use_fp8
        rows, ids = gathered(x, ids)
        routes = [(ids == dist.get_rank() * LOCAL + expert).nonzero(as_tuple=True) for expert in range(LOCAL)]
        buffer = x.new_full((LOCAL, 2 * max_tokens, x.shape[1]), math.nan)
        for expert, (tokens, _) in enumerate(routes):
            buffer[expert, : len(tokens)] = rows[tokens]
        return buffer, torch.tensor([len(tokens) for tokens, _ in routes]).int(), routes, None, None

    def low_latency_combine(self, x, ids, weights, routes, out, **_):
        (weights,) = gathered(weights)
        total = torch.zeros(len(weights), x.shape[2])
        for expert, (tokens, picks) in enumerate(routes):
            total[tokens] += x[expert, : len(tokens)] * weights[tokens, picks, None]
        return out.copy_(own_sum(total, len(out))), None, None


def run_rank(rank, store):
    torch.set_num_threads(1)
    sys.modules["deep_ep"] = SimpleNamespace(Buffer=Buffer, Config=Buffer, EventOverlap=Buffer)
    for mode in ("HT", "LL"):
        module = importlib.import_module(f"{all2all_utils.__package__}.prepare_finalize.deepep_{mode.lower()}")
        setattr(all2all_utils, name := f"DeepEP{mode}PrepareAndFinalize", getattr(module, name))
    all2all_utils.DEEPEP_QUANT_BLOCK_SHAPE = module.DEEPEP_QUANT_BLOCK_SHAPE
    manager = SimpleNamespace(rank=rank, world_size=2, dp_world_size=2, get_handle=lambda _: Buffer())
    all2all_utils.get_ep_all2all_manager = lambda: manager
    parallel = {"data_parallel_size": 2, "data_parallel_rank": rank, "enable_expert_parallel": True}
    with process_groups(store, rank, **parallel):
        for name in ("dense", "fp8"):
            torch.manual_seed(0)
            sizes = {"hidden_size": 2048, "num_logical_experts": 2 * LOCAL, "shared_intermediate_size": 64}
            config = config_of(**sizes, dtype=torch.bfloat16, quantization=FORMATS[name][2], shared_quantization=None)
            stored, counts = checkpoint(config, name), torch.tensor([3, 6])
            shared, (x, logits) = Shared(stored.weights, 2048, config.dtype), [inputs(config, n) for n in counts][rank]
            want = mb.reference.forward(config, stored.weights, x, router_logits=logits)
            for backend in ("deepep_high_throughput", "deepep_low_latency"):
                engine = VllmConfig(parallel_config=ParallelConfig(**parallel))
                engine.parallel_config.all2all_backend, engine.scheduler_config.max_num_batched_tokens = backend, 8
                layer = Layer(config, stored, engine, shared_experts=shared)
                assert layer.experts.moe_backends_verdict.taken
                assert "DeepEP" in type(layer.method.moe_kernel.prepare_finalize).__name__
                assert_close(config, layer(x, logits, num_tokens=len(x), num_tokens_across_dp=counts), want)


@pytest.mark.usefixtures("plugin")
def test_the_standard_and_the_batched_layout(tmp_path):
    on_two_ranks(run_rank, tmp_path / "store")
