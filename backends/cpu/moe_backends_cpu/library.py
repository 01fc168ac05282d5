"""Loading the compiled kernels, and calling them on torch's threads."""

import contextlib
import ctypes
import functools
import os
import tempfile
import threading
from pathlib import Path
from typing import Any

import torch

from moe_backends.backend import BackendError
from moe_backends.base.kernel_cache import cached_binary
from moe_backends_cpu.compiler import Compiler, find_compiler
from moe_backends_cpu.instruction_sets import InstructionSet, candidates
from moe_backends_cpu.interface import Resources

_MAX_KEPT_BYTES = 2**28


class _Workspace(threading.local):
    """A calling thread's scratch memory. It is kept, since the page faults of a new one would outweigh a short call."""

    memory: torch.Tensor | None = None
    address = size = 0

    def resize(self, size: int) -> None:
        self.memory, self.address, self.size = None, 0, 0
        self.memory = torch.empty(size, dtype=torch.uint8, device="cpu")
        self.address, self.size = self.memory.data_ptr(), size


class Library:
    """The kernels of one instruction set. `description` names that and the compiler."""

    def __init__(self, binary: bytes, description: str) -> None:
        self.description, self._workspace, self._has_threads = description, _Workspace(), True
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "moe_backends_cpu.so")).write_bytes(binary)
            try:
                library = ctypes.CDLL(str(path))
            except OSError as error:
                raise BackendError(f"its kernels cannot be loaded ({error}); set TMPDIR to another folder") from error
        self._functions = {name: library[name] for name in ("run_experts", "run_linear", "run_router")}
        for function in self._functions.values():
            function.restype = ctypes.c_int64
        self.run_job: Any = ctypes.cast(library.run_job, ctypes.c_void_p).value
        self.cancel_job = library.cancel_job
        self._parallel_for = ctypes.cast(ctypes.CDLL(torch._C.__file__).torch_parallel_for, ctypes.c_void_p).value
        os.register_at_fork(after_in_child=self._after_fork)

    def __call__(self, name: str, description: Any, call: Any) -> None:
        """Call an entry point of `source/interface.h` with its first two structures."""
        workspace, threads = self._workspace, torch.get_num_threads() if self._has_threads else 1
        while needed := self._functions[name](
            ctypes.byref(description),
            ctypes.byref(call),
            ctypes.byref(Resources(self._parallel_for, threads, workspace.address, workspace.size)),
        ):
            workspace.resize(needed)
        if workspace.size > _MAX_KEPT_BYTES:
            workspace.resize(0)

    def _after_fork(self) -> None:
        """OpenMP's threads do not survive a fork, and a child that waited for them would hang."""
        self._has_threads &= torch.get_num_threads() == 1


def best_library() -> Library:
    """Return the kernels for the best instruction set that this processor has and the compiler knows."""
    found = _first_library(tuple(candidates()), os.environ.get("CC", ""))
    if isinstance(found, str):
        raise BackendError(found)
    return found


@functools.cache
def _first_library(choices: tuple[InstructionSet, ...], variable: str) -> Library | str:
    """Return the reason for a failure instead of raising it, so that it is cached too."""
    try:
        compiler = find_compiler(variable)
        for instructions in choices[:-1]:
            with contextlib.suppress(BackendError):
                return load_library(compiler, instructions)
        return load_library(compiler, choices[-1])
    except BackendError as error:
        return str(error)


def load_library(compiler: Compiler, instructions: InstructionSet) -> Library:
    binary = cached_binary(compiler.key(instructions), lambda: compiler.compile(instructions))
    return Library(binary, f"{instructions.name} kernels, compiled by {compiler.version}")
