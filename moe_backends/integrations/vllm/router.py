"""Routing inside our kernels, so that a decode step of the routed experts is two launches."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from vllm import envs
from vllm.forward_context import get_forward_context

from moe_backends.backend import Batch, Routing, Weights
from moe_backends.config import MoEConfig, RouterConfig
from moe_backends.integrations.engine import Unsupported, refuse_any
from moe_backends.runtime.runner import Runner, runner_for
from moe_backends.runtime.warmup import warm_up_fused
from moe_backends.specs import RouterSpec, router_spec

# vLLM's routers, and whether each drops the routes of a CUDA graph's padding rows.
_SKIPS_PADDING = {"FusedTopKRouter": True, "FusedTopKBiasRouter": True, "GroupedTopKRouter": False, "CPURouter": False}
_NEVER_PADDED = 2  # vLLM captures graphs for one and for two tokens
_TRIAL_TOKENS = 64


class FusedStep:
    """One layer's router and routed experts as one call of a backend. Building it raises `Unsupported` if it cannot be.

    Args:
        router: vLLM's router. Its scale is 1 if the `MoERunner` scales the output instead, so none is applied twice.
        runner: The runner of the experts alone.
    """

    def __init__(self, router: Any, runner: Runner, weights: Callable[[], Weights]) -> None:
        self._router, self._weights, spec = router, weights, _spec_of(router, runner)
        self._runner = runner_for(runner.backend, runner.spec, spec, runner.device)
        if not self._runner.can_fuse:
            raise Unsupported(f"backend {runner.backend.name} has no fused kernel for its rule")
        self._columns, self._skips_padding = spec.num_columns, _SKIPS_PADDING[type(router).__name__]
        self._check_against_vllm()

    def warm_up(self, max_tokens: int) -> None:
        warm_up_fused(self._runner, self._weights(), max_tokens, self._bias(), {torch.float32, self._runner.spec.dtype})

    def serves(self, router: Any, logits: torch.Tensor) -> bool:
        """Return whether this call should be fused. If not, vLLM routes it.

        It does so while it records the routes, and for a batch that may be padded: its top-k kernel drops the routes
        of padding rows, which would otherwise read experts that no real token needs.
        """
        # The tables are made during vLLM's first run, which is never captured. Sleep mode would discard them if they
        # were made while the weights load.
        _tables(self._columns, logits.device)
        if router is not self._router or router.capture_fn is not None or router._routing_replay_out is not None:
            return False
        may_skip = self._skips_padding and logits.shape[0] > _NEVER_PADDED and envs.VLLM_MOE_SKIP_PADDING
        return logits.shape[1:] == (self._columns,) and not (may_skip and get_forward_context().is_padding is not None)

    def __call__(self, x: torch.Tensor, logits: torch.Tensor, expert_map: torch.Tensor | None) -> torch.Tensor:
        spec, (slots, load) = self._runner.spec, _tables(self._columns, logits.device)
        if (x.dtype, x.shape) != (spec.dtype, (len(logits), spec.hidden_size)):
            raise ValueError(
                f"these experts were built for {spec.dtype} {[len(logits), spec.hidden_size]}, "
                f"not {x.dtype} {list(x.shape)}"
            )
        routing = Routing(logits, self._bias(), slots if expert_map is None else expert_map, load)
        return self._runner.route_and_run(self._weights(), Batch(x), routing, None)

    def _bias(self) -> torch.Tensor | None:
        bias = getattr(self._router, "e_score_correction_bias", None)
        return None if bias is None else bias.float()

    def _check_against_vllm(self) -> None:
        """Route random logits both ways. vLLM's routers choose among many kernels, which differ in what they honor."""
        device, spec = self._runner.device, self._runner.spec
        # vLLM makes the model's dtype the default while it loads, and 16-bit logits would have ties.
        shape, generator = (_TRIAL_TOKENS, self._columns), torch.Generator().manual_seed(0)
        logits = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)
        x = torch.zeros(_TRIAL_TOKENS, spec.hidden_size, dtype=spec.dtype, device=device)
        try:
            weights, ids = self._router._compute_routing(x, logits.clone(), None)
        except Exception as error:
            raise Unsupported(f"vLLM's router cannot be tried on sample logits ({error!r})") from error
        routes = self._runner.route(logits, self._bias())
        ours = torch.zeros_like(logits).scatter_(1, routes.ids, routes.weights)
        theirs = torch.zeros_like(logits).scatter_(1, ids.long(), weights.float())
        if (~ours.isclose(theirs, 1e-3, 1e-6).all(1)).sum() > 1:  # one token may have a near tie
            raise Unsupported("vLLM's router gives other routes than its settings describe")


def _spec_of(router: Any, runner: Runner) -> RouterSpec:
    kind, spec = type(router), runner.spec
    if kind.__name__ not in _SKIPS_PADDING or not kind.__module__.startswith("vllm.model_executor.layers."):
        raise Unsupported(f"its router is {kind.__name__}")
    settings = vars(router)
    refuse_any({
        "EPLB maps and counts its routes": router.eplb_state is not None,
        "its router appends the shared experts": settings.get("num_fused_shared_experts") or router.top_k != spec.top_k,
        "it has a routing function of its own": settings.get("custom_routing_function"),
        "its routes depend on token ids": settings.get("_hash_indices_table") is not None or router.bias_vl is not None,
    })  # fmt: skip
    has_bias = settings.get("e_score_correction_bias") is not None
    is_grouped = settings.get("use_grouped_topk", "num_expert_group" in settings) and router.num_expert_group > 1
    try:
        rule = RouterConfig(
            {"sqrtsoftplus": "sqrt_softplus"}.get(router.scoring_func, router.scoring_func),
            router.renormalize,
            settings.get("routed_scaling_factor", 1.0),
            router.num_expert_group if is_grouped else 1,
            router.topk_group if is_grouped else 1,
            has_bias,
            group_score="top2" if has_bias else "max",
        )
        return router_spec(MoEConfig(1, 1, router.global_num_experts, router.top_k, router=rule))
    except (TypeError, ValueError) as error:
        raise Unsupported(f"we lack its rule: {error}") from error


@functools.cache
def _tables(columns: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the expert map of a rank that has every expert, and load counters that nothing reads."""
    slots = torch.arange(columns, dtype=torch.int32, device=device)
    return slots, torch.zeros_like(slots, dtype=torch.int64)
