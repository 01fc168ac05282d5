"""Routing in plain PyTorch. It is differentiable and needs no host sync."""

import math

import torch
import torch.nn.functional as F

from moe_backends.base.modes import is_free_to_read, without_autocast
from moe_backends.chunks import in_row_chunks
from moe_backends.routes import LogicalRoutes
from moe_backends.specs import RouterSpec


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """Return the router's logits for x [T, H], computed in float32."""
    weight, bias = weight.float(), None if bias is None else bias.float()
    with without_autocast(x.device):
        return in_row_chunks(lambda rows: F.linear(rows.float(), weight, bias), x)


def route(
    spec: RouterSpec, logits: torch.Tensor, bias: torch.Tensor | None, ids: torch.Tensor | None = None
) -> LogicalRoutes:
    """Return each token's top-k ids and weights. If `ids` is given, only compute the weights for those."""
    rule, logits = spec.rule, logits.float()
    is_invalid = None
    if not (is_free_to_read(logits) and math.isfinite(logits.detach().sum())):
        is_invalid = ~logits.amax(1, keepdim=True).isfinite()
        logits = logits.masked_fill(is_invalid, 0)
    if ids is None:
        ids = _round_robin(spec, logits) if rule.force_balanced else _choose(spec, logits.detach(), bias)
    # If the best logit is among the chosen, a renormalized softmax equals a softmax over only the chosen logits.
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
    return LogicalRoutes(ids, weights if is_invalid is None else weights.masked_fill(is_invalid, math.nan))


def _score(scoring: str, logits: torch.Tensor) -> torch.Tensor:
    if scoring == "softmax":
        return logits.softmax(1)
    if scoring == "sigmoid":
        return logits.sigmoid()
    softplus = F.softplus(logits)
    is_zero = softplus == 0  # the gradient of sqrt is infinite there
    return softplus.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)


def _choose(spec: RouterSpec, logits: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    rule = spec.rule
    ranking = logits if rule.chooses_on_logits else _score(rule.scoring, logits)
    if bias is not None:
        ranking = ranking + bias
    if rule.num_groups > 1:
        groups = ranking.unflatten(1, (rule.num_groups, -1))
        group_ranking = groups.amax(2) if rule.group_score == "max" else groups.topk(2).values.sum(2)
        rejected = torch.ones_like(group_ranking, dtype=torch.bool)
        rejected = rejected.scatter(1, _stable_top_k(group_ranking, rule.top_groups), False)
        ranking = groups.masked_fill(rejected[:, :, None], -math.inf).flatten(1)
    return _stable_top_k(ranking, spec.top_k)


def _stable_top_k(ranking: torch.Tensor, count: int) -> torch.Tensor:
    # torch.topk breaks ties differently on each device, whereas a stable sort gives them to the lowest id.
    return ranking.argsort(dim=1, descending=True, stable=True)[:, :count].contiguous()


def _round_robin(spec: RouterSpec, logits: torch.Tensor) -> torch.Tensor:
    indices = torch.arange(logits.shape[0] * spec.top_k, device=logits.device)
    return indices.view(-1, spec.top_k) % spec.num_logical_experts
