"""Routing with `npu_moe_gating_top_k`. The operator is given only the logical expert count."""

import math

import torch

from moe_backends.routes import LogicalRoutes
from moe_backends.specs import RouterSpec
from moe_backends_ascend.chips import Npu

_MAX_COLUMNS = 2048  # with each group padded to a multiple of 32


def gating_supports(spec: RouterSpec) -> bool:
    """Return whether the operator can compute this rule, given that the chip declares the rule's features.

    The operator always renormalizes a sigmoid. It also ranks by score, and a sigmoid makes large logits tie.
    """
    rule, size = spec.rule, spec.num_columns // spec.rule.num_groups
    fits = size > 2 and -(-size // 32) * 32 * rule.num_groups <= _MAX_COLUMNS
    return fits and (rule.scoring == "softmax" or (rule.renormalize and not rule.chooses_on_logits))


class GatingRouter:
    """Implements `backend.TopK`."""

    def __init__(self, spec: RouterSpec, npu: Npu) -> None:
        self._spec, self._gate = spec, npu.ops.npu_moe_gating_top_k

    def __call__(self, logits: torch.Tensor, bias: torch.Tensor | None) -> LogicalRoutes:
        rule, logits = self._spec.rule, logits.float()
        # For a row with NaN, +inf or only -inf, the operator does not even guarantee ids that are in range.
        is_valid = (logits < math.inf).all(1, keepdim=True) & (logits > -math.inf).any(1, keepdim=True)
        weights, ids, _ = self._gate(
            logits.where(is_valid, 0), self._spec.top_k, bias=bias,
            k_group=rule.top_groups, group_count=rule.num_groups, group_select_mode=int(rule.group_score == "top2"),
            norm_type=int(rule.scoring == "sigmoid"), eps=1e-20,
        )  # fmt: skip
        if rule.renormalize and rule.scoring == "softmax":
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        if rule.scale != 1:
            weights = weights * rule.scale
        return LogicalRoutes(ids.long(), weights.where(is_valid, math.nan))
