"""Round-to-nearest quantization of weights and activations. Scales come from min and max, with no calibration."""

import math

import torch

from moe_backends.quantization.elements import E8M0_BIAS, ELEMENTS, Element, decode_e8m0
from moe_backends.quantization.formats import QuantArgs, Quantization
from moe_backends.quantization.packing import Matrix, Packed, row_scales, split_into_groups

_TINY = torch.finfo(torch.float32).tiny  # the smallest scale, so that a group of zeros is not divided by zero
_SMALLEST_E4M3 = 2**-9


def quantize(quantization: Quantization, matrix: Matrix, weight: torch.Tensor) -> Packed:
    """Quantize `weight` [rows, depth], which must be finite, and return it in the canonical packing."""
    element, size = ELEMENTS[quantization.format.weights.element], quantization.group_width(matrix.depth)
    groups = split_into_groups(weight.float().unflatten(0, (matrix.parts, -1)), size)
    low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    packed = _scales(quantization, element, low, high)
    scale = row_scales(quantization, matrix, packed)
    values = groups / scale.unsqueeze(-1)
    if quantization.zero_points:
        zero = element.round(element.min - low / scale)
        values, packed["_zero"] = values + zero.unsqueeze(-1), zero.flatten(0, 1).to(torch.int8)
    if quantization.group_index:
        in_order = torch.arange(matrix.depth, device=weight.device) // size
        packed["_group_index"] = in_order.to(torch.int16).expand(matrix.parts, -1)
    packed[""] = element.encode(element.round(values.flatten(-2)[..., : matrix.depth]).flatten(0, 1))
    return packed


def _scales(
    quantization: Quantization, element: Element, low: torch.Tensor, high: torch.Tensor
) -> dict[str, torch.Tensor]:
    """Return the scale tensors, by suffix, from each group's minimum and maximum, [parts, width, groups]."""
    args, amax = quantization.format.weights, torch.maximum(-low, high)
    if args.scale == "e8m0":
        return {"_scale": _shared_exponents(amax, element).flatten(0, 1)}
    if args.scale == "e4m3":
        e4m3 = ELEMENTS["e4m3"]
        global_scale = (amax.amax((1, 2)) / (element.max * e4m3.max)).clamp(min=_TINY / _SMALLEST_E4M3)
        scale = e4m3.round((amax / element.max / global_scale[:, None, None]).clamp(min=_SMALLEST_E4M3))
        return {"_scale": e4m3.encode(scale).flatten(0, 1), "_global": global_scale}
    if args.group_rows > 1:
        amax = split_into_groups(amax.mT, args.group_rows).amax(-1).mT
    if quantization.group_size == "tensor":
        amax = amax.amax((1, 2), keepdim=True).expand(amax.shape)
    steps = element.max - element.min
    if quantization.zero_points:
        scale = high / steps - low / steps
    elif args.element == "int4":  # map the largest magnitude to -8 whatever its sign, so that all 16 codes are used
        scale = torch.where(high > -low, high, low) / element.min
    else:
        scale = amax / element.max
    assert quantization.scale_dtype is not None
    limits = torch.finfo(quantization.scale_dtype)
    smallest = max(_TINY, limits.tiny * limits.eps)
    magnitude = scale.abs().clamp(min=smallest)
    signed = magnitude.where(1 / scale > 0, -magnitude)  # `copysign`, for which Ascend has no kernel
    return {"_scale": signed.to(quantization.scale_dtype).flatten(0, 1)}


def _shared_exponents(amax: torch.Tensor, element: Element) -> torch.Tensor:
    """Return e8m0 scales by the OCP MX rule, which maps the exponent of `amax` to the element's highest. 255 is NaN."""
    exponent = amax.contiguous().view(torch.int32) >> 23 & 0xFF
    codes = (exponent - math.floor(math.log2(element.max))).clamp(min=1)
    return codes.masked_fill(exponent > 2 * E8M0_BIAS, 255).to(torch.uint8)


def fake_quantize_inputs(args: QuantArgs, rows: torch.Tensor, static_scale: torch.Tensor | None = None) -> torch.Tensor:
    """Quantize and dequantize a projection's input [..., depth], and return it in float32.

    Gradients pass through unchanged (a straight-through estimator).
    """
    element, exact = ELEMENTS[args.element], rows.float()
    groups = _input_groups(args, exact.detach())
    static = None if static_scale is None else static_scale.unsqueeze(-1)
    if args.scale == "e4m3":
        scale = _e4m3_input_scales(element, groups, groups.new_ones(()) if static is None else static)
    else:
        scale = _as_floats(_input_scales(args, groups)) if static is None else static
    quantized = (element.round(groups / scale) * scale).flatten(-2)[..., : exact.shape[-1]]
    return quantized + (exact - exact.detach()) if exact.requires_grad else quantized


def pack_inputs(args: QuantArgs, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantize `rows` [n, depth]. Return the encoded values and their scales [n, groups].

    If they are unpacked, cast to the dtype of `rows` and quantized again, the values and scales are the same. That is
    because a group's largest value gives the same scale, and the cast moves every value by less than half a step.
    It does not hold for e4m3 scales, which this therefore does not take.
    """
    element, groups = ELEMENTS[args.element], _input_groups(args, rows.float())
    scale = _input_scales(args, groups)
    return element.encode(element.round(groups / _as_floats(scale)).flatten(1)[:, : rows.shape[1]]), scale.squeeze(2)


def unpack_inputs(args: QuantArgs, values: torch.Tensor, scale: torch.Tensor, depth: int) -> torch.Tensor:
    """Dequantize the result of `pack_inputs` to float32 [n, depth]."""
    groups = _input_groups(args, ELEMENTS[args.element].decode(values)[:, :depth])
    return (groups * _as_floats(scale).unsqueeze(2)).flatten(1)[:, :depth]


def _input_groups(args: QuantArgs, rows: torch.Tensor) -> torch.Tensor:
    return split_into_groups(rows, args.group_size if isinstance(args.group_size, int) else rows.shape[-1])


def _input_scales(args: QuantArgs, groups: torch.Tensor) -> torch.Tensor:
    element, amax = ELEMENTS[args.element], groups.abs().amax(-1, keepdim=True)
    if args.scale == "e8m0":
        return _shared_exponents(amax, element)
    # Divide by a tensor: given a Python number, a GPU multiplies by its reciprocal, which rounds differently.
    return (amax / torch.full_like(amax, element.max)).clamp(min=_TINY)


def _e4m3_input_scales(element: Element, groups: torch.Tensor, global_scale: torch.Tensor) -> torch.Tensor:
    """Return each group's e4m3 scale times `global_scale`, or NaN if the group is not finite."""
    amax = groups.abs().amax(-1, keepdim=True)
    scale = ELEMENTS["e4m3"].round((amax / (element.max * global_scale)).clamp(min=_SMALLEST_E4M3))
    return scale * global_scale + 0 * amax


def _as_floats(scale: torch.Tensor) -> torch.Tensor:
    return decode_e8m0(scale) if scale.dtype == torch.uint8 else scale
