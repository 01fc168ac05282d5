"""Routing in plain PyTorch: differentiable, and with no wait for the device."""

import math

import torch
import torch.nn.functional as F

from moe_backends.base.modes import is_free_to_read
from moe_backends.routes import LogicalRoutes
from moe_backends.specs import RouterSpec


def route(
    spec: RouterSpec, logits: torch.Tensor, bias: torch.Tensor | None, ids: torch.Tensor | None = None
) -> LogicalRoutes:
    """Given `ids`, it only weighs them."""
    rule, logits = spec.rule, logits.float()
    bad = None
    if not (is_free_to_read(logits) and math.isfinite(logits.detach().sum())):
        bad = ~logits.amax(1, keepdim=True).isfinite()
        logits = logits.masked_fill(bad, 0)
    if ids is None:
        ids = _deal(spec, logits) if rule.force_balanced else _choose(spec, logits.detach(), bias)
    # Where the best logit is among the chosen, a renormalised softmax is the softmax over those.
    has_best = rule.chooses_on_logits and not (rule.selection_bias or rule.force_balanced)
    sums_to_one = rule.scoring == "softmax" and rule.renormalize and has_best
    if rule.scoring == "softmax" and not (rule.score_after_top_k or sums_to_one):
        weights = logits.softmax(1).gather(1, ids)
    else:
        weights = _score(rule.scoring, logits.gather(1, ids))
    if rule.renormalize and not sums_to_one:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    if rule.scale != 1:
        weights = weights * rule.scale
    return LogicalRoutes(ids, weights if bad is None else weights.masked_fill(bad, math.nan))


def _score(scoring: str, logits: torch.Tensor) -> torch.Tensor:
    if scoring == "softmax":
        return logits.softmax(1)
    if scoring == "sigmoid":
        return logits.sigmoid()
    softplus = F.softplus(logits)
    vanished = softplus == 0  # where the root has no finite slope
    return softplus.masked_fill(vanished, 1).sqrt().masked_fill(vanished, 0)


def _choose(spec: RouterSpec, logits: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    rule = spec.rule
    merit = logits if rule.chooses_on_logits else _score(rule.scoring, logits)
    if bias is not None:
        merit = merit + bias
    if rule.num_groups > 1:
        groups = merit.unflatten(1, (rule.num_groups, -1))
        group_merit = groups.amax(2) if rule.group_score == "max" else groups.topk(2).values.sum(2)
        rejected = torch.ones_like(group_merit, dtype=torch.bool)
        rejected = rejected.scatter(1, _best(group_merit, rule.top_groups), False)
        merit = groups.masked_fill(rejected[:, :, None], -math.inf).flatten(1)
    return _best(merit, spec.top_k)


def _best(merit: torch.Tensor, count: int) -> torch.Tensor:
    # torch.topk breaks ties in a way of its own on each device; a stable sort gives them to the lowest id.
    return merit.argsort(dim=1, descending=True, stable=True)[:, :count].contiguous()


def _deal(spec: RouterSpec, logits: torch.Tensor) -> torch.Tensor:
    turns = torch.arange(logits.shape[0] * spec.top_k, device=logits.device)
    return turns.view(-1, spec.top_k) % spec.num_logical_experts
