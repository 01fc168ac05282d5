"""The allow-list: from vLLM's description of a layer to a runner, or to the reason that there is none."""

import os
from typing import Any

import torch
from vllm import envs

from moe_backends.backend import CanonicalExperts
from moe_backends.base.devices import resolve_device
from moe_backends.config import DTYPES, MAX_EXPERTS, MAX_TOP_K
from moe_backends.integrations.vllm.activations import activation_of
from moe_backends.integrations.vllm.formats import StoredFormat
from moe_backends.integrations.vllm.verdicts import Declined
from moe_backends.runtime.discovery import VARIABLE, select
from moe_backends.runtime.runner import Runner, runner_for
from moe_backends.specs import ExpertsSpec


def has_plain_exchange(parallel: Any) -> bool:
    """Whether tokens arrive as [T, H] rows with global ids, and nothing but a sum is expected back."""
    is_all_to_all = parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels
    return not (is_all_to_all or parallel.use_passthrough_all2all)


def check_deployment(layer: Any, engine: Any) -> None:
    """`layer` is a `RoutedExperts` and `engine` a `VllmConfig`."""
    moe = layer.moe_config
    parallel, offload = moe.moe_parallel_config, engine.offload_config
    model_type = getattr(getattr(engine.model_config, "hf_text_config", None), "model_type", None)
    obstacles = {
        f"--moe-backend asks for {moe.moe_backend}": moe.moe_backend != "auto",
        "LoRA is enabled": moe.is_lora_enabled,
        "EPLB is enabled": parallel.enable_eplb,
        f"the all-to-all backend is {parallel.all2all_backend}": not has_plain_exchange(parallel),
        "shared experts are fused into the routed ones": layer.expert_map_manager.num_fused_shared_experts,
        "VLLM_BATCH_INVARIANT is set, and our last bits depend on the batch": envs.VLLM_BATCH_INVARIANT,
        "VLLM_MARLIN_INPUT_DTYPE asks for Marlin": envs.VLLM_MARLIN_INPUT_DTYPE,
        "weights are offloaded to the host": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
        "Flint's own decoding kernels read the weights in vLLM's layout": model_type == "flint",
    }
    if reasons := [reason for reason, applies in obstacles.items() if applies]:
        raise Declined("; ".join(reasons))


def runner_of(moe: Any, stored: StoredFormat, weights_dtype: torch.dtype) -> Runner:
    """Raises `BackendError` if the backend that `MOE_BACKEND` names cannot serve: that one never falls back."""
    spec, device = _spec_of(moe, stored, weights_dtype), resolve_device(moe.device)
    backend = select([spec], device, None)
    if backend.device_type is None and device.type != "cpu" and not os.environ.get(VARIABLE, "").strip():
        raise Declined(f"only the slow backend {backend.name} can run it on {device}; {VARIABLE} may ask for that")
    runner = runner_for(backend, spec, None, device)
    if not isinstance(runner.experts, CanonicalExperts):
        raise Declined(f"backend {backend.name} keeps this format in a layout of its own")
    return runner


def _spec_of(moe: Any, stored: StoredFormat, weights_dtype: torch.dtype) -> ExpertsSpec:
    activation, interleaved = activation_of(moe)
    hidden, inner, quantization = moe.hidden_dim, moe.intermediate_size_per_partition, stored.quantization
    experts, top_k = moe.num_local_experts, moe.experts_per_token
    if moe.in_dtype not in DTYPES or moe.in_dtype != weights_dtype:
        raise Declined(f"it has {moe.in_dtype} inputs and {weights_dtype} parameters")
    if not (0 < experts <= MAX_EXPERTS and top_k <= MAX_TOP_K):
        raise Declined(f"it has {experts} local experts and top-{top_k}; the limits are {MAX_EXPERTS} and {MAX_TOP_K}")
    if moe.has_bias and stored.biases == "never":
        raise Declined("it has biases, which vLLM does not load in this format")
    if quantization is not None:
        if interleaved:
            raise Declined("its quantized gate and up rows are interleaved")
        assert isinstance(quantization.group_size, int)
        if hidden % quantization.group_size or inner % quantization.group_size:
            raise Declined(f"this rank's {inner} x {hidden} experts are not whole groups of {quantization.group_size}")
    return ExpertsSpec(
        hidden,
        inner,
        experts,
        top_k,
        moe.in_dtype,
        activation,
        bias=moe.has_bias or stored.biases == "if loaded",
        borrowed=interleaved,
        interleaved=interleaved,
        quantization=quantization,
        local_route_fraction=min(experts / moe.num_experts, 1.0),
    )
