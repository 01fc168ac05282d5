"""The two steps of vLLM's MoE layer that the plugin wraps: choosing the quantization method, and calling it."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExpertsOrder

from moe_backends.base.patching import Method
from moe_backends.integrations.engine import Unsupported, Verdict, runner_for_layer
from moe_backends.integrations.vllm import report
from moe_backends.integrations.vllm.formats import format_of
from moe_backends.integrations.vllm.lora import check_lora
from moe_backends.integrations.vllm.method import BackendMethod, method_for
from moe_backends.integrations.vllm.missing_kernel import method_without_kernel
from moe_backends.integrations.vllm.support import check_deployment, engine_layer

# Other subclasses store or compute something else. That of gpt-oss differs only in how it reads a checkpoint.
_CLASSES = {
    ("vllm.model_executor.layers.fused_moe.routed_experts", "RoutedExperts"),
    ("vllm.model_executor.models.gpt_oss", "GptOssRoutedExperts"),
}


def verdict_on(layer: Any) -> Verdict:
    own_class = Verdict(False, f"the model has its own class of experts, {type(layer).__name__}")
    return getattr(layer, "moe_backends_verdict", own_class)


def get_quant_method(choose: Method, layer: Any, prefix: str, quant_config: Any, moe_config: Any) -> Any:
    """Return a `BackendMethod` if the plugin supports this `RoutedExperts`, and otherwise vLLM's own method.

    The format is read from the method that vLLM chooses, so a checkpoint's skipped layers and overrides apply.
    """
    if (type(layer).__module__, type(layer).__name__) not in _CLASSES:
        return choose(layer, prefix, quant_config, moe_config)
    method, vllm_config = None, get_current_vllm_config()
    try:
        check_deployment(layer, vllm_config)
        try:
            method = stock = choose(layer, prefix, quant_config, moe_config)
        except (NotImplementedError, ValueError) as error:
            stock = method_without_kernel(layer, error)
        stored, described = format_of(stock), engine_layer(layer)
        runner = runner_for_layer(described, stored)
        if moe_config.is_lora_enabled:
            check_lora(vllm_config, moe_config, described, runner)
        method = method_for(stock, stored, runner, vllm_config)
        verdict = Verdict.taking(stored, runner)
    except Unsupported as reason:
        verdict = Verdict(False, str(reason))
    layer.moe_backends_verdict = verdict
    report.log_if_new(prefix, verdict)
    # If vLLM has no kernel either, this raises the error that vLLM raises without the plugin.
    return method or choose(layer, prefix, quant_config, moe_config)


def apply_quant_method(
    apply: Method,
    moe: Any,
    hidden_states: torch.Tensor,
    router_logits: torch.Tensor,
    shared_experts_input: torch.Tensor | None,
    input_ids: torch.Tensor | None = None,
    shared_experts_overlapping: bool = False,
) -> Any:
    """Return the outputs of a `MoERunner`'s shared and routed experts, routing in our kernels where that is possible.

    The runner still starts the shared expert on its second stream, scales and adds the two outputs, and all-reduces.
    """
    method = moe.routed_experts.quant_method
    fused = method.fused if isinstance(method, BackendMethod) else None
    if fused is None or not fused.serves(moe.router, router_logits):
        return apply(moe, hidden_states, router_logits, shared_experts_input, input_ids, shared_experts_overlapping)
    moe._maybe_apply_shared_experts(shared_experts_input, SharedExpertsOrder.NO_OVERLAP)
    routed, shared = fused(hidden_states, router_logits, moe.routed_experts.expert_map), moe.shared_experts
    if shared_experts_overlapping:
        shared.wait()
    return None if shared is None else shared.output, routed
