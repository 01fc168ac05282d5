"""A call of the experts that a GPU's host callback makes."""

import ctypes
import os
import sys
from typing import Any

import torch

from moe_backends.backend import Weights
from moe_backends_cpu import interface
from moe_backends_cpu.library import Library

_ERRORS = None, "its weights were replaced after the capture; capture the graph again", "the host ran out of memory"


class CpuJob:
    """Implements `backend.HostCall`. `description` points to `weights`, and `call` to `tensors`."""

    def __init__(
        self, library: Library, description: Any, weights: Weights, call: Any, tensors: list[torch.Tensor]
    ) -> None:
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        threads = max(1, min(torch.get_num_threads(), cores - 1))  # the thread that launches graphs keeps one busy
        self._job = interface.Job(ctypes.addressof(description), call, threads)
        self._library, self._kept = library, (description, tensors)
        self._weights = [tensor.detach() for tensor in weights.values()]
        self.function, self.argument = library.run_job, ctypes.addressof(self._job)

    def cancel(self) -> None:
        self._library.cancel_job(ctypes.byref(self._job))
        self._weights.clear()

    def take_error(self) -> str | None:
        if error := int(self._job.error):
            self._job.error = 0
        return _ERRORS[error]
