"""The canonical packing of one expert's matrix, and its dequantizer.

The canonical packing is the one layout that every checkpoint format is converted to. A packed matrix is several
tensors, each named by a suffix on the matrix's name. With rows = parts * width (see `Matrix`), they are:

    ""              [rows, depth], or half as many columns of 4-bit pairs; see `elements`
    "_scale"        [parts * ceil(width / group rows), groups]; a float, or the byte of an e8m0 or e4m3
    "_zero"         [rows, groups] int8, with `zero_points`
    "_global"       [parts] float32, if the scales are e4m3
    "_group_index"  [parts, depth] int16, with `group_index`

A weight is (value - zero) * scale * global. A layer never stores an e4m3 NaN or -0, so that AMD's FNUZ hardware can
read the same bytes. It would read those two as 240 and NaN.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F

from moe_backends.quantization.elements import ELEMENTS, decode_e8m0
from moe_backends.quantization.formats import Quantization

Packed = Mapping[str, torch.Tensor]


class Matrix(NamedTuple):
    """The sizes of a weight matrix.

    Attributes:
        parts: How many projections are stacked along the rows: 2 for gate followed by up, otherwise 1.
        width: The output features of each part.
        depth: The input features, which are the columns and the K dimension of the GEMM.
    """

    parts: int
    width: int
    depth: int


class Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


def layouts(quantization: Quantization, matrix: Matrix) -> dict[str, Layout]:
    """Return the shape and dtype of each tensor of a packed matrix, by suffix."""
    (parts, width, depth), args = matrix, quantization.format.weights
    element, groups = ELEMENTS[args.element], -(-depth // quantization.group_width(depth))
    assert quantization.scale_dtype is not None
    scale_dtype = quantization.scale_dtype if args.scale == "float" else torch.uint8
    tensors = {
        "": Layout((parts * width, -(-depth * element.bits // 8)), element.storage),
        "_scale": Layout((parts * -(-width // args.group_rows), groups), scale_dtype),
    }
    if quantization.zero_points:
        tensors["_zero"] = Layout((parts * width, groups), torch.int8)
    if args.scale == "e4m3":
        tensors["_global"] = Layout((parts,), torch.float32)
    if quantization.group_index:
        tensors["_group_index"] = Layout((parts, depth), torch.int16)
    return tensors


def dequantize(quantization: Quantization, matrix: Matrix, packed: Packed) -> torch.Tensor:
    """Return the weights as float32 [..., rows, depth]. `packed` may have leading dimensions, for several experts."""
    (parts, _, depth), args = matrix, quantization.format.weights
    values = ELEMENTS[args.element].decode(packed[""])[..., :depth].unflatten(-2, (parts, -1))
    scale = row_scales(quantization, matrix, packed)
    zero = packed["_zero"].unflatten(-2, (parts, -1)) if quantization.zero_points else None
    if quantization.group_index:
        index = packed["_group_index"].long().unsqueeze(-2).expand(values.shape)
        values = values if zero is None else values - zero.gather(-1, index)
        return (values * scale.gather(-1, index)).flatten(-3, -2)
    groups = split_into_groups(values, quantization.group_width(depth))
    groups = groups if zero is None else groups.sub_(zero.unsqueeze(-1))
    return groups.mul_(scale.unsqueeze(-1)).flatten(-2)[..., :depth].flatten(-3, -2)


def row_scales(quantization: Quantization, matrix: Matrix, packed: Packed) -> torch.Tensor:
    """Return the effective scale of every row and group, as float32 [..., parts, width, groups]."""
    args, scale = quantization.format.weights, packed["_scale"].unflatten(-2, (matrix.parts, -1))
    if args.scale == "e8m0":
        return decode_e8m0(scale)
    if args.scale == "e4m3":
        return ELEMENTS["e4m3"].decode(scale) * packed["_global"][..., None, None]
    if args.group_rows > 1:
        scale = scale.repeat_interleave(args.group_rows, -2)[..., : matrix.width, :]
    return scale.float()


def split_into_groups(values: torch.Tensor, size: int) -> torch.Tensor:
    """Reshape [..., n] to [..., groups, size], padding the last group with zeros."""
    padding = -values.shape[-1] % size
    return (F.pad(values, (0, padding)) if padding else values).unflatten(-1, (-1, size))
