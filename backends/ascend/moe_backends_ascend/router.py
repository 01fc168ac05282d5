"""Routing on the gating operator. It is told the logical count alone."""

import math

import torch

from moe_backends.routes import LogicalRoutes
from moe_backends.specs import RouterSpec
from moe_backends_ascend.chips import Npu

_MOST_COLUMNS = 2048  # with each group padded to a multiple of 32


def is_expressible(spec: RouterSpec) -> bool:
    """For a rule whose features the chip declares.

    The operator always renormalizes a sigmoid. It also chooses by scores, and a sigmoid makes large logits tie.
    """
    rule, size = spec.rule, spec.num_columns // spec.rule.num_groups
    fits = size > 2 and -(-size // 32) * 32 * rule.num_groups <= _MOST_COLUMNS
    return fits and (rule.scoring == "softmax" or (rule.renormalize and not rule.chooses_on_logits))


class GatingRouter:
    """Implements `backend.TopK`."""

    def __init__(self, spec: RouterSpec, npu: Npu) -> None:
        self._spec, self._gate = spec, npu.ops.npu_moe_gating_top_k

    def __call__(self, logits: torch.Tensor, bias: torch.Tensor | None) -> LogicalRoutes:
        rule, logits = self._spec.rule, logits.float()
        # The operator promises nothing for a row with no meaning, not even ids in range.
        is_good = (logits < math.inf).all(1, keepdim=True) & (logits > -math.inf).any(1, keepdim=True)
        weights, ids, _ = self._gate(
            logits.where(is_good, 0), self._spec.top_k, bias=bias, k_group=rule.top_groups, group_count=rule.num_groups,
            group_select_mode=int(rule.group_score == "top2"), norm_type=int(rule.scoring == "sigmoid"), eps=1e-20,
        )  # fmt: skip
        if rule.renormalize and rule.scoring == "softmax":
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        if rule.scale != 1:
            weights = weights * rule.scale
        return LogicalRoutes(ids.long(), weights.where(is_good, math.nan))
