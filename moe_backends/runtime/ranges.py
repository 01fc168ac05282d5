"""Named ranges for torch's profiler, which `torch.autograd.profiler.emit_nvtx` also passes to Nsight."""

import contextlib

import torch
from torch.autograd import profiler

_UNNAMED = contextlib.nullcontext()


def profiled(step: str) -> contextlib.AbstractContextManager[object]:
    """Return the range `moe_backends.<step>`, or an empty context if no profiler is on: a range costs microseconds."""
    if torch.compiler.is_compiling() or not profiler._is_profiler_enabled:
        return _UNNAMED
    return profiler.record_function(f"moe_backends.{step}")
