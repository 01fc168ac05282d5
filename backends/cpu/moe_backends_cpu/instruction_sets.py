"""The instruction sets for which the kernels can be compiled, and which of them this processor has."""

import os
from dataclasses import dataclass

import torch

from moe_backends.backend import BackendError

VARIABLE = "MOE_BACKENDS_CPU_ISA"


@dataclass(frozen=True)
class InstructionSet:
    """`capabilities` are keys of `torch.cpu.get_capabilities()`, and `options` are the compiler's."""

    name: str
    capabilities: tuple[str, ...]
    options: tuple[str, ...]

    def extended(self, name: str, capabilities: tuple[str, ...], options: tuple[str, ...]) -> "InstructionSet":
        return InstructionSet(name, self.capabilities + capabilities, self.options + options)

    @property
    def is_present(self) -> bool:
        found = torch.cpu.get_capabilities()
        is_listed = all(found.get(name) for name in self.capabilities)
        return is_listed and ("amx_tile" not in self.capabilities or torch.cpu._init_amx())  # Linux has to permit it


PLAIN = InstructionSet("plain", (), ())
_AVX2 = InstructionSet("avx2", ("avx2", "fma3", "f16c"), ("-mavx2", "-mfma", "-mf16c"))
_AVX512 = _AVX2.extended(
    "avx512",
    ("avx512_f", "avx512_bw", "avx512_dq", "avx512_vl"),
    ("-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mprefer-vector-width=512"),
)
_VNNI = _AVX512.extended("avx512-vnni", ("avx512_vnni",), ("-mavx512vnni", "-DHAS_VNNI"))
_BF16 = _VNNI.extended("avx512-bf16", ("avx512_bf16",), ("-mavx512bf16", "-DHAS_BF16"))
_AMX = _BF16.extended(
    "amx", ("amx_tile", "amx_bf16", "amx_int8"), ("-mamx-tile", "-mamx-bf16", "-mamx-int8", "-DHAS_AMX")
)
_NEON = InstructionSet("neon", ("neon",), ())

INSTRUCTION_SETS = {each.name: each for each in (_AMX, _BF16, _VNNI, _AVX512, _AVX2, _NEON, PLAIN)}
"""The fastest comes first. "plain" defines what the others compute, and is used only if it is asked for."""


def candidates() -> list[InstructionSet]:
    """Return the instruction sets to try, in order. Raise if there is none."""
    if name := os.environ.get(VARIABLE, "").strip():
        if name not in INSTRUCTION_SETS or not INSTRUCTION_SETS[name].is_present:
            present = ", ".join(each.name for each in INSTRUCTION_SETS.values() if each.is_present)
            raise BackendError(f"{VARIABLE} is {name!r}, but this processor runs only these: {present}")
        return [INSTRUCTION_SETS[name]]
    if found := [each for each in INSTRUCTION_SETS.values() if each is not PLAIN and each.is_present]:
        return found
    raise BackendError("its kernels need a processor with AVX2 or NEON")
