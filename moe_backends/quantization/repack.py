"""Building blocks for converting other libraries' quantized tensors to the canonical packing, with no loss.

GPTQ, AWQ and compressed-tensors store unsigned 4-bit or 8-bit codes in int32 words. The checkpoint decoders and the
engine integrations all unpack them here.
"""

import math
from collections.abc import Collection

import torch

from moe_backends.quantization.elements import ELEMENTS
from moe_backends.quantization.formats import Quantization
from moe_backends.quantization.packing import Packed

E4M3_NEGATIVE_ZERO = 0x80
"""AMD's FNUZ variant of e4m3 reads this byte as NaN, so a layer stores +0 in its place."""

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # AWQ stores value i of a word in nibble _AWQ_ORDER[i]


def word_bytes(words: torch.Tensor) -> torch.Tensor:
    """Return int32 [m, n] as uint8 [m, 4 * n], lowest byte first. For GPTQ's 4-bit codes, that is canonical already."""
    return words.flatten().view(torch.uint8).view(len(words), -1)


def unpack_words(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Return the codes of up to 8 bits in int32 [m, n] as uint8 [m, n * 32 / bits], lowest bits first, as in GPTQ."""
    codes = word_bytes(words)
    if bits in (4, 8):
        return codes if bits == 8 else torch.stack([codes & 15, codes >> 4], -1).flatten(1)
    starts = torch.arange(codes.shape[1] * 8 // bits, device=words.device) * bits
    pairs = codes.int() | codes.roll(-1, 1).int() << 8  # a code may continue in the next byte
    return (pairs[:, starts // 8] >> (starts % 8).int() & 2**bits - 1).to(torch.uint8)


def unpack_awq_words(words: torch.Tensor) -> torch.Tensor:
    """Return the 4-bit codes in int32 [m, n] as uint8 [m, 8 * n], with AWQ's interleaving undone."""
    return unpack_words(words, 4).unflatten(1, (-1, 8))[:, :, _AWQ_ORDER].flatten(1)


def common_integer_format(formats: Collection[Quantization]) -> Quantization | None:
    """Return the format that holds all of these weight-only integer formats exactly, or None if they are others."""
    names = {each.name for each in formats}
    if not names <= {"w4a16", "w8a16"}:
        return None
    size = math.gcd(*(each.group_size for each in formats if isinstance(each.group_size, int)))
    return Quantization(max(names), group_size=size or "channel", zero_points=any(f.zero_points for f in formats))


def widen(packed: Packed, source: Quantization, target: Quantization, depth: int) -> dict[str, torch.Tensor]:
    """Return one whole matrix in `target`, which is a `common_integer_format` of its own. No value changes."""
    values, scale = packed[""], packed["_scale"]
    if source.name != target.name:
        values = ELEMENTS["int4"].decode(values)[:, :depth].to(torch.int8)
    groups = torch.arange(0, depth, target.group_width(depth)) // source.group_width(depth)
    zeros = packed.get("_zero", torch.zeros_like(scale, dtype=torch.int8))
    return {"": values, "_scale": scale[:, groups], **({"_zero": zeros[:, groups]} if target.zero_points else {})}


def has_e4m3_nan(codes: torch.Tensor) -> bool:
    """Return whether any of these e4m3 bytes is NaN. A GPU without FP8 support would read one as 480."""
    return codes.numel() > 0 and bool((codes & 0x7F).max() == 0x7F)
