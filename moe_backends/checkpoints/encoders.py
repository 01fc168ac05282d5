"""Encoders, which convert one matrix from the canonical packing to a checkpoint format, with no loss.

Each one is the inverse of the decoder of the same name. It takes what that returns, and the number of columns, and
returns tensors by their keys within the module.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from moe_backends.quantization.elements import ELEMENTS, pack_nibbles
from moe_backends.quantization.formats import Quantization
from moe_backends.quantization.packing import Packed

Encoded = dict[str, torch.Tensor]
Encoder = Callable[[Packed, Quantization, int], Encoded]

_E4M3 = torch.float8_e4m3fn


def float_scaled(packed: Packed, quantization: Quantization, depth: int, scale_key: str = "weight_scale") -> Encoded:
    """Encode FP8 or int8 weights with float scales."""
    is_fp8 = quantization.format.weights.element == "e4m3"
    encoded = {"weight": packed[""].view(_E4M3 if is_fp8 else torch.int8), scale_key: packed["_scale"]}
    if quantization.static_activations:
        encoded["input_scale"] = packed["_input_scale"].reshape(1)
    return encoded


def microscaled(packed: Packed, quantization: Quantization, depth: int) -> Encoded:
    """Encode MXFP8 or MXFP4 as compressed-tensors does."""
    values = {"weight": packed[""].view(_E4M3)} if quantization.name == "mxfp8" else {"weight_packed": packed[""]}
    return values | {"weight_scale": packed["_scale"]}


def gpt_oss(packed: Packed, quantization: Quantization, depth: int) -> Encoded:
    """Encode gpt-oss's MXFP4. `depth` must be a multiple of 32."""
    return {"blocks": packed[""].unflatten(1, (-1, 16)), "scales": packed["_scale"]}


def nvfp4(packed: Packed, quantization: Quantization, depth: int) -> Encoded:
    """Encode NVFP4 with ModelOpt's keys. Its global scale is a multiplier; a reciprocal would not be exact."""
    scales = {"weight_scale": packed["_scale"].view(_E4M3), "weight_scale_2": packed["_global"][0]}
    if quantization.static_activations:
        scales["input_scale"] = packed["_input_scale"].reshape(())
    return {"weight": packed[""], **scales}


def pack_quantized(packed: Packed, quantization: Quantization, depth: int) -> Encoded:
    """Encode compressed-tensors' "pack-quantized"."""
    is_4_bit, values = ELEMENTS[quantization.format.weights.element].bits == 4, packed[""]
    encoded = {
        "weight_packed": _words(values if is_4_bit else values.view(torch.uint8) + 128),
        "weight_scale": packed["_scale"],
        "weight_shape": torch.tensor([len(values), depth]),
    }
    if quantization.zero_points:
        zeros = packed["_zero"].T.view(torch.uint8)
        encoded["weight_zero_point"] = _words(pack_nibbles(zeros + 8) if is_4_bit else zeros + 128).T
    if quantization.group_index:
        encoded["weight_g_idx"] = packed["_group_index"][0].int()
    return encoded


def _words(codes: torch.Tensor) -> torch.Tensor:
    """Return uint8 [m, n] as int32 [m, ceil(n / 4)], lowest byte first."""
    return F.pad(codes, (0, -codes.shape[1] % 4)).flatten().view(torch.int32).view(len(codes), -1)
