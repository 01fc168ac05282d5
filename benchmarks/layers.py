"""The layers that are compared. Each function builds one from bf16 weights, as (hidden, router logits) -> output.

Every layer routes by softmax, top-k and renormalization with its own router kernel, and quantizes the weights as
`shape.quantization` says.
"""

import json
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any
from unittest.mock import MagicMock

import torch

import moe_backends as mb
from benchmarks.grid import Layer, router

Dense = Mapping[str, torch.Tensor]
Contender = Callable[[mb.MoEConfig, Dense], Layer]
_Pair = tuple[torch.Tensor, torch.Tensor]
_HUMMING_FORMATS: Mapping[str, Mapping[str, object]] = {
    "w4a16": {"dtype": "uint4", "group_size": 128},
    "w8a16": {"dtype": "uint8", "group_size": 128},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
    "nvfp4": {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
}


def moe_backends(shape: mb.MoEConfig, weights: Dense) -> Layer:
    layer = mb.MoELayer(shape, "cuda", "cuda")
    layer.load_weights(**weights, router=router(shape))
    return layer


def vllm_triton(shape: mb.MoEConfig, weights: Dense) -> Layer:
    """vLLM's default on one Hopper GPU for bf16, FP8 and int8, with its shipped tuning."""
    route = _vllm_router(shape)
    from vllm.model_executor.layers.fused_moe import config
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    gate_up, down, quantization = weights["gate_up"], weights["down"], None
    if shape.quantization == "fp8-block":
        (gate_up, first), (down, second) = _each_matrix(_fp8_blocks, weights)
        quantization = config.fp8_w8a8_moe_quant_config(first, second, block_shape=[128, 128])
    elif shape.quantization == "w8a8-int8":
        (gate_up, first), (down, second) = _each_matrix(_int8_channels, weights)
        quantization = config.int8_w8a8_moe_quant_config(first, second, None, None, per_act_token_quant=True)
    elif shape.quantization == "w8a8-fp8":
        (gate_up, first), (down, second) = _each_matrix(_fp8_channels, weights)
        quantization = config.fp8_w8a8_moe_quant_config(first, second, per_act_token_quant=True, per_out_ch_quant=True)
    return lambda x, logits: fused_experts(x, gate_up, down, *route(x, logits), quant_config=quantization)


def vllm_deepgemm(shape: mb.MoEConfig, weights: Dense) -> Layer:
    """DeepGEMM's contiguous grouped GEMM for block FP8, between vLLM's permute and gather."""
    route = _vllm_router(shape)
    from vllm.model_executor.layers.fused_moe import deep_gemm_utils as utils
    from vllm.model_executor.layers.quantization.utils import fp8_utils
    from vllm.utils.deep_gemm import m_grouped_fp8_gemm_nt_contiguous as gemm
    from vllm.utils.deep_gemm import mk_alignment_scope

    gate_up, down = _each_matrix(_fp8_blocks, weights)

    def layer(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        scores, ids = route(x, logits)
        rows, scales, ends, inverse, alignment = utils.deepgemm_moe_permute(
            *fp8_utils.per_token_group_quant_fp8(x, 128), ids, shape.num_logical_experts, None, None,
            use_psum_layout=True,
        )  # fmt: skip
        first, second = (x.new_empty(len(rows), n) for n in (2 * shape.intermediate_size, shape.hidden_size))
        with mk_alignment_scope(alignment):
            gemm((rows, scales), gate_up, first, ends, use_psum_layout=True)
            activated = fp8_utils.silu_mul_per_token_group_quant_fp8_colmajor(
                first, use_ue8m0=False, expert_ends=ends, expert_alignment=alignment
            )
            gemm(activated, down, second, ends, use_psum_layout=True)
        output = torch.empty_like(x)
        utils.deepgemm_unpermute_and_reduce(second, ids, scores, inverse, None, output)
        return output

    return layer


def vllm_marlin(shape: mb.MoEConfig, weights: Dense) -> Layer:
    """Marlin's int4 in groups of 128."""
    route = _vllm_router(shape)
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.model_executor.layers.quantization.utils import marlin_utils
    from vllm.scalar_type import scalar_types

    def pack(weight: torch.Tensor) -> _Pair:
        n, k = weight.shape
        groups = weight.float().view(n, k // 128, 128)
        scale = groups.abs().amax(-1, keepdim=True) / 7
        nibbles = ((groups / scale).round().int() + 8).view(n, k // 8, 8)
        words = (nibbles << torch.arange(0, 32, 4, device="cuda").int()).sum(-1, dtype=torch.int32)
        return (
            ops.gptq_marlin_repack(words.T.contiguous(), size_k=k, size_n=n, num_bits=4),
            marlin_utils.marlin_permute_scales(scale.squeeze(-1).T.contiguous().to(weight.dtype), k, n, 128),
        )

    (gate_up, first), (down, second) = _each_matrix(pack, weights)
    workspace, kind = marlin_utils.marlin_make_workspace_new(down.device, 4), scalar_types.uint4b8.id
    return lambda x, logits: fused_marlin_moe(
        x, gate_up, down, None, None, first, second, *route(x, logits), kind, workspace=workspace
    )


def vllm_humming(shape: mb.MoEConfig, weights: Dense) -> Layer:
    """Humming with 16-bit activations, in the indexed form that vLLM prefers to Marlin on Hopper."""
    route = _vllm_router(shape)
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config
    from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
    from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum

    compute = json.dumps({"gemm_type": "indexed"})

    def projection(weight: torch.Tensor, top_k: int) -> Callable[..., torch.Tensor]:
        experts, n, k = weight.shape
        gemm = HummingLayer(
            n, k, dict(_HUMMING_FORMATS[str(shape.quantization)]), num_experts=experts, torch_dtype=weight.dtype
        )
        gemm.cuda().load_from_unquantized(weight)
        gemm.transform()
        table = get_heuristics_config(gemm.humming_config, gemm_type="indexed")
        tuning = json.dumps(table)

        def run(x: torch.Tensor, ids: torch.Tensor, sorted_by_block: dict[int, Any]) -> torch.Tensor:
            rows = ids.numel()
            block = next(entry["block_shape"][0] for low, high, entry in table if low < rows <= high)
            if block not in sorted_by_block:
                sorted_by_block[block] = moe_align_block_size(ids, block, experts)
            order, owners, padded = sorted_by_block[block]
            return gemm(
                x, x.new_empty(rows, n), sorted_ids=order, expert_ids=owners, num_tokens_padded=padded,
                top_k=top_k, valid_shape_m=rows, compute_config=compute, tuning_config=tuning,
            )  # fmt: skip

        return run

    gate_up, down = projection(weights["gate_up"], shape.top_k), projection(weights["down"], 1)

    def layer(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        scores, ids = route(x, logits)
        sorted_by_block: dict[int, Any] = {}
        activated = x.new_empty(ids.numel(), shape.intermediate_size)
        torch.ops._C.silu_and_mul(activated, gate_up(x, ids, sorted_by_block))
        return moe_fused_mul_sum(down(activated, ids, sorted_by_block).view(*ids.shape, -1), scores)

    return layer


def _vllm_router(shape: mb.MoEConfig) -> Callable[[torch.Tensor, torch.Tensor], _Pair]:
    """Return vLLM's top-k router. It also sets up the environment, so call it before any other vLLM import."""
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_USE_DEEP_GEMM_E8M0", "0")  # block FP8 checkpoints have float32 scales
    # Importing vLLM's MoE pulls in its attention package, whose kernels this benchmark does not need.
    for name in ("vllm.vllm_flash_attn", "vllm.vllm_flash_attn.flash_attn_interface"):
        sys.modules.setdefault(name, MagicMock())
    from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk

    return lambda x, logits: fused_topk(x, logits, shape.top_k, True)[:2]


def _each_matrix(quantize: Callable[[torch.Tensor], _Pair], weights: Dense) -> list[_Pair]:
    """Quantize one expert at a time. Return the values and scales of gate_up, and then those of down."""
    matrices = (zip(*map(quantize, weights[name]), strict=True) for name in ("gate_up", "down"))
    return [(torch.stack(values), torch.stack(scales)) for values, scales in matrices]


def _fp8_blocks(weight: torch.Tensor) -> _Pair:
    blocks = weight.view(len(weight) // 128, 128, -1, 128)
    scale = blocks.abs().amax((1, 3), keepdim=True).float() / 448
    return (blocks / scale).to(torch.float8_e4m3fn).view(weight.shape), scale[:, 0, :, 0]


def _fp8_channels(weight: torch.Tensor) -> _Pair:
    scale = weight.abs().amax(-1, keepdim=True).float() / 448
    return (weight / scale).to(torch.float8_e4m3fn), scale


def _int8_channels(weight: torch.Tensor) -> _Pair:
    scale = weight.abs().amax(-1, keepdim=True).float() / 127
    return (weight / scale).round().to(torch.int8), scale


PEERS: Mapping[str, tuple[Contender, ...]] = {
    "bf16": (vllm_triton,),
    "fp8-block": (vllm_triton, vllm_deepgemm),
    "w8a8-int8": (vllm_triton,),
    "w4a16": (vllm_marlin, vllm_humming),
    "w8a8-fp8": (vllm_triton,),
    **dict.fromkeys(("w8a16", "mxfp4", "nvfp4"), (vllm_humming,)),
}
