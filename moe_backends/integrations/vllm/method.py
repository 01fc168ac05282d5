"""The quantization method of a layer that the plugin takes. It runs on the layer's parameters, with no second copy."""

import dataclasses
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel

from moe_backends.integrations.engine import StoredFormat
from moe_backends.integrations.vllm.experts import BackendExperts, quant_config_of
from moe_backends.runtime.runner import Runner, runner_for

# vLLM's parameter prefix for each of our matrices.
_PREFIXES = {"gate_up": "w13", "down": "w2"}


class BackendMethod(FusedMoEMethodBase):
    """Runs a layer's routed experts on one of our backends.

    `stock` is the method that vLLM would have used. It still creates the parameters, so checkpoints load as usual.
    """

    moe_kernel: FusedMoEKernel | None

    def __init__(self, stock: FusedMoEMethodBase, stored: StoredFormat, runner: Runner) -> None:
        super().__init__(stock.moe)
        self._stock, self._stored, self._runner = stock, stored, runner
        self._weight_names = [f"{prefix}_{stored.parameters['']}" for prefix in _PREFIXES.values()]

    def create_weights(self, layer: Any, *sizes: Any, **options: Any) -> None:
        self._stock.create_weights(layer, *sizes, **options)

    def process_weights_after_loading(self, layer: Any) -> None:
        """Repack the loaded parameters into the canonical layout, and build the kernel on the first call.

        To reload weights, vLLM calls this on temporary parameters and then copies them into the original ones. The
        kernel references the originals, so it is not rebuilt.
        """
        for prefix in _PREFIXES.values():
            self._repack(layer, prefix)
        if self._stored.biases == "if loaded":
            for name in {"w13_bias", "w2_bias"} - layer._loaded_expert_biases:
                getattr(layer, name).data.zero_()
        if self.moe_kernel is None:
            self._build_kernel(layer)

    def get_fused_moe_quant_config(self, layer: Any) -> FusedMoEQuantConfig | None:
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
        gate_up, down = (getattr(layer, name) for name in self._weight_names)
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
        )

    def _repack(self, layer: Any, prefix: str) -> None:
        stored = self._stored
        names = {suffix: f"{prefix}_{stored.parameters[suffix]}" for suffix in stored.repack}
        if any(getattr(layer, name).dtype in (torch.uint8, torch.int8) for name in names.values()):
            return  # already repacked, since vLLM loads quantized integers as int32 words
        for suffix, name in names.items():
            parameter = getattr(layer, name)
            try:
                parameter.data = stored.repack[suffix](parameter.data)
            except ValueError as error:
                raise ValueError(f"{layer.layer_name}.{name} {error}") from error

    def _build_kernel(self, layer: Any) -> None:
        runner, spec = self._runner, self._runner.spec
        if self._stored.biases == "if loaded" and not (layer._loaded_expert_biases or self.moe.has_bias):
            spec = dataclasses.replace(spec, bias=False)
            runner = runner_for(runner.backend, spec, None, runner.device)
        parameters = {**self._stored.parameters, "_bias": "bias"}
        tensors = {
            matrix + suffix: getattr(layer, f"{prefix}_{name}")
            for matrix, prefix in _PREFIXES.items()
            for suffix, name in parameters.items()
            if matrix + suffix in spec.tensors
        }
        self.moe_quant_config = quant_config_of(spec, tensors)
        experts = BackendExperts(self.moe, self.moe_quant_config, runner)
        experts.check_weights(tensors["gate_up"], tensors["down"])
        prepare_finalize = maybe_make_prepare_finalize(self.moe, self.moe_quant_config, allow_new_interface=True)
        self.moe_kernel = FusedMoEKernel(prepare_finalize, experts)
