"""The router's logits and top-k."""

import ctypes
import functools
from typing import Any

import torch

from moe_backends.portable import router as portable_router
from moe_backends.routes import LogicalRoutes
from moe_backends.specs import RouterSpec
from moe_backends_cpu import interface
from moe_backends_cpu.interface import FLOATS, TYPES
from moe_backends_cpu.library import Library
from moe_backends_cpu.weights import UnreadableError, address_of, describe_linear, view_of

_describe_linear = functools.lru_cache(maxsize=1024)(describe_linear)


class CpuRouter:
    """Implements `backend.TopK` and `backend.LinearTopK`."""

    def __init__(self, spec: RouterSpec, library: Library) -> None:
        self.spec, self._library, rule = spec, library, spec.rule
        self._description = interface.Router(
            spec.num_columns, spec.num_logical_experts, spec.top_k, interface.SCORINGS.index(rule.scoring),
            rule.num_groups, rule.top_groups, rule.group_score == "top2", rule.chooses_on_logits,
            rule.score_after_top_k, rule.renormalize, rule.force_balanced, rule.scale,
        )  # fmt: skip

    def __call__(self, logits: torch.Tensor, bias: torch.Tensor | None) -> LogicalRoutes:
        shape = logits.shape[0], self.spec.top_k
        ids, weights = logits.new_empty(shape, dtype=torch.int64), logits.new_empty(shape, dtype=torch.float32)
        try:
            call = interface.Call(shape[0], ids=address_of(ids), ids_type=TYPES["int64"], weights=address_of(weights))
            _kept = self.add_to(call, logits, bias)
        except UnreadableError:
            return portable_router.route(self.spec, logits, bias)
        self._library("run_router", self._description, call)
        return LogicalRoutes(ids, weights)

    def add_to(self, call: Any, logits: torch.Tensor, bias: torch.Tensor | None) -> object:
        """Add the router and its inputs to an `interface.Call`. The result must be kept until that has run."""
        columns = self.spec.num_columns
        logits = (logits if logits.dtype in FLOATS else logits.float()).contiguous()
        if logits.shape != (call.tokens, columns) or (bias is not None and bias.shape != (columns,)):
            raise UnreadableError
        call.router = ctypes.addressof(self._description)
        call.logits, call.logits_type = address_of(logits), FLOATS[logits.dtype]
        if bias is not None:
            call.selection_bias = address_of(bias := bias.float().contiguous())
        return logits, bias

    def linear(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor | None:
        if not (x.dtype in FLOATS and weight.dtype in FLOATS and (bias is None or bias.dtype in FLOATS)):
            return None
        x = x.contiguous()
        try:
            matrix = _describe_linear(view_of(weight), None if bias is None else view_of(bias))
            tokens, depth = x.shape
            logits = x.new_empty((tokens, matrix.width), dtype=torch.float32)
            call = interface.Call(tokens, address_of(x), FLOATS[x.dtype], address_of(logits))
        except UnreadableError:
            return None
        if depth != matrix.depth:
            return None
        self._library("run_linear", matrix, call)
        return logits
