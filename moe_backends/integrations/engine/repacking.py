"""Lossless conversion of the tensors that an engine loads to the canonical packing.

Each function takes all local experts, [E, ...]. It converts one expert at a time, to keep temporary memory small.
"""

from collections.abc import Callable

import torch

from moe_backends.quantization.elements import pack_nibbles
from moe_backends.quantization.repack import E4M3_NEGATIVE_ZERO, has_e4m3_nan, unpack_awq_words, unpack_words

Repack = Callable[[torch.Tensor], torch.Tensor]


def e4m3(values: torch.Tensor) -> torch.Tensor:
    """Reject NaN and replace -0 with +0, in place. The dtype is kept, so that the tensor can be reloaded."""
    for codes in values.view(torch.uint8):
        if has_e4m3_nan(codes):
            raise ValueError("holds NaN")
        codes.masked_fill_(codes == E4M3_NEGATIVE_ZERO, 0)
    return values


def transposed(scales: torch.Tensor) -> torch.Tensor:
    return scales.mT.contiguous()


def reciprocal(scales: torch.Tensor) -> torch.Tensor:
    """Convert compressed-tensors' global scales, which divide the weights."""
    return 1 / scales


def packed_values(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Convert compressed-tensors' weights, int32 [E, rows, depth * bits / 32], in place."""
    codes = words.view(torch.uint8)
    return codes if bits == 4 else codes.bitwise_xor_(0x80).view(torch.int8)


def int4_values(values: torch.Tensor) -> torch.Tensor:
    """Convert 4-bit weights that are stored one to a byte, int8 [E, rows, depth]."""
    return _map_experts(lambda expert: pack_nibbles(expert + 8), values)


def packed_zeros(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Convert compressed-tensors' zero points, int32 [E, rows * bits / 32, groups]."""
    return _map_experts(lambda expert: _signed(unpack_words(expert.T, bits).T, bits), words)


def gptq_values(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Convert GPTQ's weights, int32 [E, depth * bits / 32, rows]."""
    return packed_values(_map_experts(lambda expert: expert.T, words), bits)


def awq_values(words: torch.Tensor) -> torch.Tensor:
    """Convert AWQ's weights, int32 [E, depth, rows / 8]."""
    return _map_experts(lambda expert: pack_nibbles(unpack_awq_words(expert).T), words)


def awq_zeros(words: torch.Tensor) -> torch.Tensor:
    """Convert AWQ's zero points, int32 [E, groups, rows / 8]."""
    return _map_experts(lambda expert: _signed(unpack_awq_words(expert).T, 4), words)


def deinterleaved(tensor: torch.Tensor) -> torch.Tensor:
    """Move the even rows of [E, rows, ...] before the odd ones, in place."""
    for expert in tensor:
        expert.copy_(torch.cat([expert[0::2], expert[1::2]]))
    return tensor


def _map_experts(convert: Repack, experts: torch.Tensor) -> torch.Tensor:
    first = convert(experts[0])
    converted = first.new_empty(len(experts), *first.shape)
    for target, expert in zip(converted, experts, strict=True):
        target.copy_(convert(expert))
    return converted


def _signed(codes: torch.Tensor, bits: int) -> torch.Tensor:
    return (codes.short() - 2 ** (bits - 1)).to(torch.int8)
