"""Finding NVRTC and the headers, and compiling with them. Neither needs a GPU."""

import functools
import hashlib
import importlib.util
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_SOURCE = Path(__file__).with_name("source")
_INSTALL = 'install the "hopper" extra'
_MIN_NVRTC, _MIN_CUTLASS = (12, 6), (4, 2, 0)
_OPTIONS = "-arch=sm_90a", "-std=c++17", "-default-device", "-DNDEBUG"


class ToolchainError(RuntimeError):
    """The kernel cannot be compiled or loaded here."""


@dataclass(frozen=True)
class Toolchain:
    nvrtc: tuple[int, ...]
    cutlass: tuple[int, ...]
    includes: tuple[str, ...]

    def __str__(self) -> str:
        return f"CUTLASS {_dotted(self.cutlass)}, NVRTC {_dotted(self.nvrtc)}"

    def key(self, header: str) -> str:
        """Return a cache key that covers `plan.h`, the sources, the headers, the options and NVRTC's version."""
        return hashlib.sha256(
            repr((self.nvrtc, _headers_hash(self.includes), _OPTIONS, _sources(), header)).encode()
        ).hexdigest()

    def compile(self, header: str) -> bytes:
        """Return the cubin of the kernel whose `plan.h` is `header`. Its first line may name the source file."""
        from cuda.bindings import nvrtc

        files = {name.encode(): text.encode() for name, text in (*_sources(), ("plan.h", header))}
        name = named[1].encode() if (named := re.match(r"// (\w+\.cu)\n", header)) else b"gemm.cu"
        main = files.pop(name)
        program = _checked(nvrtc.nvrtcCreateProgram(main, name, len(files), list(files.values()), list(files)))
        try:
            options = [option.encode() for option in (*_OPTIONS, *(f"-I{path}" for path in self.includes))]
            if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
                log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
                nvrtc.nvrtcGetProgramLog(program, log)
                raise ToolchainError(f"{self} did not compile the kernel: {log[:-1].decode(errors='replace')}")
            cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
            _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
            return bytes(cubin)
        finally:
            nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def find_toolchain() -> Toolchain:
    """Return the installed toolchain, or raise a `ToolchainError` that says what is missing."""
    cutlass, cutlass_version = _cutlass()
    try:
        from cuda.bindings import nvrtc
        from cuda.pathfinder import find_nvidia_header_directory

        version = tuple(nvrtc.nvrtcVersion()[1:])
    except (ImportError, RuntimeError, OSError) as error:
        raise ToolchainError(f"NVRTC cannot be loaded ({str(error).splitlines()[0]}); {_INSTALL}") from error
    if version < _MIN_NVRTC:
        raise ToolchainError(f"NVRTC {_dotted(version)} is older than {_dotted(_MIN_NVRTC)}")
    includes = [cutlass]
    for library in ("cudart", "cccl"):
        if (found := find_nvidia_header_directory(library)) is None:
            raise ToolchainError(f"the headers of {library} are missing; {_INSTALL}")
        includes.append(found)
    includes.append(str(Path(includes[-1]).parent))  # from CUDA 13 on, CUTLASS asks for "cccl/cuda/std/..."
    return Toolchain(version, cutlass_version, tuple(includes))


def _cutlass() -> tuple[str, tuple[int, ...]]:
    """Return CUTLASS's include folder and version, without importing it, which is slow and has side effects."""
    package = importlib.util.find_spec("cutlass_library")
    for folder in (package and package.submodule_search_locations) or ():
        include = Path(folder, "source", "include")
        if (file := include / "cutlass" / "version.h").is_file():
            version = tuple(map(int, re.findall(r"#define CUTLASS_(?:MAJOR|MINOR|PATCH) (\d+)", file.read_text())))
            if version < _MIN_CUTLASS:
                raise ToolchainError(f"CUTLASS {_dotted(version)} is older than {_dotted(_MIN_CUTLASS)}; {_INSTALL}")
            return str(include), version
    raise ToolchainError(f"CUTLASS's headers are missing; {_INSTALL}")


@functools.cache
def _sources() -> tuple[tuple[str, str], ...]:
    return tuple((path.name, path.read_text()) for path in sorted(_SOURCE.glob("*.cu*")))


@functools.cache
def _headers_hash(includes: tuple[str, ...]) -> str:
    """Hash every header that the sources can include from these folders, whether or not a condition skips it."""
    digest, seen = hashlib.sha256(), set()
    pending = [(str(_SOURCE), text.encode()) for _, text in _sources()]
    while pending:
        folder, text = pending.pop()
        for quote, name in re.findall(rb'# *include *(["<])([^">]+)', text):
            paths = (
                os.path.normpath(os.path.join(place, name.decode()))
                for place in [folder] * (quote == b'"') + [*includes]
            )
            if (path := next(filter(os.path.isfile, paths), None)) is not None and path not in seen:
                seen.add(path)
                pending.append((os.path.dirname(path), Path(path).read_bytes()))
                digest.update(pending[-1][1])
    return digest.hexdigest()


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise ToolchainError(f"NVRTC failed with {result[0].name}")
    return result[-1]


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
