"""Checks that the plugin supports a vLLM deployment, and describes vLLM's layer in engine-neutral terms."""

import traceback
from typing import Any

from vllm import envs
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_roundup_layer_hidden_size

from moe_backends.integrations.engine import EngineLayer, Unsupported, refuse_any
from moe_backends.integrations.vllm.activations import activation_of

_ALL_TO_ALLS = ("allgather_reducescatter", "deepep_high_throughput", "deepep_low_latency")
_PROCESSED_LOAD_FORMATS = ("ipc_cache", "sharded_state", "runai_streamer_sharded")
_CACHE_DAEMON = "vllm.model_executor.model_loader.weight_cache.daemon"


def has_known_dispatch(parallel: Any) -> bool:
    is_other = parallel.use_all2all_kernels and parallel.all2all_backend not in _ALL_TO_ALLS
    return not (is_other or parallel.use_passthrough_all2all)


def check_deployment(layer: Any, vllm_config: Any) -> None:
    """Raise `Unsupported`, listing every reason, if a setting of vLLM's rules out this `RoutedExperts` layer."""
    moe, load_format = layer.moe_config, vllm_config.load_config.load_format
    parallel, offload = moe.moe_parallel_config, vllm_config.offload_config
    model_type = getattr(getattr(vllm_config.model_config, "hf_text_config", None), "model_type", None)
    refuse_any({
        f"--moe-backend asks for {moe.moe_backend}": moe.moe_backend != "auto",
        f"the all-to-all backend is {parallel.all2all_backend}": not has_known_dispatch(parallel),
        "elastic expert parallelism is enabled": vllm_config.parallel_config.enable_elastic_ep,
        f"--load-format {load_format} gives weights in the layout of vLLM's kernels": (
            load_format in _PROCESSED_LOAD_FORMATS
        ),
        "the weight cache daemon serves weights in the layout of vLLM's kernels": _is_in_cache_daemon(),
        "VLLM_BATCH_INVARIANT is set, and our kernels are not batch-invariant": envs.VLLM_BATCH_INVARIANT,
        "VLLM_MARLIN_INPUT_DTYPE asks for Marlin": envs.VLLM_MARLIN_INPUT_DTYPE,
        "weights are offloaded to the host": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
        "Flint's own decode kernels read the weights in vLLM's layout": model_type == "flint",
    })  # fmt: skip
    if (padded := maybe_roundup_layer_hidden_size(moe.hidden_dim, moe.in_dtype, parallel)) != moe.hidden_dim:
        raise Unsupported(f"{parallel.all2all_backend} pads its hidden size from {moe.hidden_dim} to {padded}")


def _is_in_cache_daemon() -> bool:
    """The daemon's config does not tell it from an engine's, and it runs as a script or in a spawned process."""
    modules = (frame.f_globals.get("__spec__") for frame, _ in traceback.walk_stack(None))
    return any(getattr(module, "name", None) == _CACHE_DAEMON for module in modules)


def engine_layer(layer: Any) -> EngineLayer:
    """Return the `EngineLayer` for a `RoutedExperts`, or raise `Unsupported` if we lack its activation."""
    moe = layer.moe_config
    activation, interleaved = activation_of(moe)
    return EngineLayer(
        hidden_size=moe.hidden_dim,
        intermediate_size=moe.intermediate_size_per_partition,
        num_local_experts=moe.num_local_experts,
        num_physical_experts=moe.num_experts,
        top_k=moe.experts_per_token + layer.expert_map_manager.num_fused_shared_experts,
        dtype=moe.in_dtype,
        params_dtype=layer.params_dtype,
        activation=activation,
        interleaved=interleaved,
        has_bias=moe.has_bias,
        device=moe.device,
    )
