"""Each contender as a function from bf16 weights to a layer: (hidden, router logits) -> output.

Every layer routes by softmax, top-k and renormalisation, with its own router kernel.
"""

import os
import sys
from collections.abc import Mapping
from unittest.mock import MagicMock

import torch

import moe_backends as mb
from benchmarks.grid import Layer


def moe_backends(shape: mb.MoEConfig, weights: Mapping[str, torch.Tensor]) -> Layer:
    layer = mb.MoELayer(shape, "cuda", "cuda")
    layer.load_weights(**weights, router=torch.randn(shape.num_logical_experts, shape.hidden_size) / 64)
    return layer


def vllm_triton(shape: mb.MoEConfig, weights: Mapping[str, torch.Tensor]) -> Layer:
    """vLLM's default on one Hopper GPU, with its shipped tuning."""
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    # Importing vLLM's MoE pulls in its attention package, whose kernels this benchmark has no use for.
    for name in ("vllm.vllm_flash_attn", "vllm.vllm_flash_attn.flash_attn_interface"):
        sys.modules.setdefault(name, MagicMock())
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts
    from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk

    gate_up, down = weights["gate_up"], weights["down"]
    return lambda x, logits: fused_experts(x, gate_up, down, *fused_topk(x, logits, shape.top_k, True)[:2])


LAYERS = (vllm_triton, moe_backends)
