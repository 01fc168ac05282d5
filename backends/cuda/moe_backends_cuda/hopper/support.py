"""Which experts the native kernels support."""

import torch

from moe_backends.kernels.launch.launcher import next_power_of_2
from moe_backends.specs import ExpertsSpec

_MAINLOOPS = {
    "w8a8-int8": "direct",
    "w4a8": "int4_int8",
    **dict.fromkeys(("fp8-block", "w8a8-fp8"), "blockwise"),
    **dict.fromkeys(("w4a16", "w8a16", "mxfp4", "w4a4-mxfp4", "mxfp8", "nvfp4"), "mixed_input"),
}


def meets_common_conditions(spec: ExpertsSpec) -> bool:
    """Return whether these experts meet the conditions that the GEMM and the GEMV share."""
    quantization = spec.quantization
    if spec.dtype.itemsize != 2 or spec.hidden_size % 32 or spec.intermediate_size % 32:
        return False
    if quantization is None:
        return True
    if quantization.static_activations or quantization.group_index or spec.interleaved:
        return False
    if quantization.format.weights.scale != "float" and spec.dtype != torch.bfloat16:
        return False
    groups = [(quantization.group_width(matrix.depth), matrix.depth) for matrix in spec.matrices.values()]
    return quantization.name in _MAINLOOPS and all(group in (depth, next_power_of_2(group)) for group, depth in groups)


def mainloop_for(spec: ExpertsSpec) -> str | None:
    """Return the name of the GEMM's mainloop for these experts, or None if it has none."""
    if not meets_common_conditions(spec):
        return None
    if spec.quantization is None:
        return "direct"
    if spec.quantization.name == "nvfp4" and (spec.hidden_size % 64 or spec.intermediate_size % 64):
        return None  # its scales are read a word at a time
    return _MAINLOOPS[spec.quantization.name]
