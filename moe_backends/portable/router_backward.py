"""The gradients of `router.linear` and `router.route` in closed form, for backends that have kernels for those."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from moe_backends.base.modes import without_autocast
from moe_backends.specs import RouterSpec


def linear(
    x: torch.Tensor, weight: torch.Tensor, grad: torch.Tensor, wanted: Sequence[bool]
) -> tuple[torch.Tensor | None, ...]:
    """Return the gradients of x, the weight and the bias. No choice depends on them, so they have x's precision."""
    rounded = grad.to(x.dtype)
    with without_autocast(x.device):
        return (
            rounded @ weight.to(x.dtype) if wanted[0] else None,
            rounded.T @ x if wanted[1] else None,
            grad.sum(0) if len(wanted) > 2 and wanted[2] else None,
        )


def needs_logits(spec: RouterSpec) -> bool:
    """Return whether `route` reads the logits. A softmax over the chosen experts needs only its own result."""
    return not (spec.rule.scoring == "softmax" and _is_normalized(spec))


def route(
    spec: RouterSpec, grad: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, logits: torch.Tensor | None
) -> torch.Tensor:
    """Return the float32 gradient of the logits, from that of the routing weights [T, K]."""
    rule, is_valid = spec.rule, weights == weights
    # The gradient of each chosen score's logarithm. Normalized scores are a softmax over those logarithms.
    if not _is_normalized(spec):
        by_log = grad * weights
    elif rule.scale == 1:
        by_log = torch._softmax_backward_data(grad, weights, 1, torch.float32)
    else:
        by_log = torch._softmax_backward_data(grad * rule.scale, weights / rule.scale, 1, torch.float32)
    if logits is not None and rule.scoring != "softmax":
        by_log = by_log * _log_slope(rule.scoring, logits.gather(1, ids).float())
    result = grad.new_zeros((grad.shape[0], spec.num_columns)).scatter_(1, ids, by_log.where(is_valid, 0))
    if logits is not None and rule.scoring == "softmax":
        result = result - (logits.float().softmax(1) * by_log.sum(1, keepdim=True)).where(is_valid[:, :1], 0)
    return result


def _is_normalized(spec: RouterSpec) -> bool:
    return spec.rule.renormalize or (spec.rule.scoring == "softmax" and spec.rule.score_after_top_k)


def _log_slope(scoring: str, logits: torch.Tensor) -> torch.Tensor:
    """Return the derivative of a score's logarithm."""
    if scoring == "sigmoid":
        return (-logits).sigmoid()
    logits = logits.clamp(min=-30)  # below this the ratio is 1, and far below it is 0 / 0
    return logits.sigmoid() / (2 * F.softplus(logits))
