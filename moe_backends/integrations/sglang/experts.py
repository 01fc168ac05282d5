"""The routed experts of one of SGLang's layers, on one of our backends and on the layer's own parameters."""

import functools
from typing import Any

import torch
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from torch import nn

from moe_backends.backend import Batch
from moe_backends.base.patching import Method
from moe_backends.integrations.engine import StoredFormat, with_top_k
from moe_backends.integrations.engine.weights import EngineWeights
from moe_backends.integrations.sglang import ENABLE_VARIABLE, support
from moe_backends.routes import LocalRoutes
from moe_backends.runtime.runner import Runner
from moe_backends.runtime.warmup import warm_up_experts


class BackendExperts:
    """Its two public methods stand in for those of the layer's quantization method."""

    def __init__(self, layer: Any, stored: StoredFormat, runner: Runner) -> None:
        self._runner, self._weights = runner, EngineWeights(stored, runner.spec)
        self._applies_scale = support.experts_apply_routed_scale()
        # For each repacked parameter: our name for it, and the shape and dtype in which SGLang loads one expert.
        self._repacked: dict[str, tuple[str, torch.Size, torch.dtype]] = {}
        layer._weight_loader_impl = functools.partial(self._load, layer._weight_loader_impl, layer)

    def process_weights(self, layer: Any) -> None:
        """Convert the parameters to the canonical layout and compile the kernels. SGLang repeats it after an update."""
        for ours, theirs in self._weights.names.items():
            if theirs not in self._repacked:
                parameter = getattr(layer, theirs)
                loaded = ours, parameter.shape[1:], parameter.dtype
                parameter.data = self._weights.convert(ours, parameter.data, f"layer {layer.layer_id}")
                if self._weights.changes_layout(ours):
                    self._repacked[theirs] = loaded
        self._weights.check(layer, ENABLE_VARIABLE)
        warm_up_experts(self._runner, self._weights.read(layer), support.max_tokens())

    def apply(self, layer: Any, dispatch_output: Any) -> StandardCombineInput:
        """Return this rank's sum of the routed experts. SGLang's dispatcher has already made the ids local."""
        x, routes, spec = dispatch_output.hidden_states, dispatch_output.topk_output, self._runner.spec
        if (called := (x.dtype, x.shape[1])) != (built := (spec.dtype, spec.hidden_size)):
            raise ValueError(f"these experts were built for the dtype and width {built}, not {called}")
        ids, weights, scale = (
            routes.topk_ids,
            routes.topk_weights.float(),
            layer.moe_runner_config.routed_scaling_factor,
        )
        if self._applies_scale and scale not in (None, 1):
            weights = weights * scale
        runner = with_top_k(self._runner, ids.shape[1])
        return StandardCombineInput(runner.run(self._weights.read(layer), Batch(x), LocalRoutes(ids, weights)))

    def _load(
        self,
        load: Method,
        layer: Any,
        param: nn.Parameter,
        loaded_weight: torch.Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
    ) -> None:
        """Write one projection of a local expert. For a repacked parameter, it is loaded elsewhere and then converted.

        So an update is in place and whole as soon as it is written, whichever of SGLang's ways of updating sends it.
        """
        name = next((name for name in self._repacked if getattr(layer, name) is param), None)
        if name is None:
            return load(param, loaded_weight, weight_name, shard_id, expert_id)
        ours, shape, dtype = self._repacked[name]
        staged = nn.Parameter(torch.zeros(1, *shape, dtype=dtype, device=param.device), requires_grad=False)
        vars(staged).update(vars(param))  # the attributes that tell the loader how to shard it
        load(staged, loaded_weight, weight_name, shard_id, 0)
        converted = self._weights.convert(ours, staged.data, f"layer {layer.layer_id}")[0]
        parts = 1 if shard_id == "w2" else self._runner.spec.activation.parts
        part = parts - 1 if shard_id == "w3" else 0
        param.data[expert_id].chunk(parts)[part].copy_(converted.chunk(parts)[part])
        return None
