"""Sorting tokens by slot, and the weighted combine afterwards. Both are given only the local expert count."""

import math

import torch
import torch.nn.functional as F

from moe_backends.routes import SKIP, LocalRoutes
from moe_backends.specs import ExpertsSpec
from moe_backends_ascend.act_quant import ActQuant, GemmInput
from moe_backends_ascend.chips import Npu

# Modes of `npu_moe_finalize_routing` that read the index token by token, as the sort writes it.
_EVERY_ROW, _DROPPING = 2, 3


class SortedRoutes:
    """One call's routes, sorted by slot.

    Attributes:
        rows: A row for each route. Rows beyond the sum of `counts` are undefined, and may contain NaN.
        counts: int64 [slots].
    """

    def __init__(
        self, spec: ExpertsSpec, npu: Npu, act_quant: ActQuant | None, x: torch.Tensor, routes: LocalRoutes
    ) -> None:
        self._spec, self._npu, slots = spec, npu, spec.num_local_experts
        # An invalid id goes to slot 0 with a NaN weight, because it could make an operator read out of bounds.
        self._is_skipped, is_valid = routes.ids == SKIP, (routes.ids >= 0) & (routes.ids < slots)
        self._weights = routes.weights.where(is_valid, math.nan).masked_fill(self._is_skipped, 0)
        ids, sort_experts = routes.ids.where(is_valid, 0).int(), slots
        if npu.chip.skips_routes:
            # The sort filters ids only if its range leaves out an expert, and otherwise puts -1 ahead of slot 0. So
            # skipped routes go to one more expert, outside the range. It gets no count, so the GEMMs never see it.
            ids, sort_experts = ids.masked_fill(self._is_skipped, slots), slots + 1
        values, self._index, counts, scales = npu.ops.npu_moe_init_routing_v2(
            x, ids, active_num=ids.numel(), expert_num=sort_experts, active_expert_range=[0, slots],
            expert_tokens_num_flag=True, expert_tokens_num_type=1,
            quant_mode=act_quant.sort_mode if act_quant else -1,
        )  # fmt: skip
        self.rows = act_quant.from_sort(values, scales) if act_quant else GemmInput(values)
        # The 310P returns cumulative counts.
        self.counts = counts if npu.chip.skips_routes else (counts - F.pad(counts[:-1], (1, 0))).long()

    def input_weights(self) -> torch.Tensor | None:
        """Return each row's routing weight as float32 [R, 1] if it applies to the experts' input, or else None."""
        return self.by_row(self._weights) if self._spec.weight_on_input else None

    def combine(self, rows: torch.Tensor, addend: torch.Tensor | None) -> torch.Tensor:
        """Return the weighted sum [T, H] of rows [R, H].

        The operator supports few mixes of dtypes. For the others the rows are upcast, so that nothing loses precision.
        """
        (ops, chip), weights, dtype = self._npu, self._weights, self._spec.dtype
        if self._spec.weight_on_input:
            weights = weights * 0 + 1  # ones, except that NaN is kept
        if not chip.skips_routes:
            rows = rows.masked_fill(self.by_row(self._is_skipped), 0).float()
            total = ops.npu_moe_finalize_routing(rows, None, None, None, weights, self._index, None, _EVERY_ROW)
            return (total if addend is None else total + addend).to(dtype)
        if (addend is not None and addend.dtype != rows.dtype) or (dtype == torch.float16 and not chip.mixes_dtypes):
            rows, addend = rows.float(), None if addend is None else addend.float()
        # Only the dropping mode accepts an index of -1, for which it reads no row. It needs 3-D rows.
        rows = rows.unflatten(0, (weights.shape[1], -1))
        return ops.npu_moe_finalize_routing(rows, addend, None, None, weights, self._index, None, _DROPPING).to(dtype)

    def by_row(self, values: torch.Tensor) -> torch.Tensor:
        """Reorder values from [T, K] to [R, 1]. Skipped routes are written to a spare row, which is dropped."""
        count = values.numel()
        places = self._index.long().where(self._index >= 0, count)
        return values.new_zeros(count + 1).scatter_(0, places, values.flatten())[:count, None]
