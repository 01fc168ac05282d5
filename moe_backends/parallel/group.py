"""The collectives that a layer uses, on rows of any dtype."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from moe_backends.base.devices import resolve_device
from moe_backends.parallel.recovery import check_in_step, report_failed_collective

Pending = Callable[[], torch.Tensor]
"""Waits for a collective and returns its result. With NCCL the device's stream waits, and the host does not."""

_MAX_16_BIT_RANKS = 8  # an all-reduce may round after each term, so larger groups reduce in float32


class Group:
    """A process group. None stands for a group of this rank alone."""

    def __init__(self, process_group: dist.ProcessGroup | None) -> None:
        self.process_group = process_group
        self.size, self.rank = (1, 0) if process_group is None else (process_group.size(), process_group.rank())

    @property
    def goes_through_host(self) -> bool:
        return self.process_group is not None and dist.get_backend(self.process_group) == "gloo"

    @property
    def members(self) -> frozenset[int]:
        """The global ranks of a process group."""
        assert self.process_group is not None
        return frozenset(dist.get_process_group_ranks(self.process_group))

    def overlaps(self, members: frozenset[int]) -> bool:
        """Whether another rank than this one is both here and in `members`, which has this rank."""
        return self.size > 1 and len(self.members & members) > 1

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the sum over the ranks. This may overwrite `tensor`."""
        assert self.process_group is not None
        check_in_step([self.process_group])
        try:
            total = tensor.float() if tensor.is_floating_point() and self.size > _MAX_16_BIT_RANKS else tensor
            dist.all_reduce(total, group=self.process_group)
            return total.to(tensor.dtype)
        except BaseException:
            report_failed_collective([self.process_group])
            raise

    def all_gather(self, rows: torch.Tensor, counts: Sequence[int]) -> Pending:
        """Start gathering every rank's rows, in rank order. Rank r has `counts[r]` of them."""
        if min(counts) != max(counts):
            return self.all_to_all(rows.repeat(self.size, 1), [len(rows)] * self.size, counts)
        out = rows.new_empty((sum(counts), rows.shape[1]))
        collective = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # before torch renamed it
        return self._pending(out, collective(out, rows.contiguous(), self.process_group, async_op=True))

    def all_to_all(self, rows: torch.Tensor, sent: Sequence[int], received: Sequence[int]) -> Pending:
        """Start sending rank r the next `sent[r]` rows, and receiving `received[r]` rows from it."""
        if self.process_group is None:
            return lambda: rows
        out = rows.new_empty((sum(received), *rows.shape[1:]))
        target, source = (tensor.flatten().view(torch.uint8) for tensor in (out, rows.contiguous()))
        width = rows.shape[1:].numel() * rows.itemsize
        received, sent = ([count * width for count in counts] for counts in (received, sent))
        work = dist.all_to_all_single(target, source, received, sent, self.process_group, async_op=True)
        return self._pending(out, work)

    def all_gather_counts(self, count: int, device: torch.device) -> list[int]:
        return self.all_gather(torch.tensor([[count]], device=device), [1] * self.size)().flatten().tolist()

    def all_gather_json(self, value: object, device: torch.device) -> list[Any]:
        """Return each rank's `value`, with no use of pickle. `device` is used if the group has no CPU backend."""
        if self.process_group is None or self.size == 1:
            return [value]
        check_in_step([self.process_group])
        kinds = [pair.split(":")[0] for pair in dist.get_backend_config(self.process_group).split(",")]
        if "cpu" in kinds or device.type not in kinds:
            device = resolve_device("cpu" if "cpu" in kinds else kinds[0])
        text = json.dumps(value).encode()
        longest = max(self.all_gather_counts(len(text), device))
        row = torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8).to(device)
        return [json.loads(each.tobytes()) for each in self.all_gather(row[None], [1] * self.size)().cpu().numpy()]

    def _pending(self, out: torch.Tensor, work: Any) -> Pending:
        def wait() -> torch.Tensor:
            try:
                work.wait()
            except RuntimeError:
                report_failed_collective([self.process_group])
                raise
            return out

        return wait
