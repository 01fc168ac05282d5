"""Runs a backend's experts behind vLLM's modular kernel interface."""

import dataclasses
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.config import (
    FusedMoEConfig,
    FusedMoEQuantConfig,
    fp8_w8a8_moe_quant_config,
    int4_w4a16_moe_quant_config,
)
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP
from vllm.model_executor.layers.quantization.utils import quant_utils as keys

from moe_backends.backend import Batch, Weights
from moe_backends.integrations.vllm import ENABLE_VARIABLE, activations
from moe_backends.integrations.vllm.support import has_standard_dispatch
from moe_backends.routes import SKIP, LocalRoutes
from moe_backends.runtime.runner import Runner, runner_for
from moe_backends.specs import ExpertsSpec

# The `FusedMoEQuantConfig` field for each of our scales, zero points and biases.
_FIELDS = {
    "gate_up_scale": "w1_scale", "gate_up_zero": "w1_zp", "gate_up_bias": "w1_bias",
    "down_scale": "w2_scale", "down_zero": "w2_zp", "down_bias": "w2_bias",
}  # fmt: skip
_INT4_KEYS = keys.kInt4Static, keys.kInt4Static32, keys.kInt4StaticAsym, keys.kInt4Static32Asym
_SCHEMES = [(None, None), (keys.kFp8Static128BlockSym, keys.kFp8Dynamic128Sym), *((key, None) for key in _INT4_KEYS)]


def quant_config_of(spec: ExpertsSpec, tensors: Weights) -> FusedMoEQuantConfig:
    """Return vLLM's quant config for `spec`. It references the scales, zero points and biases in `tensors`."""
    fields = {field: tensors[name] for name, field in _FIELDS.items() if name in spec.tensors}
    if spec.quantization is None:
        return FusedMoEQuantConfig.make(**fields)
    if spec.quantization.name == "fp8-block":
        return fp8_w8a8_moe_quant_config(**fields, block_shape=[128, 128])
    return int4_w4a16_moe_quant_config(**fields, block_shape=[0, spec.quantization.group_size])


def _local_ids(ids: torch.Tensor, expert_map: torch.Tensor) -> torch.Tensor:
    """Return local ids for global ones. An id outside the map, such as a padding row's -1, becomes `SKIP`."""
    clamped = ids.clamp(0, len(expert_map) - 1)
    return expert_map[clamped].masked_fill_(clamped != ids, SKIP)


class BackendExperts(modular_kernel.FusedMoEExpertsModular):
    """Computes each token's weighted sum of experts. Weights are in the canonical layout, viewed as any dtype."""

    def __init__(self, moe_config: FusedMoEConfig, quant_config: FusedMoEQuantConfig, runner: Runner) -> None:
        super().__init__(moe_config, quant_config)
        self.runner = runner
        self._runners = {runner.spec.top_k: runner}
        self._scales_and_biases = {
            name: getattr(quant_config, field) for name, field in _FIELDS.items() if name in runner.spec.tensors
        }

    def check_weights(self, w1: torch.Tensor, w2: torch.Tensor) -> None:
        """Raise if a tensor's shape or dtype differs from the spec.

        The kernels do not check, and a model's own loader may have reshaped a parameter.
        """
        spec = self.runner.spec
        for name, tensor in self._weights(w1, w2).items():
            shape, dtype = (spec.num_local_experts, *spec.tensors[name].shape), spec.tensors[name].dtype
            if (tensor.shape, tensor.dtype) != (shape, dtype):
                raise ValueError(
                    f"moe_backends expects {name} to be {dtype} {list(shape)}, but the model has changed it to "
                    f"{tensor.dtype} {list(tensor.shape)}; run this model without {ENABLE_VARIABLE}=1"
                )

    def apply(
        self,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        w1: torch.Tensor,
        w2: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        activation: Any,
        global_num_experts: int,
        expert_map: torch.Tensor | None,
        a1q_scale: torch.Tensor | None,
        a2_scale: torch.Tensor | None,
        workspace13: torch.Tensor,
        workspace2: torch.Tensor,
        expert_tokens_meta: Any,
        apply_router_weight_on_input: bool,
    ) -> None:
        spec = self.runner.spec
        built = self.moe_config.activation, spec.dtype, spec.hidden_size
        if (called := (activation, hidden_states.dtype, hidden_states.shape[1])) != built:
            raise ValueError(f"these experts were built for the activation, dtype and width {built}, not {called}")
        ids = topk_ids if expert_map is None else _local_ids(topk_ids, expert_map)
        weights = topk_weights.float()
        if apply_router_weight_on_input:  # vLLM has already multiplied the tokens by the routing weights
            weights = torch.ones_like(weights)
        runner = self._runner_for(ids.shape[1])
        output.copy_(runner.run(self._weights(w1, w2), Batch(hidden_states), LocalRoutes(ids, weights)))

    def _weights(self, w1: torch.Tensor, w2: torch.Tensor) -> Weights:
        if self.runner.spec.quantization is not None:
            w1, w2 = w1.view(torch.uint8), w2.view(torch.uint8)
        return {"gate_up": w1, "down": w2, **self._scales_and_biases}

    def _runner_for(self, top_k: int) -> Runner:
        """Return a runner for `top_k` routes per token. A model's custom router may differ from the layer's top-k."""
        if top_k not in self._runners:
            first = self.runner
            spec = dataclasses.replace(first.spec, top_k=top_k)
            self._runners[top_k] = runner_for(first.backend, spec, None, first.device)
        return self._runners[top_k]

    def workspace_shapes(self, M: int, N: int, K: int, *others: Any, **named: Any) -> tuple[tuple[int, ...], ...]:
        """Return empty workspaces and the output's shape. A backend gets its scratch memory from torch's allocator."""
        return (0,), (0,), (M, K)

    def finalize_weight_and_reduce_impl(self) -> TopKWeightAndReduceNoOP:
        return TopKWeightAndReduceNoOP()

    @property
    def expects_unquantized_inputs(self) -> bool:
        return True

    @staticmethod
    def activation_format() -> Any:
        return modular_kernel.FusedMoEActivationFormat.Standard

    @staticmethod
    def _supports_current_device() -> bool:
        return True

    @staticmethod
    def _supports_no_act_and_mul() -> bool:
        return True

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        return (weight_key, activation_key) in _SCHEMES

    @staticmethod
    def _supports_activation(activation: Any) -> bool:
        return activation.value in activations.NAMES

    @staticmethod
    def _supports_parallel_config(moe_parallel_config: Any) -> bool:
        return has_standard_dispatch(moe_parallel_config) and not moe_parallel_config.enable_eplb
