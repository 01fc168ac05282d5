"""router.py: softmax routing, with or without renormalization."""

import torch

from moe_backends.routes import LogicalRoutes
from moe_backends.specs import RouterSpec


class SoftmaxTopK:
    def __init__(self, spec: RouterSpec) -> None:
        self.spec = spec

    def __call__(self, logits: torch.Tensor, bias: torch.Tensor | None) -> LogicalRoutes:
        logits = logits.float()
        is_valid = logits.amax(1, keepdim=True).isfinite()
        logits = logits.where(is_valid, 0)
        ids = logits.argsort(dim=1, descending=True, stable=True)[:, : self.spec.top_k].contiguous()
        weights = logits.softmax(1).gather(1, ids)
        if self.spec.rule.renormalize:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return LogicalRoutes(ids, weights.where(is_valid, torch.nan))
