"""A stock transformers MoE block that starts from router logits, as the layer in `bench` does."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F

from moe_backends.config import MoEConfig

# transformers' "auto" picks one of these. Its other implementations download their kernels.
IMPLEMENTATIONS = "grouped_mm", "batched_mm", "eager"
_ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu_pytorch_tanh"}


def why_unavailable(config: MoEConfig) -> str | None:
    """Return the reason that no `StockBlock` can be built for `config`, or None if one can."""
    features = {
        "this activation": any(each.name not in _ACTIVATIONS for each in config.activations),
        "expert biases": config.expert_bias,
        "zero experts": config.num_zero_experts,
        "latent experts": config.latent_size,
        "this router": config.router.scoring == "sqrt_softplus" or config.router.weight_on_input,
    }
    if missing := [name for name, is_used in features.items() if is_used]:
        return f"bench builds no stock block with {' or '.join(missing)}"
    try:
        from transformers.models.qwen2_moe.modeling_qwen2_moe import Qwen2MoeExperts  # noqa: F401
    except ImportError:
        return "it needs transformers: pip install 'transformers>=5.17'"
    return None


class StockBlock:
    """transformers' experts and shared expert modules, which use `weights` without copying them.

    The modules are Qwen2-MoE's, whose code most families repeat. transformers' routers cannot be given logits, so
    `_route` runs the operations that follow their linear layer.
    """

    def __init__(self, config: MoEConfig, weights: Mapping[str, torch.Tensor], implementation: str) -> None:
        from transformers.models.qwen2_moe.modeling_qwen2_moe import Qwen2MoeConfig, Qwen2MoeExperts, Qwen2MoeMLP

        self._config, self._weights = config, weights
        routed, shared = (
            Qwen2MoeConfig(
                hidden_size=config.hidden_size, moe_intermediate_size=config.intermediate_size,
                num_experts=config.num_logical_experts, hidden_act=_ACTIVATIONS[activation.name],
                experts_implementation=implementation,
            )
            for activation in config.activations
        )  # fmt: skip
        width = config.shared_intermediate_size
        with torch.device("meta"):
            self._experts = Qwen2MoeExperts(routed)
            self._shared = Qwen2MoeMLP(shared, width) if width else None
        _assign(self._experts, {"gate_up_proj": weights["gate_up"], "down_proj": weights["down"]})
        if self._shared is not None:
            (gate, up), down = weights["shared_gate_up"].chunk(2), weights["shared_down"]
            _assign(self._shared, {"gate_proj.weight": gate, "up_proj.weight": up, "down_proj.weight": down})

    def __call__(self, x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        ids, scores = self._route(logits)
        output = self._experts(x, ids, scores.to(x.dtype))
        if self._shared is None:
            return output
        shared = self._shared(x)
        if self._config.shared_expert_gate:
            shared = F.linear(x, self._weights["shared_expert_gate"]).sigmoid() * shared
        return output + shared

    def _route(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        router, top_k = self._config.router, self._config.top_k

        def score(values: torch.Tensor) -> torch.Tensor:
            return values.softmax(-1) if router.scoring == "softmax" else values.sigmoid()

        scores = logits if router.score_after_top_k else score(logits)
        ranking = scores + self._weights["selection_bias"] if router.selection_bias else scores
        if router.num_groups > 1:
            groups = ranking.unflatten(1, (router.num_groups, -1))
            group_scores = groups.topk(2 if router.group_score == "top2" else 1).values.sum(-1)
            best = group_scores.topk(router.top_groups).indices
            is_excluded = torch.ones_like(group_scores, dtype=torch.bool).scatter_(1, best, False)
            ranking = groups.masked_fill(is_excluded[..., None], -torch.inf).flatten(1)
        chosen, ids = ranking.topk(top_k)
        if router.selection_bias:
            chosen = scores.gather(1, ids)
        if router.score_after_top_k:
            chosen = score(chosen)
        if router.renormalize:
            chosen = chosen / chosen.sum(-1, keepdim=True)
        return ids, chosen if router.scale == 1 else chosen * router.scale


def _assign(module: Any, tensors: Mapping[str, torch.Tensor]) -> None:
    module.requires_grad_(False).load_state_dict(tensors, assign=True)
