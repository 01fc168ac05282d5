"""The formats of GPTQ's and AWQ's tensors, which several libraries write under configs of their own."""

import functools
from typing import Any

from moe_backends.base.checks import check_choice
from moe_backends.checkpoints import decoders
from moe_backends.checkpoints.module_format import ModuleFormat
from moe_backends.checkpoints.stored import StoredMatrix
from moe_backends.quantization.formats import Quantization


def gptq(bits: int, group_size: Any, zero_points: bool, zero_offset: str | None) -> ModuleFormat:
    """Codes of 2 or 3 bits are widened to 4, which changes no value. `zero_offset` is as in `decoders.gptq`."""
    check_choice("bits", bits, [2, 3, 4, 8])
    quantization = Quantization(f"w{max(bits, 4)}a16", group_size=columns(group_size), zero_points=zero_points)

    def sizes(stored: StoredMatrix) -> tuple[int, int]:
        words, rows = stored.shape("qweight")
        return rows, words * 32 // bits

    return ModuleFormat(quantization, functools.partial(decoders.gptq, bits=bits, zero_offset=zero_offset), sizes)


def awq(bits: int, group_size: Any, zero_points: bool) -> ModuleFormat:
    check_choice("bits", bits, [4])
    quantization = Quantization("w4a16", group_size=columns(group_size), zero_points=zero_points)
    return ModuleFormat(
        quantization, decoders.awq, lambda stored: (stored.shape("scales")[-1], stored.shape("qweight")[0])
    )


def columns(group_size: Any) -> int | str:
    """Return the `group_size` of a `Quantization`. Other libraries write -1 or null for a whole row."""
    return "channel" if group_size in (None, -1) else group_size
