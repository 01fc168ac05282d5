"""Low-precision number formats, quantized and packed as the operators do it."""

import torch
import torch.nn.functional as F

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_INT4_SHIFTS = torch.arange(0, 32, 4, dtype=torch.int32)


def pack_int4(values):
    """Pack eight values into each int32 along the last axis, the first in the lowest bits."""
    return ((values.unflatten(-1, (-1, 8)) & 15) << _INT4_SHIFTS).sum(-1).int()


def unpack_int4(packed):
    return ((((packed[..., None] >> _INT4_SHIFTS) & 15) ^ 8) - 8).flatten(-2)


def pack_fp4(values):
    """Pack two E2M1 values into each byte, the first in the low half. Ties round to the even code."""
    size, midpoints = values.abs().contiguous(), (_E2M1[1:] + _E2M1[:-1]) / 2
    down, up = (torch.bucketize(size, midpoints, right=right) for right in (False, True))
    codes = (torch.where(down % 2 == 0, down, up) + 8 * values.signbit()).to(torch.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4


def unpack_fp4(packed):
    packed = packed.view(torch.uint8)
    return torch.cat([_E2M1, -_E2M1])[torch.stack([packed & 15, packed >> 4], -1).flatten(-2).long()]


def per_token(x, dtype=torch.int8):
    """Quantize per token. Return the values and a float32 scale for each row."""
    largest = torch.finfo(dtype).max if dtype.is_floating_point else 127
    scale = x.float().abs().amax(-1) / largest
    values = (x.float() / scale[..., None]).nan_to_num(0).clamp(-largest, largest)
    return (values if dtype.is_floating_point else values.round()).to(dtype), scale


def microscaled(x, dtype, round_scale_up=False):
    """Quantize to MX. Return the values and a scale byte for each block of 32, in pairs: [..., ceil(K / 64), 2]."""
    fp4, size = dtype == torch.float4_e2m1fn_x2, x.shape[-1]
    largest = torch.tensor(6 if fp4 else torch.finfo(dtype).max, dtype=torch.float32)
    blocks = F.pad(x.float(), (0, -size % 64)).unflatten(-1, (-1, 32))
    peak = blocks.abs().amax(-1)
    if round_scale_up:
        mantissa, exponent = torch.frexp(peak / largest)
        exponent = exponent - (mantissa == 0.5).int()
    else:
        exponent = torch.frexp(peak).exponent - torch.frexp(largest).exponent
    scale = (exponent + 127).clamp(0, 254).masked_fill(peak == 0, 0).masked_fill(~peak.isfinite(), 255).to(torch.uint8)
    values = (blocks / powers_of_two(scale)[..., None]).nan_to_num(0).clamp(-largest, largest).flatten(-2)[..., :size]
    return pack_fp4(values) if fp4 else values.to(dtype), scale.unflatten(-1, (-1, 2))


def powers_of_two(scale):
    return scale.view(torch.float8_e8m0fnu).float()


def scaled_by_block(values, scale):
    """Dequantize [rows, K] values with [rows, ceil(K / 64), 2] scale bytes."""
    return values * powers_of_two(scale).flatten(-2).repeat_interleave(32, -1)[..., : values.shape[-1]]
