"""Runs a backend's experts behind vLLM's modular kernel interface, in both layouts that an exchange can deliver."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)

from moe_backends.backend import Batch, Weights
from moe_backends.integrations.engine import with_top_k
from moe_backends.integrations.vllm import activations
from moe_backends.integrations.vllm.lora import Adapters
from moe_backends.integrations.vllm.support import has_known_dispatch
from moe_backends.routes import SKIP, LocalRoutes
from moe_backends.runtime.runner import Runner
from moe_backends.runtime.warmup import warm_up_experts


def _local_ids(ids: torch.Tensor, expert_map: torch.Tensor) -> torch.Tensor:
    """Return local ids for global ones. An id outside the map, such as a padding row's -1, becomes `SKIP`."""
    clamped = ids.clamp(0, len(expert_map) - 1)
    return expert_map[clamped].masked_fill_(clamped != ids, SKIP)


class BackendExperts(LoRAExpertsMixin, modular_kernel.FusedMoEExpertsModular):
    """Computes each token's weighted sum of experts, for tokens [T, H].

    Our kernels quantize their own inputs, so vLLM is told that the experts are not quantized. `weights` returns all of
    the layer's tensors, and the two that vLLM passes to `apply` are not used.
    """

    def __init__(
        self, moe_config: FusedMoEConfig, runner: Runner, weights: Callable[[], Weights], **batched: int | None
    ) -> None:
        super().__init__(moe_config, FusedMoEQuantConfig.make(), **batched)
        self.runner, self._weights = runner, weights
        self._adapters: Adapters | None = None

    def warm_up(self, max_tokens: int) -> None:
        warm_up_experts(self.runner, self._weights(), max_tokens)

    def set_lora_context(self, context: Any) -> None:
        self._adapters = adapters = Adapters(context, self.runner)
        warm_up_experts(adapters.runner, {**self._weights(), **adapters.tensors}, self.moe_config.max_num_tokens)

    def run(
        self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, expert_map: torch.Tensor | None
    ) -> torch.Tensor:
        """Return the output as a new tensor. `ids` are global if there is an `expert_map`."""
        runner, tensors, batch = self.runner, self._weights(), Batch(x)
        if (called := (x.dtype, x.shape[1])) != (built := (runner.spec.dtype, runner.spec.hidden_size)):
            raise ValueError(f"these experts were built for the dtype and width {built}, not {called}")
        if (adapters := self._adapters) is not None:
            runner, tensors = adapters.runner, {**tensors, **adapters.tensors}
            batch = Batch(x, None, adapters.ids(len(x)))
        routes = LocalRoutes(ids if expert_map is None else _local_ids(ids, expert_map), weights.float())
        return with_top_k(runner, ids.shape[1]).run(tensors, batch, routes)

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
        if activation != self.moe_config.activation:
            raise ValueError(f"these experts were built for {self.moe_config.activation}, not {activation}")
        if hidden_states.dim() == 3:
            counts = expert_tokens_meta.expert_num_tokens
            output.copy_(self._run_batched(hidden_states, counts))
        else:  # with `apply_router_weight_on_input`, vLLM has already multiplied the tokens by the routing weights
            weights = torch.ones_like(topk_weights) if apply_router_weight_on_input else topk_weights
            output.copy_(self.run(hidden_states, weights, topk_ids, expert_map))

    def _run_batched(self, x: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        """Return each row's output for x [E, M, H], in which expert e has the first `counts[e]` rows."""
        experts, rows = (torch.arange(size, dtype=torch.int32, device=x.device) for size in x.shape[:2])
        ids = experts[:, None].where(rows < counts[: len(x), None], SKIP).view(-1, 1)
        return self.run(x.flatten(0, 1), torch.ones_like(ids, dtype=torch.float32), ids, None).view(x.shape)

    def workspace_shapes(self, M: int, N: int, K: int, *others: Any, **named: Any) -> tuple[tuple[int, ...], ...]:
        """Return empty workspaces and the output's shape. A backend gets its scratch memory from torch's allocator."""
        return (0,), (0,), (M, K)

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    @property
    def expects_unquantized_inputs(self) -> bool:
        return False  # they stay unquantized under our quant config, and the batched exchanges refuse True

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
        return True  # `formats.py` decides

    @staticmethod
    def _supports_activation(activation: Any) -> bool:
        return activation.value in activations.NAMES

    @staticmethod
    def _supports_parallel_config(moe_parallel_config: Any) -> bool:
        return has_known_dispatch(moe_parallel_config)


class BatchedBackendExperts(BackendExperts):
    """Computes each row's output, for the [E, M, H] of DeepEP's low-latency exchange, which weights and sums them."""

    def warm_up(self, max_tokens: int) -> None:
        """The buffer has only one size, so vLLM's first run compiles all that is needed."""

    def workspace_shapes(self, M: int, N: int, K: int, *others: Any, **named: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (self.runner.spec.num_local_experts, M, K)

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceDelegate()

    @staticmethod
    def activation_format() -> Any:
        return modular_kernel.FusedMoEActivationFormat.BatchedExperts
