"""Compiling the C source into a shared library."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from moe_backends.backend import BackendError
from moe_backends_cpu.instruction_sets import PLAIN, InstructionSet

SOURCE = Path(__file__).with_name("source")
# No option may reorder or fuse arithmetic: the kernels round by adding constants, and NaN must reach the output.
OPTIONS = (
    "-std=gnu11", "-O2", "-ftree-vectorize", "-fno-strict-aliasing", "-fPIC", "-fvisibility=hidden",
    "-ffp-contract=off", "-fno-trapping-math", "-fno-math-errno",
)  # fmt: skip
_INSTALL = (
    "run `xcode-select --install`" if sys.platform == "darwin" else "install gcc or clang, as by `apt install gcc`"
)


def sources(instructions: InstructionSet) -> list[Path]:
    unused = ("gemm", "gemv", "panel") if instructions is PLAIN else ("plain",)
    return [path for path in sorted(SOURCE.glob("*.c")) if path.stem not in unused]


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    version: str

    def key(self, instructions: InstructionSet) -> str:
        """Return a cache key that covers the compiler, the system, the options and every source file."""
        files = [(path.name, path.read_bytes()) for path in sorted(SOURCE.iterdir())]
        system = sys.platform, platform.machine(), platform.libc_ver()
        return hashlib.sha256(repr((self, system, instructions, OPTIONS, files)).encode()).hexdigest()

    def compile(self, instructions: InstructionSet) -> bytes:
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = {source: Path(folder, f"{source.stem}.o") for source in sources(instructions)}
            command = [*self.command, *OPTIONS, *instructions.options, "-c"]
            list(pool.map(_run, [[*command, source, "-o", output] for source, output in objects.items()]))
            _run(
                [
                    *self.command,
                    "-shared",
                    "-pthread",
                    *objects.values(),
                    "-lm",
                    "-o",
                    library := Path(folder, "library.so"),
                ]
            )
            return library.read_bytes()


def find_compiler(variable: str) -> Compiler:
    """Return the compiler that `variable`, which is the value of CC, names. If it is empty, return the system's."""
    if sys.platform == "win32":
        raise BackendError("its kernels need Linux or macOS; on Windows, use WSL")
    command = shlex.split(variable) or [*filter(shutil.which, ("cc", "gcc", "clang"))][:1]
    if not command:
        raise BackendError(f"there is no C compiler for its kernels; {_INSTALL}")
    if not shutil.which(command[0]):
        raise BackendError(f"CC names the C compiler {command[0]!r}, which does not exist; unset CC, or {_INSTALL}")
    return Compiler(tuple(command), _run([*command, "--version"]).partition("\n")[0])


def _run(command: Sequence[str | Path]) -> str:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        lines = result.stderr.splitlines() or [f"exit status {result.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[-1])
        raise BackendError(f"{command[0]} cannot compile its kernels ({cause}); set CC, or {_INSTALL}")
    return result.stdout
