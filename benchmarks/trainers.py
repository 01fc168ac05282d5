"""A whole bf16 layer, router included, in this project and in the peers for training."""

import os
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F

import moe_backends as mb

Trainable = tuple[Callable[[torch.Tensor], torch.Tensor], Sequence[torch.Tensor]]  # a layer and its parameters
Build = Callable[[mb.MoEConfig, torch.Tensor, torch.Tensor, torch.Tensor], Trainable]


def moe_backends(shape: mb.MoEConfig, gate_up: torch.Tensor, down: torch.Tensor, router: torch.Tensor) -> Trainable:
    layer = mb.MoELayer(shape, gate_up.device)
    layer.load_weights(gate_up=gate_up.detach(), down=down.detach(), router=router.detach())
    return layer.requires_grad_(), list(layer.parameters())


def grouped_mm(shape: mb.MoEConfig, gate_up: torch.Tensor, down: torch.Tensor, router: torch.Tensor) -> Trainable:
    """transformers' default."""
    from transformers.integrations.moe import grouped_mm_experts_forward

    experts = SimpleNamespace(
        num_experts=shape.num_logical_experts, gate_up_proj=gate_up, down_proj=down, has_gate=True, has_bias=False,
        _apply_gate=lambda h: F.silu(h.chunk(2, -1)[0]) * h.chunk(2, -1)[1],
        is_transposed=False, has_post_expert_norm=False, _is_expert_parallel=False,
    )  # fmt: skip

    def layer(x: torch.Tensor) -> torch.Tensor:
        scores, ids = _route(x, router, shape.top_k)
        return grouped_mm_experts_forward(experts, x, ids, scores.to(x.dtype))

    return layer, [gate_up, down, router]


def liger(shape: mb.MoEConfig, gate_up: torch.Tensor, down: torch.Tensor, router: torch.Tensor) -> Trainable:
    """Liger's Triton kernels. Its search is cut to its widest tiles, because the whole one takes many minutes."""
    from liger_kernel.ops import fused_moe, fused_moe_kernels

    for kernel in vars(fused_moe_kernels).values():
        configs = getattr(kernel, "configs", [])
        if len(configs) > 8 and "BLOCK_N" in configs[0].kwargs:
            widest = max(tuple(c.kwargs.values()) for c in configs)
            kernel.configs = [c for c in configs if tuple(c.kwargs.values()) == widest and c.num_stages in (2, 4)]
        elif len(configs) > 8:
            kernel.configs = _gather_tiles(configs)

    def layer(x: torch.Tensor) -> torch.Tensor:
        scores, ids = _route(x, router, shape.top_k)
        return fused_moe.LigerFusedMoEFunction.apply(x, gate_up, down, ids.int(), scores.to(x.dtype))

    return layer, [gate_up, down, router]


def sonic(shape: mb.MoEConfig, gate_up: torch.Tensor, down: torch.Tensor, router: torch.Tensor) -> Trainable:
    """SonicMoE. Its search is cut to three tiles, its default among them, because the whole one takes many minutes."""
    os.environ["QUACK_COMPILE_WORKERS"] = "1"
    from quack import gemm_interface as quack
    from sonicmoe import moe_TC_softmax_topk_layer
    from sonicmoe.enums import ActivationType
    from sonicmoe.functional.reduction_over_k_gather import token_gather_sum_kernel as gather

    def is_kept(config: Any) -> bool:
        is_listed = (config.tile_m, config.tile_n, config.pingpong) in {
            (128, 192, True),
            (128, 256, False),
            (128, 128, True),
        }
        return is_listed and config.cluster_m == 2 and not config.swap_ab

    for tuner in (quack.gemm_tuned, quack.gemm_gated_tuned, quack.gemm_dgated_tuned):
        tuner.configs = [entry for entry in tuner.configs if is_kept(entry.kwargs["config"])]
    gather.configs = _gather_tiles(gather.configs)

    def layer(x: torch.Tensor) -> torch.Tensor:
        return moe_TC_softmax_topk_layer(
            x, router, gate_up.permute(1, 2, 0), None, down.permute(1, 2, 0), None, shape.top_k,
            torch.cuda.current_stream().cuda_stream, ActivationType.SWIGLU, not torch.is_grad_enabled(),
            concat_layout=True,
        )[0]  # fmt: skip

    return layer, [gate_up, down, router]


TRAINERS: Mapping[str, Build] = {build.__name__: build for build in (grouped_mm, moe_backends, liger, sonic)}


def _route(x: torch.Tensor, router: torch.Tensor, top_k: int) -> tuple[torch.Tensor, torch.Tensor]:
    scores, ids = F.linear(x, router).float().topk(top_k)
    return scores.softmax(-1), ids


def _gather_tiles(configs: Sequence[Any]) -> list[Any]:
    return [c for c in configs if c.num_warps == 4 and c.kwargs["BLOCK_K"] in (2, 8) and c.kwargs["BLOCK_H"] == 512]
