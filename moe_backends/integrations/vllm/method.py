"""The quantization method of a layer that the plugin takes. It runs on the layer's parameters, with no second copy."""

import dataclasses
import functools
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat, FusedMoEKernel
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import MoEPrepareAndFinalizeNoDPEPModular
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from moe_backends.backend import FusableExperts
from moe_backends.integrations.engine import StoredFormat, Unsupported, Verdict, refuse_any
from moe_backends.integrations.engine.weights import PREFIXES, EngineWeights
from moe_backends.integrations.vllm import ENABLE_VARIABLE, report
from moe_backends.integrations.vllm.experts import BackendExperts, BatchedBackendExperts
from moe_backends.integrations.vllm.router import FusedStep
from moe_backends.runtime.runner import Runner, runner_for


class BackendMethod(FusedMoEMethodBase):
    """Runs a layer's routed experts on one of our backends.

    `stock` is the method that vLLM would have used. It still creates the parameters, so checkpoints load as usual.

    Attributes:
        fused: The layer's router and experts as one step, or None if vLLM routes every call.
    """

    moe_kernel: FusedMoEKernel | None
    supports_eplb = True  # vLLM moves the parameters in place, and gives us physical ids

    def __init__(self, stock: FusedMoEMethodBase, stored: StoredFormat, runner: Runner, vllm_config: Any) -> None:
        super().__init__(stock.moe)
        self._stock, self._stored, self._runner = stock, stored, runner
        self._moe_layers = vllm_config.compilation_config.static_forward_context
        self._keeps_tokens, self.moe_quant_config = False, FusedMoEQuantConfig.make()
        self.fused: FusedStep | None = None
        if hasattr(stock, "weight_dtype"):  # gpt-oss's loader reads it
            self.weight_dtype = stock.weight_dtype

    def maybe_roundup_sizes(self, *sizes: Any, **named: Any) -> tuple[int, int]:
        return self._runner.spec.hidden_size, self._runner.spec.intermediate_size

    def uses_weight_scale_2_pattern(self) -> bool:
        return self._stock.uses_weight_scale_2_pattern()

    def create_weights(self, layer: Any, *sizes: Any, **options: Any) -> None:
        self._stock.create_weights(layer, *sizes, **options)

    def process_weights_after_loading(self, layer: Any) -> None:
        """Repack the loaded parameters into the canonical layout. On the first call, also build and compile the kernel.

        To reload weights, vLLM calls this on temporary parameters and then copies them into the original ones.
        """
        if self._stored.biases == "if loaded":
            for name in {"w13_bias", "w2_bias"} - layer._loaded_expert_biases:
                getattr(layer, name).data.zero_()
            if self.moe_kernel is None and not (layer._loaded_expert_biases or self.moe.has_bias):
                spec = dataclasses.replace(self._runner.spec, bias=False)
                self._runner = runner_for(self._runner.backend, spec, None, self._runner.device)
        weights = EngineWeights(self._stored, self._runner.spec)
        for ours, theirs in weights.names.items():
            parameter = getattr(layer, theirs)
            if getattr(parameter, "weight_loader", None) is not _refuse_loading:  # or it was converted before
                parameter.data = weights.convert(ours, parameter.data, layer.layer_name)
                if weights.changes_layout(ours):
                    parameter.weight_loader = _refuse_loading
        weights.check(layer, ENABLE_VARIABLE)
        if self.moe_kernel is None:
            self._build_kernel(layer, weights)

    def get_fused_moe_quant_config(self, layer: Any) -> FusedMoEQuantConfig:
        return self.moe_quant_config

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any,
        shared_experts_input: torch.Tensor | None,
    ) -> torch.Tensor:
        """Return this rank's sum of the routed experts. vLLM's runner adds the shared expert and all-reduces."""
        if self.moe_kernel is None:
            raise RuntimeError(f"{layer.layer_name} was called before process_weights_after_loading")
        if self._keeps_tokens and not layer.apply_router_weight_on_input:  # the modular kernel would only add a copy
            return self.moe_kernel.fused_experts.run(x, topk_weights, topk_ids, layer.expert_map)
        gate_up, down = (getattr(layer, f"{prefix}_{self._stored.parameters['']}") for prefix in PREFIXES.values())
        return self.moe_kernel.apply(
            x,
            gate_up,
            down,
            topk_weights,
            topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            shared_experts=shared_experts,  # an asynchronous exchange runs it while the outputs travel
            shared_experts_input=shared_experts_input,
        )

    def _build_kernel(self, layer: Any, weights: EngineWeights) -> None:
        moe, runner, read = self.moe, self._runner, functools.partial(weights.read, layer)
        exchange = maybe_make_prepare_finalize(
            moe, self.moe_quant_config, layer._expert_routing_tables(), allow_new_interface=True
        )
        experts, senders = BackendExperts(moe, runner, read), exchange.num_dispatchers()
        if exchange.activation_format == FusedMoEActivationFormat.BatchedExperts:
            spec = dataclasses.replace(runner.spec, top_k=1, local_route_fraction=runner.spec.top_k / moe.num_experts)
            experts = BatchedBackendExperts(
                moe, runner_for(runner.backend, spec, None, runner.device), read,
                max_num_tokens=exchange.max_num_tokens_per_rank(), num_dispatchers=senders,
            )  # fmt: skip
        self.moe_kernel = FusedMoEKernel(exchange, experts)
        self._keeps_tokens = type(exchange) is MoEPrepareAndFinalizeNoDPEPModular
        if moe.is_lora_enabled:  # vLLM's LoRA layer calls the kernel with these two attributes, whatever the format
            for matrix, prefix in PREFIXES.items():
                if not hasattr(layer, f"{prefix}_weight"):
                    vars(layer)[f"{prefix}_weight"] = getattr(layer, weights.names[matrix])
        max_tokens = moe.max_num_tokens * senders * moe.pcp_size
        experts.warm_up(max_tokens)
        if isinstance(runner.experts, FusableExperts):
            self._take_router(layer, read, max_tokens)

    def _take_router(self, layer: Any, read: Any, max_tokens: int) -> None:
        owner = self._moe_layers.get(layer.layer_name)
        try:
            refuse_any({
                f"the model has its own runner, {type(owner).__name__}": type(owner) is not MoERunner,
                "its tokens are sent to other ranks": not self._keeps_tokens,
                "its routing weights multiply the experts' input": layer.apply_router_weight_on_input,
                "LoRA is enabled": self.moe.is_lora_enabled,
            })  # fmt: skip
            self.fused = FusedStep(owner.router, self._runner, read)
            self.fused.warm_up(max_tokens)
            verdict = Verdict(True, "it runs inside the experts' kernels")
        except Unsupported as reason:
            verdict = Verdict(False, str(reason))
        report.log_if_new(f"the router of {layer.layer_name}", verdict)


def _refuse_loading(*arguments: Any, **keywords: Any) -> None:
    raise RuntimeError(
        "moe_backends has repacked these quantized experts, so a checkpoint's tensors cannot be written straight into "
        "them; use vLLM's layerwise reloading, which first restores their layout"
    )


class ModelOptBackendMethod(BackendMethod):
    """vLLM's loader tells ModelOpt's scales from others by "ModelOpt" in the name of the method's class."""


def method_for(stock: FusedMoEMethodBase, stored: StoredFormat, runner: Runner, vllm_config: Any) -> BackendMethod:
    kind = ModelOptBackendMethod if "ModelOpt" in type(stock).__name__ else BackendMethod
    return kind(stock, stored, runner, vllm_config)
