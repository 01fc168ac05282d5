"""The accelerator's copies of the resident experts."""

from collections.abc import Collection, Sequence

import torch

from moe_backends.backend import Weights
from moe_backends.offload.subsets import copy_slots, id_table, subset_shape


class Residents:
    """A cache of some slots of the host's tensors. Every write is in place, so captured graphs follow it.

    A tensor's version counter shows whether it was written since it was copied.

    Attributes:
        slots: The local slot that each place holds.
        copies: The tensors on the accelerator, with a row for each place.
        table: int32 [2, local slots + 2]. It maps local ids to places, and then to the ids that are left for the host.
    """

    def __init__(self, slots: Sequence[int], total: int, device: torch.device) -> None:
        self.copies: dict[str, torch.Tensor] = {}
        self.table = torch.empty((2, total + 2), dtype=torch.int32, device=device)
        self._total = total
        self._seen: dict[str, tuple[torch.Tensor, int]] = {}  # a tensor is kept so that no other gets its address
        self._assign(slots)

    @property
    def others(self) -> list[int]:
        return sorted(set(range(self._total)) - set(self.slots))

    def stale(self, host: Weights) -> dict[str, torch.Tensor]:
        """Return the tensors of `host` that were replaced or written since they were copied."""
        return {name: tensor for name, tensor in host.items() if not self._is_current(name, tensor)}

    def copy(self, host: Weights, written: Collection[int] | None = None) -> None:
        """Bring the copies of these tensors up to date. `written` promises that no other slots have changed."""
        for name, tensor in host.items():
            shape, old = subset_shape(name, tensor, len(self.slots)), self.copies.get(name)
            if old is None or (old.shape, old.dtype) != (tuple(shape), tensor.dtype):
                self.copies[name] = self.table.new_empty(shape, dtype=tensor.dtype)
        if not self._seen:
            self._assign(self.slots)
        pairs = [pair for pair in enumerate(self.slots) if written is None or pair[1] in written]
        copy_slots(host, self.copies, pairs)
        self._seen |= {name: (tensor.detach(), tensor._version) for name, tensor in host.items()}

    def swap(self, host: Weights, wanted: Sequence[int]) -> None:
        """Make the slots `wanted` resident. Those that already are keep their places. An error changes nothing.

        All are copied, since a collective or a write through `.data` changes a tensor but not its version.
        """
        old, incoming = self.slots, iter(sorted(set(wanted) - set(self.slots)))
        try:
            self._fill(host, [slot if slot in wanted else next(incoming) for slot in old])
        except BaseException:
            self._fill(host, old)
            raise

    def _fill(self, host: Weights, slots: Sequence[int]) -> None:
        self._seen = {}  # if this is interrupted twice, the next call copies everything
        self.slots = tuple(slots)
        self.copy(host)

    def _assign(self, slots: Sequence[int]) -> None:
        self.slots = tuple(slots)
        rows = [id_table(pairs, self._total) for pairs in (enumerate(slots), ((slot, slot) for slot in self.others))]
        self.table.copy_(torch.tensor(rows, device="cpu"))

    def _is_current(self, name: str, tensor: torch.Tensor) -> bool:
        seen = self._seen.get(name)
        if seen is None or seen[0].data_ptr() != tensor.data_ptr() or tensor.is_inference():
            return False
        return seen[1] == tensor._version
