"""Tokens to rows sorted by slot, and the weighted sum back. Both are told the local count alone."""

import math

import torch
import torch.nn.functional as F

from moe_backends.routes import SKIP, LocalRoutes
from moe_backends.specs import ExpertsSpec
from moe_backends_ascend.chips import Npu
from moe_backends_ascend.rounding import Rounding

# Modes of `npu_moe_finalize_routing` that read the index token by token, as the sort writes it.
_EVERY_ROW, _DROPPING = 2, 3


class Sorted:
    """One call's routes in the order of their slots.

    Attributes:
        rows: A row for each route. Those past the sum of `counts` are undefined, and may hold NaN.
        counts: int64 [slots].
    """

    def __init__(self, spec: ExpertsSpec, npu: Npu, rounding: Rounding, x: torch.Tensor, routes: LocalRoutes) -> None:
        self._spec, self._npu, slots = spec, npu, spec.num_local_experts
        # A stray id goes to slot 0 with a weight of NaN, since an operator given it could read anywhere.
        self._is_skipped, is_live = routes.ids == SKIP, (routes.ids >= 0) & (routes.ids < slots)
        self._weights = routes.weights.where(is_live, math.nan).masked_fill(self._is_skipped, 0)
        ids = routes.ids.where(is_live | self._is_skipped if npu.chip.skips else is_live, 0).int()
        values, self._index, counts, scales = npu.ops.npu_moe_init_routing_v2(
            x, ids, active_num=ids.numel(), expert_num=slots, active_expert_range=[0, slots],
            expert_tokens_num_flag=True, expert_tokens_num_type=1, quant_mode=rounding.sort_mode,
        )  # fmt: skip
        self.rows = rounding.from_sort(values, scales)
        # The 310P gives running totals.
        self.counts = counts if npu.chip.skips else (counts - F.pad(counts[:-1], (1, 0))).long()

    def input_weights(self) -> torch.Tensor | None:
        """float32 [R, 1], if the weights apply to the experts' inputs."""
        return self._by_row(self._weights) if self._spec.weight_on_input else None

    def combine(self, rows: torch.Tensor, addend: torch.Tensor | None) -> torch.Tensor:
        """[R, H] to [T, H]. The operator mixes few types, so rows are widened sooner than anything is narrowed."""
        (ops, chip), weights, dtype = self._npu, self._weights, rows.dtype
        if self._spec.weight_on_input:
            weights = weights * 0 + 1  # NaN stays
        if not chip.skips:
            rows = rows.masked_fill(self._by_row(self._is_skipped), 0).float()
            total = ops.npu_moe_finalize_routing(rows, None, None, None, weights, self._index, None, _EVERY_ROW)
            return (total if addend is None else total + addend).to(dtype)
        if (addend is not None and addend.dtype != dtype) or (dtype == torch.float16 and not chip.mixes_types):
            rows, addend = rows.float(), None if addend is None else addend.float()
        # Only the dropping mode may be given an index of -1, for which it reads no row. It wants three dimensions.
        rows = rows.unflatten(0, (weights.shape[1], -1))
        return ops.npu_moe_finalize_routing(rows, addend, None, None, weights, self._index, None, _DROPPING).to(dtype)

    def _by_row(self, values: torch.Tensor) -> torch.Tensor:
        """[T, K] to [R, 1]. What has no row goes to a spare one."""
        count = values.numel()
        places = self._index.long().where(self._index >= 0, count)
        return values.new_zeros(count + 1).scatter_(0, places, values.flatten())[:count, None]
