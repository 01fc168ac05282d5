"""The specification: what a layer computes, written for reading. It shares no code with any backend.

T tokens, H hidden size, I expert width, E logical experts, K top-k. `weights` are named and shaped as the
keywords of `MoELayer.load_weights`.
"""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F

from moe_backends.config import Activation, MoEConfig
from moe_backends.routes import LogicalRoutes


def forward(
    config: MoEConfig,
    weights: Mapping[str, torch.Tensor],
    x: torch.Tensor,
    *,
    router_logits: torch.Tensor | None = None,
    routes: LogicalRoutes | None = None,
    dtype: torch.dtype = torch.float64,
) -> torch.Tensor:
    """The layer's output for x [T, H], computed in `dtype` with no rounding on the way."""

    def get(name: str, expert: int | slice = slice(None)) -> torch.Tensor:
        return weights[name][expert].to(x.device, dtype)

    def linear(rows: torch.Tensor, name: str, expert: int | slice = slice(None)) -> torch.Tensor:
        bias = get(f"{name}_bias", expert) if f"{name}_bias" in weights else None
        return F.linear(rows, get(name, expert), bias)

    x, activation = x.to(dtype), Activation.of(config.activation)
    if routes is None:
        logits = linear(x, "router") if router_logits is None else router_logits.to(dtype)
        routes = route(config, logits, get("selection_bias") if config.router.selection_bias else None)

    y = torch.zeros_like(x)
    for expert in routes.ids[routes.ids >= 0].unique().tolist():
        tokens, picks = torch.where(routes.ids == expert)
        weight = routes.weights[tokens, picks, None].to(dtype)
        before, after = (weight, 1) if config.router.weight_on_input else (1, weight)
        rows = x[tokens] * before
        if expert < config.num_logical_experts:  # the others are zero experts
            rows = linear(activate(activation, linear(rows, "gate_up", expert)), "down", expert)
        y = y.index_add(0, tokens, rows * after)

    if config.shared_intermediate_size:
        shared = linear(activate(activation, linear(x, "shared_gate_up")), "shared_down")
        if config.shared_expert_gate:
            shared = shared * linear(x, "shared_expert_gate").sigmoid()
        y = y + shared
    return y


def route(config: MoEConfig, logits: torch.Tensor, selection_bias: torch.Tensor | None = None) -> LogicalRoutes:
    """Each token's K experts, best first, with ties going to the lowest id.

    A logit of -inf scores 0. A row with a NaN, a +inf or nothing but -inf has no meaning: it gets the ids of
    a row of zeros, and NaN weights.
    """
    rule = config.router
    bad = (logits.isnan() | logits.isposinf()).any(1, True) | logits.isneginf().all(1, True)
    logits = torch.where(bad, 0, logits)

    def score(values: torch.Tensor) -> torch.Tensor:
        if rule.scoring == "softmax":
            return values.softmax(1)
        return values.sigmoid() if rule.scoring == "sigmoid" else F.softplus(values).sqrt()

    merit = logits if rule.chooses_on_logits else score(logits)
    if selection_bias is not None:
        merit = merit + selection_bias
    chosen = [_choose(config, token, row) for token, row in enumerate(merit.tolist())]
    ids = torch.tensor(chosen, dtype=torch.int64, device=logits.device).reshape(-1, config.top_k)

    weights = score(logits.gather(1, ids)) if rule.score_after_top_k else score(logits).gather(1, ids)
    if rule.renormalize:
        weights = weights / (weights.sum(1, True) + 1e-20)
    return LogicalRoutes(ids, torch.where(bad, math.nan, weights * rule.scale))


def _choose(config: MoEConfig, token: int, merit: list[float]) -> list[int]:
    rule, top_k = config.router, config.top_k
    if rule.force_balanced:
        return [(token * top_k + pick) % config.num_logical_experts for pick in range(top_k)]
    size, counted = len(merit) // rule.num_groups, 2 if rule.group_score == "top2" else 1
    groups = [range(start, start + size) for start in range(0, len(merit), size)]
    groups.sort(key=lambda group: -sum(sorted(merit[expert] for expert in group)[-counted:]))
    eligible = [expert for group in groups[: rule.top_groups] for expert in group]
    return sorted(eligible, key=lambda expert: (-merit[expert], expert))[:top_k]


def activate(activation: Activation, projected: torch.Tensor) -> torch.Tensor:
    """[rows, 2I] with the gate first, or [rows, I] if there is no gate, to [rows, I]."""
    if activation.name == "relu2":
        return projected.relu().square()
    gate, up = projected.chunk(2, -1)
    limit = activation.limit or math.inf
    up = up.clamp(-limit, limit)
    match activation.name:
        case "silu" | "swiglu_clamp_input":
            return F.silu(gate.clamp(max=limit)) * up
        case "swiglu_clamp_output":
            return F.silu(gate).clamp(max=limit) * up
        case "swiglu_oai":
            gate = gate.clamp(max=limit)
            return gate * (gate * (activation.alpha or 1)).sigmoid() * (up + 1)
        case "gelu":
            return F.gelu(gate) * up
        case "gelu_tanh":
            return F.gelu(gate, approximate="tanh") * up
    raise NotImplementedError(activation.name)


def relative_error(got: torch.Tensor, want: torch.Tensor) -> float:
    """The L2 distance over the L2 norm of `want`. Unlike an absolute tolerance, an all-zero output fails it."""
    got, want = got.detach().cpu().double(), want.detach().cpu().double()
    if got.shape != want.shape:
        raise ValueError(f"cannot compare shape {list(got.shape)} with {list(want.shape)}")
    return float((got - want).norm() / want.norm().clamp(min=1e-300))
