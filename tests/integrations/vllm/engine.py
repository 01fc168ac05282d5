"""vLLM's own MoE layer, built, loaded and called the way its engine does it."""

import contextlib

import torch
import torch.nn.functional as F
from vllm.config import ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoEFactory

import moe_backends as mb
from tests.support.engines import assert_close, inputs


@contextlib.contextmanager
def process_groups(store, rank=0, **parallel):
    engine = VllmConfig(parallel_config=ParallelConfig(**parallel))
    size, world = engine.parallel_config.tensor_parallel_size, engine.parallel_config.world_size_across_dp
    torch.distributed.init_process_group("gloo", f"file://{store}", world_size=world, rank=rank)
    with set_current_vllm_config(engine):
        parallel_state.init_distributed_environment(size, rank % size, f"file://{store}", rank, "gloo")
        parallel_state.initialize_model_parallel(size)
    try:
        yield
    finally:
        parallel_state.destroy_model_parallel()
        parallel_state.destroy_distributed_environment()


class Layer:
    """vLLM's MoE layer with the sizes of `config`. `options` are further keywords for `FusedMoEFactory`."""

    def __init__(self, config, checkpoint=None, engine=None, **options):
        self.engine = engine or VllmConfig()
        sizes = config.num_logical_experts, config.top_k, config.hidden_size, config.intermediate_size
        options = {"quant_config": checkpoint and checkpoint.quant_config, "has_bias": config.expert_bias, **options}
        with set_current_vllm_config(self.engine):
            self.moe = FusedMoEFactory(*sizes, params_dtype=config.dtype, prefix="layers.0.experts", **options)
        self.experts = self.moe.routed_experts
        self.method = self.experts.quant_method
        if checkpoint:
            self.load(checkpoint)
            self.process()

    def load(self, checkpoint):
        return list(self.moe.load_weights(checkpoint.tensors.items()))

    def process(self):
        with set_current_vllm_config(self.engine):
            self.method.process_weights_after_loading(self.experts)

    def __call__(self, x, logits, **context):
        forward = set_forward_context(None, self.engine, **context)
        with torch.inference_mode(), set_current_vllm_config(self.engine), forward:
            return self.moe(x, logits)


def assert_matches(layer, config, weights, tokens=19):
    x, logits = inputs(config, tokens)
    assert_close(config, layer(x.clone(), logits), mb.reference.forward(config, weights, x, router_logits=logits))


class Shared(torch.nn.Module):
    """A shared expert of width 64. It adds its weights to `weights`, for the reference."""

    def __init__(self, weights, hidden=256, dtype=torch.float32):
        super().__init__()
        weights["shared_gate_up"] = self.gate_up = (torch.randn(128, hidden) / hidden**0.5).to(dtype)
        weights["shared_down"] = self.down = (torch.randn(hidden, 64) / 8).to(dtype)

    def forward(self, x):
        gate, up = F.linear(x, self.gate_up).chunk(2, -1)
        return F.linear(F.silu(gate) * up, self.down)
