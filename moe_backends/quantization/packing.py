"""The canonical packing of one expert's matrix, and its dequantizer.

A matrix has `parts` runs of `width` rows, gate before up, and `depth` columns. Its tensors are named by a suffix
on the matrix's name:

    ""              [rows, depth], or half as many columns of 4-bit pairs; see `elements`
    "_scale"        [parts * ceil(width / group rows), groups]; a float, or the byte of an e8m0 or e4m3
    "_zero"         [rows, groups] int8, with zero points
    "_global"       [parts] float32, where the scales are e4m3
    "_group_index"  [parts, depth] int16, with a group index

A weight is (value - zero) * scale * global. A layer holds no e4m3 that is NaN or -0, so that FNUZ hardware can read the
same bytes: there they would be 240 and NaN.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F

from moe_backends.quantization.elements import ELEMENTS, decode_e8m0
from moe_backends.quantization.formats import Quantization

Packed = Mapping[str, torch.Tensor]


class Matrix(NamedTuple):
    parts: int
    width: int
    depth: int


class Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


def layouts(quantization: Quantization, matrix: Matrix) -> dict[str, Layout]:
    (parts, width, depth), grid = matrix, quantization.format.weights
    element, groups = ELEMENTS[grid.element], -(-depth // quantization.group_width(depth))
    assert quantization.scale_dtype is not None
    scale_dtype = quantization.scale_dtype if grid.scale == "float" else torch.uint8
    tensors = {
        "": Layout((parts * width, -(-depth * element.bits // 8)), element.storage),
        "_scale": Layout((parts * -(-width // grid.group_rows), groups), scale_dtype),
    }
    if quantization.zero_points:
        tensors["_zero"] = Layout((parts * width, groups), torch.int8)
    if grid.scale == "e4m3":
        tensors["_global"] = Layout((parts,), torch.float32)
    if quantization.group_index:
        tensors["_group_index"] = Layout((parts, depth), torch.int16)
    return tensors


def dequantize(quantization: Quantization, matrix: Matrix, packed: Packed) -> torch.Tensor:
    """float32 [..., rows, depth]. The tensors of `packed` may have leading dimensions, for several experts."""
    (parts, _, depth), grid = matrix, quantization.format.weights
    values = ELEMENTS[grid.element].decode(packed[""])[..., :depth].unflatten(-2, (parts, -1))
    scale = row_scales(quantization, matrix, packed)
    zero = packed["_zero"].unflatten(-2, (parts, -1)) if quantization.zero_points else None
    if quantization.group_index:
        index = packed["_group_index"].long().unsqueeze(-2).expand(values.shape)
        values = values if zero is None else values - zero.gather(-1, index)
        return (values * scale.gather(-1, index)).flatten(-3, -2)
    groups = grouped(values, quantization.group_width(depth))
    groups = groups if zero is None else groups.sub_(zero.unsqueeze(-1))
    return groups.mul_(scale.unsqueeze(-1)).flatten(-2)[..., :depth].flatten(-3, -2)


def row_scales(quantization: Quantization, matrix: Matrix, packed: Packed) -> torch.Tensor:
    """float32 [..., parts, width, groups]."""
    grid, scale = quantization.format.weights, packed["_scale"].unflatten(-2, (matrix.parts, -1))
    if grid.scale == "e8m0":
        return decode_e8m0(scale)
    if grid.scale == "e4m3":
        return ELEMENTS["e4m3"].decode(scale) * packed["_global"][..., None, None]
    if grid.group_rows > 1:
        scale = scale.repeat_interleave(grid.group_rows, -2)[..., : matrix.width, :]
    return scale.float()


def grouped(values: torch.Tensor, size: int) -> torch.Tensor:
    """[..., n] as [..., groups, size], with the last group filled up with zeros."""
    short = -values.shape[-1] % size
    return (F.pad(values, (0, short)) if short else values).unflatten(-1, (-1, size))
