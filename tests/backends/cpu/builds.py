"""The CPU backend for each instruction set: run directly, on a model of its instructions, or under an emulator."""

import contextlib
import ctypes
import dataclasses
import os
import platform
import shutil
import struct
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch

from moe_backends_cpu import compiler, interface
from moe_backends_cpu.backend import CpuBackend
from moe_backends_cpu.instruction_sets import INSTRUCTION_SETS
from moe_backends_cpu.library import load_library

HERE = Path(__file__).parent
ENTRIES = "run_experts", "run_linear", "run_router"
SANITIZERS = "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all", "-O1"
ARM_COMPILER, ARM_EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"


def system_compiler():
    return compiler.find_compiler(os.environ.get("CC", ""))


def runnable(name):
    """Return an instruction set if this processor has it, and else the same on a model of the newer instructions."""
    return INSTRUCTION_SETS[name] if INSTRUCTION_SETS[name].is_present else modelled(name)


def modelled(name):
    """Return an instruction set with C functions for what it adds to AVX-512, into which the sanitizers can see."""
    instructions, avx512 = INSTRUCTION_SETS[name], INSTRUCTION_SETS["avx512"]
    if not (avx512.is_present and set(avx512.options) < set(instructions.options)):
        pytest.skip(f"this processor cannot run {name}")
    defines = [option for option in instructions.options if option.startswith("-D")]
    options = *avx512.options, *defines, "-include", str(HERE / "intrinsics_model.h")
    return dataclasses.replace(instructions, options=options)


@contextlib.contextmanager
def backend_for(name, folder):
    """Yield the backend for an instruction set, or for "sanitized", which is the widest one under the sanitizers."""
    if name == "sanitized":
        widest = next(each.name for each in INSTRUCTION_SETS.values() if each.is_present)
        instructions = modelled("amx") if INSTRUCTION_SETS["avx512"].is_present else INSTRUCTION_SETS[widest]
        command = [_build(system_compiler().command, instructions, SANITIZERS, folder)]
    elif name == "neon" and platform.machine() == "x86_64":
        if not (shutil.which(ARM_COMPILER) and shutil.which(ARM_EMULATOR)):
            pytest.skip(f"needs {ARM_COMPILER} and {ARM_EMULATOR}")
        command = [ARM_EMULATOR, _build([ARM_COMPILER], INSTRUCTION_SETS[name], ["-static"], folder)]
    else:
        yield CpuBackend(load_library(system_compiler(), runnable(name)))
        return
    variables = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}  # which needs ptrace; the kernels allocate nothing
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables) as process:
        library = ReplayedLibrary(process, name)
        with mock.patch.object(torch.Tensor, "data_ptr", library.recording(torch.Tensor.data_ptr)):
            yield CpuBackend(library)


def _build(command, instructions, options, folder):
    files = [HERE / "replay.c", *compiler.sources(instructions)]
    options = [*compiler.OPTIONS, *instructions.options, *options, "-Wall", "-Werror", f"-I{compiler.SOURCE}"]
    subprocess.run([*command, *options, *files, "-lm", "-o", folder / "replay"], check=True)
    return folder / "replay"


class ReplayedLibrary:
    """Stands in for `Library`. It sends each call to `replay.c`, with every tensor whose address was taken for it."""

    def __init__(self, process, description):
        self.description, self._process, self._storages = description, process, []

    def recording(self, data_ptr):
        def recorded(tensor):
            self._storages.append(tensor.untyped_storage())
            return data_ptr(tensor)

        return recorded

    def __call__(self, name, description, call):
        regions = {ctypes.addressof(each): ctypes.sizeof(each) for each in (description, call)}
        if call.router:
            regions.setdefault(call.router, ctypes.sizeof(interface.Router))
        storages, self._storages = self._storages, []
        regions |= {storage.data_ptr(): storage.nbytes() for storage in storages if storage.nbytes()}
        sent = [struct.pack("2Q", *region) + ctypes.string_at(*region) for region in regions.items()]
        self._process.stdin.write(b"".join([struct.pack("2q", ENTRIES.index(name), len(regions)), *sent]))
        self._process.stdin.flush()
        for address, size in list(regions.items())[2:]:
            received = self._process.stdout.read(size)
            assert len(received) == size, f"the kernels ended with status {self._process.wait()}; see stderr"
            ctypes.memmove(address, received, size)
