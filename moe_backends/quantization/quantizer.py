"""Rounding weights and activations to a format. Scales come from each group's extremes, with no calibration."""

import math

import torch

from moe_backends.quantization.elements import E8M0_BIAS, ELEMENTS, Element, decode_e8m0
from moe_backends.quantization.formats import QuantArgs, Quantization
from moe_backends.quantization.packing import Matrix, Packed, grouped, row_scales

_TINY = torch.finfo(torch.float32).tiny  # the least scale, so that a group of zeros divides cleanly
_LEAST_E4M3 = 2**-9


def quantize(quantization: Quantization, matrix: Matrix, weight: torch.Tensor) -> Packed:
    """Finite [rows, depth] in the canonical packing."""
    element, size = ELEMENTS[quantization.format.weights.element], quantization.group_width(matrix.depth)
    groups = grouped(weight.float().unflatten(0, (matrix.parts, -1)), size)
    least, most = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    packed = _scales(quantization, element, least, most)
    scale = row_scales(quantization, matrix, packed)
    values = groups / scale.unsqueeze(-1)
    if quantization.zero_points:
        zero = element.round(element.least - least / scale)
        values, packed["_zero"] = values + zero.unsqueeze(-1), zero.flatten(0, 1).to(torch.int8)
    if quantization.group_index:
        in_order = torch.arange(matrix.depth, device=weight.device) // size
        packed["_group_index"] = in_order.to(torch.int16).expand(matrix.parts, -1)
    packed[""] = element.encode(element.round(values.flatten(-2)[..., : matrix.depth]).flatten(0, 1))
    return packed


def _scales(
    quantization: Quantization, element: Element, least: torch.Tensor, most: torch.Tensor
) -> dict[str, torch.Tensor]:
    """From each group's extremes, [parts, width, groups]."""
    grid, largest = quantization.format.weights, torch.maximum(-least, most)
    if grid.scale == "e8m0":
        return {"_scale": _shared_exponents(largest, element).flatten(0, 1)}
    if grid.scale == "e4m3":
        e4m3 = ELEMENTS["e4m3"]
        overall = (largest.amax((1, 2)) / (element.most * e4m3.most)).clamp(min=_TINY / _LEAST_E4M3)
        scale = e4m3.round((largest / element.most / overall[:, None, None]).clamp(min=_LEAST_E4M3))
        return {"_scale": e4m3.encode(scale).flatten(0, 1), "_global": overall}
    if grid.group_rows > 1:
        largest = grouped(largest.mT, grid.group_rows).amax(-1).mT
    if quantization.group_size == "tensor":
        largest = largest.amax((1, 2), keepdim=True).expand(largest.shape)
    steps = element.most - element.least
    if quantization.zero_points:
        scale = most / steps - least / steps
    elif grid.element == "int4":  # the extreme becomes -8 whatever its sign, so that all 16 values are of use
        scale = torch.where(most > -least, most, least) / element.least
    else:
        scale = largest / element.most
    assert quantization.scale_dtype is not None
    limits = torch.finfo(quantization.scale_dtype)
    smallest = max(_TINY, limits.tiny * limits.eps)
    return {"_scale": scale.abs().clamp(min=smallest).copysign(scale).to(quantization.scale_dtype).flatten(0, 1)}


def _shared_exponents(largest: torch.Tensor, element: Element) -> torch.Tensor:
    """e8m0 bytes by the MX rule: the largest value's exponent becomes the element's highest. 255 is NaN."""
    exponent = largest.contiguous().view(torch.int32) >> 23 & 0xFF
    codes = (exponent - math.floor(math.log2(element.most))).clamp(min=1)
    return codes.masked_fill(exponent > 2 * E8M0_BIAS, 255).to(torch.uint8)


def round_inputs(grid: QuantArgs, rows: torch.Tensor, static_scale: torch.Tensor | None = None) -> torch.Tensor:
    """float32 [..., depth] with the values that a projection's input has once it is quantized.

    Gradients pass straight through.
    """
    element, exact = ELEMENTS[grid.element], rows.float()
    groups = _input_groups(grid, exact.detach())
    scale = _as_floats(_input_scales(grid, groups)) if static_scale is None else static_scale.unsqueeze(-1)
    rounded = (element.round(groups / scale) * scale).flatten(-2)[..., : exact.shape[-1]]
    return rounded + (exact - exact.detach()) if exact.requires_grad else rounded


def pack_inputs(grid: QuantArgs, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """[n, depth] as the bytes of its rounded values, and their scales [n, groups].

    Unpacked and cast back to the dtype of `rows`, they round to the same values and scales again: a group's largest
    value keeps its scale, and the cast moves no value by half a step.
    """
    element, groups = ELEMENTS[grid.element], _input_groups(grid, rows.float())
    scale = _input_scales(grid, groups)
    return element.encode(element.round(groups / _as_floats(scale)).flatten(1)[:, : rows.shape[1]]), scale.squeeze(2)


def unpack_inputs(grid: QuantArgs, values: torch.Tensor, scale: torch.Tensor, depth: int) -> torch.Tensor:
    """float32 [n, depth] from what `pack_inputs` gave."""
    groups = _input_groups(grid, ELEMENTS[grid.element].decode(values)[:, :depth])
    return (groups * _as_floats(scale).unsqueeze(2)).flatten(1)[:, :depth]


def _input_groups(grid: QuantArgs, rows: torch.Tensor) -> torch.Tensor:
    return grouped(rows, grid.group_size if isinstance(grid.group_size, int) else rows.shape[-1])


def _input_scales(grid: QuantArgs, groups: torch.Tensor) -> torch.Tensor:
    element, largest = ELEMENTS[grid.element], groups.abs().amax(-1, keepdim=True)
    if grid.scale == "e8m0":
        return _shared_exponents(largest, element)
    # Divided by a tensor, since a GPU would multiply by a number's reciprocal, which rounds differently.
    return (largest / torch.full_like(largest, element.most)).clamp(min=_TINY)


def _as_floats(scale: torch.Tensor) -> torch.Tensor:
    return decode_e8m0(scale) if scale.dtype == torch.uint8 else scale
