"""Each library's tensors for one matrix, turned into the canonical packing with no value changed.

A decoder returns the tensors of `quantization.packing` for one part, and "_input_scale" [1] if it is static.
"""

import math
import warnings
from collections.abc import Callable

import torch

from moe_backends.base.checks import FLOATS, INTEGERS
from moe_backends.checkpoints.stored import Stored
from moe_backends.quantization.elements import ELEMENTS, decode_e8m0, pack_nibbles
from moe_backends.quantization.formats import Quantization
from moe_backends.quantization.packing import Matrix, layouts
from moe_backends.quantization.repack import has_e4m3_nan, unpack_awq_words, unpack_words

Decoded = dict[str, torch.Tensor]
Decoder = Callable[[Stored, Quantization], Decoded]

_E4M3, _E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
_SCALES = ("weight_scale", "weight_scale_inv", "scale")  # despite its name, the second multiplies too


def plain(stored: Stored, quantization: Quantization) -> Decoded:
    """8-bit floats or integers with float scales: block FP8, compressed-tensors and ModelOpt."""
    is_fp8, rows = quantization.format.weights.element == "e4m3", stored.rows
    values = _fp8_bytes(stored) if is_fp8 else stored.values("weight", [torch.int8], (rows, stored.depth))
    shape = _scale_shape(stored, quantization)
    is_block = quantization.name == "fp8-block"
    key = stored.spelling(*_SCALES) or ("weight_scale_inv" if is_block else "weight_scale")
    if is_block:
        scale = stored.scales(key, shape, (shape[0], 1, shape[1], 1), dtypes=[*FLOATS, _E8M0]).float().reshape(shape)
    else:
        scale = stored.scales(key, shape, (rows,), (1,), (), (1, 1))
        scale = scale.reshape(-1, shape[1]).expand(shape)
    decoded = {"": values, "_scale": scale}
    if quantization.static_activations:
        decoded["_input_scale"] = stored.scalar(stored.spelling("activation_scale") or "input_scale")
    _expect_zeros(stored, "weight_offset", "weight_zero_point")
    return decoded


def microscaled(stored: Stored, quantization: Quantization) -> Decoded:
    """MX blocks under compressed-tensors' names, which msModelSlim and block FP8 with FP4 experts share."""
    shape = _scale_shape(stored, quantization)
    key = stored.spelling(*_SCALES) or "weight_scale"
    scale = stored.scales(key, shape, dtypes=[torch.uint8, _E8M0, *FLOATS])
    if scale.dtype in FLOATS:
        exact, scale = scale.float(), (scale.float().view(torch.int32) >> 23).to(torch.uint8)
        if not torch.equal(decode_e8m0(scale), exact):
            raise ValueError(f"{stored.where(key)} holds a scale that is no power of two")
    values = _fp8_bytes(stored) if quantization.name == "mxfp8" else _fp4_pairs(stored)
    return {"": values.view(torch.uint8), "_scale": scale.view(torch.uint8)}


def gpt_oss(stored: Stored, quantization: Quantization) -> Decoded:
    rows, groups = shape = _scale_shape(stored, quantization)
    blocks = stored.values("blocks", [torch.uint8], (rows, groups, 16), (1, 32))
    scale = stored.scales("scales", shape, dtypes=[torch.uint8, _E8M0])
    return {"": blocks.flatten(1)[:, : math.ceil(stored.depth / 2)], "_scale": scale.view(torch.uint8)}


def nvfp4(stored: Stored, quantization: Quantization) -> Decoded:
    """ModelOpt multiplies by its overall scale, and compressed-tensors divides by its own."""
    scale = stored.scales("weight_scale", _scale_shape(stored, quantization), dtypes=[_E4M3])
    overall = 1 / stored.scalar("weight_global_scale") if "weight_packed" in stored else stored.scalar("weight_scale_2")
    if unused := {"input_scale", "input_global_scale"} & stored.module.tensors.keys():
        stored.used |= unused
        warnings.warn(f"nvfp4 leaves activations as they are, so each {min(unused)} is unused", stacklevel=1)
    return {"": _fp4_pairs(stored).view(torch.uint8), "_scale": scale.view(torch.uint8), "_global": overall}


def packed_words(stored: Stored, quantization: Quantization) -> Decoded:
    """compressed-tensors' integers: words along the columns, and zero points in words along the rows."""
    bits, (rows, groups) = _bits(quantization), _scale_shape(stored, quantization)
    if "weight_shape" in stored and stored.read("weight_shape", INTEGERS, (2,)).tolist() != [rows, stored.depth]:
        raise ValueError(f"{stored.where('weight_shape')} must hold {[rows, stored.depth]}, by the config")
    shape = rows, _words(stored.depth, bits)
    codes = unpack_words(stored.values("weight_packed", [torch.int32], shape, (1, 32 // bits)), bits)
    zeros = None
    if quantization.zero_points:
        words = stored.read("weight_zero_point", [torch.int32], (_words(rows, bits), groups))
        zeros = unpack_words(words.T, bits)[:, :rows].T
    scale = stored.scales("weight_scale", (rows, groups), *[(1,), ()] * (groups == 1)).expand(rows, groups)
    return _integers(stored, quantization, codes, zeros, scale) | _group_index(stored, "weight_g_idx", quantization)


def gptq(stored: Stored, quantization: Quantization, less_one: str | None) -> Decoded:
    """The format's first version takes one from each zero point: by "field", or by "word", where a 0 borrows."""
    bits, (rows, groups) = _bits(quantization), _scale_shape(stored, quantization)
    shape = _words(stored.depth, bits), rows
    codes = unpack_words(stored.values("qweight", [torch.int32], shape, (1, 32 // bits), flipped=True).T, bits)
    words = stored.read("qzeros", [torch.int32], (groups, _words(rows, bits)))
    if less_one == "word":
        words = (words.long() + (2**32 - 1) // (2**bits - 1)).int()
    zeros = (unpack_words(words, bits)[:, :rows].T + (less_one == "field")) & (2**bits - 1)
    scale = stored.scales("scales", (groups, rows)).T
    return _integers(stored, quantization, codes, zeros, scale) | _group_index(stored, "g_idx", quantization)


def awq(stored: Stored, quantization: Quantization) -> Decoded:
    rows, groups = _scale_shape(stored, quantization)
    scale = stored.scales("scales", (groups, rows)).T
    weight_words = stored.values("qweight", [torch.int32], (stored.depth, _words(rows, 4)), (8, 1), flipped=True)
    zero_words = stored.read("qzeros", [torch.int32], (groups, _words(rows, 4)))
    codes, zeros = (unpack_awq_words(words)[:, :rows].T for words in (weight_words, zero_words))
    return _integers(stored, quantization, codes, zeros, scale)


def modelslim_w4a8(stored: Stored, quantization: Quantization) -> Decoded:
    """Two's complement, in pairs along the rows. Older versions give each value a byte."""
    rows, groups = _scale_shape(stored, quantization)
    together = 1 if stored.shape("weight") == (rows, stored.depth) else 2
    values = stored.values("weight", [torch.int8], (rows // together, stored.depth), (together, 1))
    if together == 2:
        values = torch.stack([values << 4 >> 4, values >> 4], 1).flatten(0, 1)
    if values.min() < -8 or values.max() > 7:
        raise ValueError(f"{stored.where('weight')} holds a value that does not fit 4 bits")
    scale = stored.scales("weight_scale", (rows, 1), (rows,)).float().reshape(rows, 1)
    if quantization.group_size != "channel":
        scale = scale * stored.scales("weight_scale_second", (rows, groups)).float()
    _expect_zeros(stored, "weight_offset", "weight_offset_second")
    stored.used.add("scale_bias")  # the weights' own row sums, which one of Ascend's operators wants
    return {"": pack_nibbles(values + 8), "_scale": scale}


def is_out_of_order(stored: Stored, quantization: Quantization) -> bool:
    """Whether the matrix has a group index that is not just runs of columns."""
    in_order = torch.arange(stored.depth) // quantization.group_width(stored.depth)
    indices = (stored.read(key, INTEGERS, (stored.depth,)) for key in ("g_idx", "weight_g_idx") if key in stored)
    return any((index != in_order).any() for index in indices)


def _group_index(stored: Stored, key: str, quantization: Quantization) -> Decoded:
    index = torch.arange(stored.depth) // quantization.group_width(stored.depth)
    groups = int(index[-1]) + 1
    if key in stored:
        index = stored.read(key, INTEGERS, (stored.depth,))
    if index.min() < 0 or index.max() >= groups:
        raise ValueError(f"{stored.where(key)} names a group outside 0 to {groups - 1}")
    return {"_group_index": index.to(torch.int16)[None]} if quantization.group_index else {}


def _integers(
    stored: Stored, quantization: Quantization, codes: torch.Tensor, zeros: torch.Tensor | None, scale: torch.Tensor
) -> Decoded:
    """From unsigned codes and zero points, as bytes."""
    middle, codes = 2 ** (_bits(quantization) - 1), codes[:, : stored.depth]
    decoded = {"": pack_nibbles(codes) if middle == 8 else (codes - middle).view(torch.int8), "_scale": scale}
    if zeros is not None and quantization.zero_points:
        decoded["_zero"] = (zeros - middle).view(torch.int8)
    elif zeros is not None and (zeros != middle).any():
        raise ValueError(f"{stored.where('qzeros')} holds zero points, but the config says that there are none")
    return decoded


def _fp8_bytes(stored: Stored) -> torch.Tensor:
    codes = stored.values("weight", [_E4M3], (stored.rows, stored.depth)).view(torch.uint8)
    if has_e4m3_nan(codes):
        raise ValueError(f"{stored.where('weight')} holds NaN")
    return codes


def _fp4_pairs(stored: Stored) -> torch.Tensor:
    key = "weight_packed" if "weight_packed" in stored else "weight"
    return stored.values(key, [torch.uint8, torch.int8], (stored.rows, math.ceil(stored.depth / 2)), (1, 2))


def _expect_zeros(stored: Stored, *keys: str) -> None:
    for key in keys:
        if key in stored and stored.read(key, [stored.dtype(key)], stored.shape(key)).float().any():
            raise ValueError(f"{stored.where(key)} is not all zeros, and this format has no zero points")


def _scale_shape(stored: Stored, quantization: Quantization) -> tuple[int, ...]:
    return layouts(quantization, Matrix(1, stored.rows, stored.depth))["_scale"].shape


def _bits(quantization: Quantization) -> int:
    return ELEMENTS[quantization.format.weights.element].bits


def _words(count: int, bits: int) -> int:
    return math.ceil(count * bits / 32)
