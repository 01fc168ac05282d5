"""A layer's output before its final all-reduce."""

import torch
import torch.distributed as dist

from moe_backends.parallel.gradients import sum_terms_of_ranks
from moe_backends.parallel.group import Group
from moe_backends.parallel.recovery import check_in_step, report_failed_collective


class Partial:
    """This rank's term of a layer's output. It is not a tensor and can be used only once, so it is summed once."""

    def __init__(self, term: torch.Tensor, groups: tuple[dist.ProcessGroup, ...]) -> None:
        self._term: torch.Tensor | None = term
        self._groups = groups

    def finish(self) -> torch.Tensor:
        """All-reduce the term over each group that needs it, and return the layer's output."""
        total, groups = self.take()
        if not groups:
            return total
        check_in_step(groups)
        try:
            if total.requires_grad:
                return sum_terms_of_ranks(total, [Group(group) for group in groups])
            for group in groups:
                total = Group(group).all_reduce(total)
        except BaseException:
            report_failed_collective(groups)  # including those whose all-reduce this rank has now skipped
            raise
        return total

    def take(self) -> tuple[torch.Tensor, tuple[dist.ProcessGroup, ...]]:
        """Return the term and the groups over which the caller must all-reduce it.

        There are no groups after a reduce-scatter or an all-to-all, because those have already summed the output.
        In training, the caller's all-reduce must pass the gradient through unchanged.
        """
        term, self._term = self._term, None
        if term is None:
            raise RuntimeError(
                "this partial output was already used; call finish() or take() once, and keep the result"
            )
        return term, self._groups
