"""An output that still owes sums."""

import torch
import torch.distributed as dist

from moe_backends.parallel.group import Group


class Partial:
    """This rank's term of a layer's output. It is no tensor and can be used once, so it is summed exactly once."""

    def __init__(self, term: torch.Tensor, groups: tuple[dist.ProcessGroup, ...]) -> None:
        self._term: torch.Tensor | None = term
        self._groups = groups

    def finish(self) -> torch.Tensor:
        """The output, by one all-reduce for each group that is owed."""
        total, groups = self.take()
        for group in groups:
            total = Group(group).sum(total)
        return total

    def take(self) -> tuple[torch.Tensor, tuple[dist.ProcessGroup, ...]]:
        """The term, and the groups over which the caller must now sum it. There may be none."""
        term, self._term = self._term, None
        if term is None:
            raise RuntimeError(
                "this partial output was already used; call finish() or take() once, and keep the result"
            )
        return term, self._groups
