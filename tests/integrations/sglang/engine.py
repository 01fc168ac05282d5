"""SGLang's own MoE layer, built, loaded and called the way its engine does it."""

import contextlib
import os

import torch
from sglang.srt import runtime_context
from sglang.srt.distributed import parallel_state
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.quantization import get_quantization_config
from sglang.srt.layers.quantization.awq import awq
from sglang.srt.plugins import load_plugins

import moe_backends as mb
from benchmarks.engine_sglang import start_sglang
from tests.support.engines import assert_close, inputs

_SHARDS = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
_NAMES = {"auto_gptq": "gptq_marlin", "auto_awq": "awq_marlin"}


@contextlib.contextmanager
def scheduler(store, rank=0, **settings):
    """Start as SGLang's scheduler does, which finds the plugin through its entry point."""
    os.environ["MOE_BACKENDS_SGLANG"] = "1"
    load_plugins()
    start_sglang(store, rank, device="cpu", **settings)
    try:
        yield
    finally:
        parallel_state.destroy_model_parallel()
        parallel_state.destroy_distributed_environment()
        runtime_context.reset_context()


def quant_config(entry):
    awq.verify_marlin_supported = lambda *_, **__: None  # it looks for a GPU
    return entry and get_quantization_config(_NAMES.get(name := entry["quant_method"], name)).from_config(dict(entry))


def load(layer, tensors, slots=None):
    """Load a checkpoint's tensors. `slots` has the logical expert for each physical one."""
    for name, tensor in tensors.items():
        expert, projection, key = name.split(".")
        shard = _SHARDS[projection]
        parameter = getattr(layer, name := f"{'w2' if shard == 'w2' else 'w13'}_{key}")
        for slot in (
            [int(expert)] if slots is None else [slot for slot, held in enumerate(slots) if held == int(expert)]
        ):
            parameter.weight_loader(parameter, tensor, name, shard_id=shard, expert_id=slot)


def built(config, entry=None, num_experts=None, **options):
    sizes = num_experts or config.num_logical_experts, config.hidden_size, config.intermediate_size
    options = {"top_k": config.top_k, "quant_config": quant_config(entry), "reduce_results": True, **options}
    return FusedMoE(*sizes, layer_id=0, params_dtype=config.dtype, prefix="layers.0.experts", **options)


def loaded(config, stored, slots=None, **options):
    layer = built(config, stored.quant_config, slots and len(slots), **options)
    load(layer, stored.tensors, slots)
    layer.quant_method.process_weights_after_loading(layer)
    assert layer.moe_backends_verdict.taken, layer.moe_backends_verdict
    return layer


@torch.inference_mode()
def call(layer, x, ids, weights):
    return layer(x, StandardTopKOutput(weights.float(), ids.int(), None))


def assert_matches(layer, config, weights, to_physical=lambda ids: ids):
    x, logits = inputs(config)
    routes = mb.reference.route(config, logits)
    want = mb.reference.forward(config, weights, x, routes=routes)
    assert_close(config, call(layer, x, to_physical(routes.ids), routes.weights), want)
