"""The stored formats that vLLM and SGLang load alike."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from moe_backends.integrations.engine import StoredFormat, Unsupported, repacking
from moe_backends.quantization.formats import Quantization


def integer_format(bits: int, group_size: int | None, zero_points: bool, scale_dtype: torch.dtype) -> Quantization:
    """Return the format of weight-only integers, or raise `Unsupported`. A `group_size` of None is a whole row."""
    if bits not in (4, 8):
        raise Unsupported(f"its weights have {bits} bits, not 4 or 8")
    if group_size is not None and group_size <= 0:
        raise Unsupported("its GPTQ or AWQ scales are per channel, not per group")
    if group_size is not None and group_size % 32:
        raise Unsupported(f"its group size is {group_size}, not a multiple of 32")
    size = group_size or "channel"
    return Quantization(f"w{bits}a16", group_size=size, zero_points=zero_points, scale_dtype=scale_dtype)


def check_block_shape(shape: Sequence[int]) -> None:
    if list(shape) != [128, 128]:
        raise Unsupported(f"its FP8 blocks on this rank are {shape[0]} x {shape[1]}, not 128 x 128")


def gptq_format(config: Any, bits: int, dtype: torch.dtype, biases: Any) -> StoredFormat:
    """Return the format for an engine's GPTQ config. Its scales are loaded as `dtype`."""
    if config.desc_act or not config.is_sym:
        raise Unsupported("its GPTQ weights are asymmetric or use activation ordering (desc_act)")
    quantization = integer_format(bits, config.group_size, False, dtype)
    repack = {"": functools.partial(repacking.gptq_values, bits=bits), "_scale": repacking.transposed}
    return StoredFormat(quantization, {"": "qweight", "_scale": "scales"}, repack, biases)  # type: ignore[arg-type]


def awq_format(config: Any, dtype: torch.dtype) -> StoredFormat:
    """Return the format for an engine's AWQ config. Its scales are loaded as `dtype`."""
    if not config.zero_point or config.weight_bits != 4:
        raise Unsupported("its AWQ weights do not have 4 bits and zero points")
    quantization = integer_format(4, config.group_size, True, dtype)
    repack = {"": repacking.awq_values, "_scale": repacking.transposed, "_zero": repacking.awq_zeros}
    return StoredFormat(quantization, {"": "qweight", "_scale": "scales", "_zero": "qzeros"}, repack, "never")
