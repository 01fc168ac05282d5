"""A call of the experts that a GPU's host callback makes."""

import ctypes
import os
import sys
from typing import Any

import torch

from moe_backends_cpu import interface

_ERRORS = None, "its weights were replaced after the capture; capture the graph again", "the host ran out of memory"


class CpuJob:
    """Implements `backend.HostCall`. `tensors` are those that `description` and `call` point to."""

    def __init__(self, function: int, description: Any, call: Any, tensors: list[torch.Tensor]) -> None:
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        threads = max(1, min(torch.get_num_threads(), cores - 1))  # the thread that launches graphs keeps one busy
        self._job = interface.Job(ctypes.addressof(description), call, threads)
        self._kept = description, [tensor.detach() for tensor in tensors]
        self.function, self.argument = function, ctypes.addressof(self._job)

    def cancel(self) -> None:
        self._job.is_cancelled = True

    def take_error(self) -> str | None:
        if error := int(self._job.error):
            self._job.error = 0
        return _ERRORS[error]
