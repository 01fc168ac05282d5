"""Checks that the plugin supports a vLLM deployment, and describes vLLM's layer in engine-neutral terms."""

from typing import Any

import torch
from vllm import envs

from moe_backends.integrations.engine import EngineLayer, Unsupported
from moe_backends.integrations.vllm.activations import activation_of


def has_standard_dispatch(parallel: Any) -> bool:
    """Return whether the experts receive tokens as [T, H] rows with global ids, and only have to return their sum."""
    is_all_to_all = parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels
    return not (is_all_to_all or parallel.use_passthrough_all2all)


def check_deployment(layer: Any, vllm_config: Any) -> None:
    """Raise `Unsupported`, listing every reason, if a setting of vLLM's rules out this `RoutedExperts` layer."""
    moe = layer.moe_config
    parallel, offload = moe.moe_parallel_config, vllm_config.offload_config
    model_type = getattr(getattr(vllm_config.model_config, "hf_text_config", None), "model_type", None)
    conflicts = {
        f"--moe-backend asks for {moe.moe_backend}": moe.moe_backend != "auto",
        "LoRA is enabled": moe.is_lora_enabled,
        "EPLB is enabled": parallel.enable_eplb,
        f"the all-to-all backend is {parallel.all2all_backend}": not has_standard_dispatch(parallel),
        "shared experts are fused into the routed ones": layer.expert_map_manager.num_fused_shared_experts,
        "VLLM_BATCH_INVARIANT is set, and our kernels are not batch-invariant": envs.VLLM_BATCH_INVARIANT,
        "VLLM_MARLIN_INPUT_DTYPE asks for Marlin": envs.VLLM_MARLIN_INPUT_DTYPE,
        "weights are offloaded to the host": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
        "Flint's own decode kernels read the weights in vLLM's layout": model_type == "flint",
    }
    if reasons := [reason for reason, applies in conflicts.items() if applies]:
        raise Unsupported("; ".join(reasons))


def engine_layer(moe: Any, params_dtype: torch.dtype) -> EngineLayer:
    """Return the `EngineLayer` for a `FusedMoEConfig`, or raise `Unsupported` if we lack its activation."""
    activation, interleaved = activation_of(moe)
    return EngineLayer(
        hidden_size=moe.hidden_dim,
        intermediate_size=moe.intermediate_size_per_partition,
        num_local_experts=moe.num_local_experts,
        num_physical_experts=moe.num_experts,
        top_k=moe.experts_per_token,
        dtype=moe.in_dtype,
        params_dtype=params_dtype,
        activation=activation,
        interleaved=interleaved,
        has_bias=moe.has_bias,
        device=moe.device,
    )
