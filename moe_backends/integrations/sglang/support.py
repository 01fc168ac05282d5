"""Checks that the plugin supports an SGLang deployment, and describes SGLang's layer in engine-neutral terms."""

from typing import Any

from sglang.srt import runtime_context as settings
from sglang.srt import utils
from sglang.srt.layers.moe.utils import get_moe_a2a_backend, get_moe_runner_backend

from moe_backends.config import Activation
from moe_backends.integrations.engine import EngineLayer, Unsupported, refuse_any

_RUNNERS = ("auto", "triton", "marlin")  # the others change the weights' layout, the ids, or who applies the scale
_ACTIVATIONS = {("silu", True), ("gelu", True), ("gelu_tanh", True), ("relu2", False)}  # and whether each has a gate
# These loaders copy tensors that were processed already, and process the parameters before that or not at all.
_PROCESSED_LOAD_FORMATS = {"ipc_cache", "presharded", "remote", "remote_instance", "sharded_state"}
_ACTIVATION_OPTIONS = ("gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", "swiglu_limit")


def experts_apply_routed_scale() -> bool:
    """Return whether the experts must apply `routed_scaling_factor`. On a CPU, SGLang's models do it afterwards."""
    return utils.is_cuda()


def max_tokens() -> int:
    """Return the most tokens that the scheduler puts in one batch, over all data-parallel attention ranks."""
    schedule, given = settings.get_schedule(), settings.get_server_args()
    chunk, ranks = schedule.chunked_prefill_size or 0, getattr(given, "attn_dp_size", None) or given.dp_size
    return (chunk if chunk > 0 else schedule.max_prefill_tokens) * ranks


def check_deployment(layer: Any) -> None:
    """Raise `Unsupported`, listing every reason, if a setting of SGLang's rules out this `FusedMoE` layer."""
    config, all_to_all = layer.moe_runner_config, get_moe_a2a_backend().value
    lora, execution = settings.get_lora(), settings.get_exec()
    runners = {get_moe_runner_backend().value, _own_runner(layer)} - set(_RUNNERS)
    loaders = {settings.get_model().load_format, settings.get_spec().speculative_draft_load_format}
    processed = " and ".join(sorted(loaders & _PROCESSED_LOAD_FORMATS))
    refuse_any({
        f"the model has its own class of experts, {type(layer).__name__}": type(layer).__name__ != "FusedMoE",
        "it is neither on an NVIDIA GPU nor on a CPU": not (utils.is_cuda() or _device(layer).type == "cpu"),
        f"its MoE runner is {', '.join(sorted(runners))}": runners,
        f"the all-to-all backend is {all_to_all}": all_to_all != "none",
        "its router applies the routed scale": layer.should_fuse_routed_scaling_factor_in_topk,
        "the model sums its experts' outputs by itself": config.no_combine or getattr(config, "no_combine_rows", False),
        "its routing weights multiply the experts' input": config.apply_router_weight_on_input,
        "it does not state its top-k": layer.top_k is None,
        "LoRA is enabled": lora.enable_lora or lora.lora_paths,
        "inference must be deterministic, and our kernels are not batch-invariant": (
            execution.deterministic.enable_deterministic_inference
        ),
        "weights are offloaded": execution.offload.cpu_offload_gb > 0 or execution.offload.offload_group_size > 0,
        "the weight cache keeps weights in SGLang's layout": settings.get_model().weight_cache_mode != "off",
        f"the load format {processed} gives weights in the layout of SGLang's kernels": processed,
        "weights are fetched from other ranks (DWDP)": settings.get_parallel().dwdp_size > 1,
        "elastic expert parallelism is enabled": execution.moe.elastic_ep_backend,
    })  # fmt: skip


def _own_runner(layer: Any) -> str:
    """Return the name of the runner that SGLang chose for this layer. Each kind of method keeps it somewhere else."""
    scheme = getattr(layer, "scheme", None)
    owners = layer.quant_method, scheme, getattr(scheme, "kernel", None)
    runners = [runner for owner in owners if (runner := getattr(owner, "runner", None)) is not None]
    return runners[0].runner_backend.value if runners else "auto"


def _device(layer: Any) -> Any:
    return next(layer.parameters()).device


def engine_layer(layer: Any) -> EngineLayer:
    """Return the `EngineLayer` for a `FusedMoE`, or raise `Unsupported` if we lack its activation."""
    config = layer.moe_runner_config
    # SGLang's runners give these options different meanings.
    options = [f"{name}={value}" for name in _ACTIVATION_OPTIONS if (value := getattr(config, name, None)) is not None]
    if options or (config.activation, config.is_gated) not in _ACTIVATIONS:
        described = ", ".join([config.activation, *["without a gate"] * (not config.is_gated), *options])
        raise Unsupported(f"the plugin lacks its activation: {described}")
    return EngineLayer(
        hidden_size=config.hidden_size,
        intermediate_size=layer.intermediate_size_per_partition,
        num_local_experts=layer.num_local_experts,
        num_physical_experts=layer.num_experts,
        top_k=layer.top_k,
        dtype=config.params_dtype,
        params_dtype=config.params_dtype,
        activation=Activation(config.activation),
        interleaved=False,
        has_bias=any(name.endswith("_bias") for name, _ in layer.named_parameters(recurse=False)),
        device=_device(layer),
    )
