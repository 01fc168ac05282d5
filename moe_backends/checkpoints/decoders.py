"""Decoders, which convert one matrix from a library's checkpoint format to the canonical packing, with no loss.

A decoder returns the tensors of `quantization.packing` for one part, plus "_input_scale" [1] with static activations.
"""

import math
import warnings

import torch

from moe_backends.base.checks import FLOATS, INTEGERS
from moe_backends.checkpoints.module_format import Decoded
from moe_backends.checkpoints.stored import StoredMatrix
from moe_backends.quantization.elements import ELEMENTS, decode_e8m0, pack_nibbles
from moe_backends.quantization.formats import Quantization
from moe_backends.quantization.packing import Matrix, layouts
from moe_backends.quantization.repack import has_e4m3_nan, unpack_awq_words, unpack_words, word_bytes

_E4M3, _E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
_SCALE_KEYS = ("weight_scale", "weight_scale_inv", "scale")  # each is a multiplier, even "weight_scale_inv"
_INPUT_SCALE_KEYS = {"input_scale", "input_global_scale", "input_scale_2", "input_zero_point"}


def float_scaled(stored: StoredMatrix, quantization: Quantization) -> Decoded:
    """Decode FP8 or int8 weights with float scales, as in block FP8, compressed-tensors and ModelOpt."""
    is_fp8, rows = quantization.format.weights.element == "e4m3", stored.rows
    values = _fp8_bytes(stored) if is_fp8 else stored.values("weight", [torch.int8], (rows, stored.depth))
    shape = scale_shape(stored, quantization)
    is_block = quantization.name == "fp8-block"
    key = stored.first_present(*_SCALE_KEYS) or ("weight_scale_inv" if is_block else "weight_scale")
    if is_block:
        scale = stored.scales(key, shape, (shape[0], 1, shape[1], 1), dtypes=[*FLOATS, _E8M0]).float().reshape(shape)
    else:
        scale = stored.scales(key, shape, (rows,), (1,), (), (1, 1))
        scale = scale.reshape(-1, shape[1]).expand(shape)
    decoded = {"": values, "_scale": scale}
    if quantization.static_activations:
        decoded["_input_scale"] = stored.scalar(stored.first_present("activation_scale") or "input_scale")
    _expect_zeros(stored, "weight_offset", "weight_zero_point")
    return decoded


def microscaled(stored: StoredMatrix, quantization: Quantization) -> Decoded:
    """Decode MXFP8 or MXFP4, as in compressed-tensors, msModelSlim, and block FP8 checkpoints with FP4 experts."""
    shape = scale_shape(stored, quantization)
    key = stored.first_present(*_SCALE_KEYS) or "weight_scale"
    scale = stored.scales(key, shape, dtypes=[torch.uint8, _E8M0, *FLOATS])
    if scale.dtype in FLOATS:
        exact, scale = scale.float(), (scale.float().view(torch.int32) >> 23).to(torch.uint8)
        if not torch.equal(decode_e8m0(scale), exact):
            raise ValueError(f"{stored.where(key)} holds a scale that is not a power of two, as an MX scale must be")
    values = _fp8_bytes(stored) if quantization.name == "mxfp8" else _fp4_pairs(stored)
    return {"": values.view(torch.uint8), "_scale": scale.view(torch.uint8)}


def gpt_oss(stored: StoredMatrix, quantization: Quantization) -> Decoded:
    """Decode gpt-oss's MXFP4, which stores each group of 32 values as a block of 16 bytes."""
    rows, groups = shape = scale_shape(stored, quantization)
    blocks = stored.values("blocks", [torch.uint8], (rows, groups, 16), (1, 32))
    scale = stored.scales("scales", shape, dtypes=[torch.uint8, _E8M0])
    return {"": blocks.flatten(1)[:, : math.ceil(stored.depth / 2)], "_scale": scale.view(torch.uint8)}


def nvfp4(stored: StoredMatrix, quantization: Quantization) -> Decoded:
    """Decode NVFP4. ModelOpt stores the global scales as multipliers, and compressed-tensors as divisors."""
    scale = stored.scales("weight_scale", scale_shape(stored, quantization), dtypes=[_E4M3])
    is_divisor = "weight_packed" in stored
    global_scale = 1 / stored.scalar("weight_global_scale") if is_divisor else stored.scalar("weight_scale_2")
    decoded = {"": _fp4_pairs(stored).view(torch.uint8), "_scale": scale.view(torch.uint8), "_global": global_scale}
    if not quantization.static_activations:
        skip_input_scales(stored, quantization)
    elif "input_global_scale" in stored:
        decoded["_input_scale"] = 1 / stored.scalar("input_global_scale")
    else:
        decoded["_input_scale"] = stored.scalar(stored.first_present("input_scale_2") or "input_scale")
    return decoded


def pack_quantized(stored: StoredMatrix, quantization: Quantization) -> Decoded:
    """Decode compressed-tensors' "pack-quantized": weights are packed along the columns, zero points along the rows."""
    bits, (rows, groups) = _bits(quantization), scale_shape(stored, quantization)
    if "weight_shape" in stored and stored.read("weight_shape", INTEGERS, (2,)).tolist() != [rows, stored.depth]:
        raise ValueError(f"{stored.where('weight_shape')} must hold {[rows, stored.depth]} to match the config")
    shape = rows, _num_words(stored.depth, bits)
    weight, zeros = (
        _from_words(stored, stored.values("weight_packed", [torch.int32], shape, (1, 32 // bits)), bits),
        None,
    )
    if quantization.zero_points:
        words = stored.read("weight_zero_point", [torch.int32], (_num_words(rows, bits), groups))
        zeros = unpack_words(words.T, bits)[:, :rows].T
    scale = stored.scales("weight_scale", (rows, groups), *[(1,), ()] * (groups == 1)).expand(rows, groups)
    return _with_zeros(stored, quantization, weight, zeros, scale) | _group_index(stored, "weight_g_idx", quantization)


def gptq(stored: StoredMatrix, quantization: Quantization, bits: int, zero_offset: str | None) -> Decoded:
    """Decode GPTQ, in which weights are packed along the columns and zero points along the rows.

    Version 1 stores each zero point minus one, and `zero_offset` says how the writer subtracted it: from each "field"
    alone, or from the whole "word", so that a zero point of 0 borrows from the next. It is None for version 2.
    """
    rows, groups = scale_shape(stored, quantization)
    shape, is_aligned = (_num_words(stored.depth, bits), rows), 32 % bits == 0  # a code of 3 bits may span two words
    if is_aligned:
        words = stored.values("qweight", [torch.int32], shape, (1, 32 // bits), columns_first=True)
    else:
        words = stored.read("qweight", [torch.int32], shape)
    weight = _from_words(stored, words.T, bits)
    words = stored.read("qzeros", [torch.int32], (groups, _num_words(rows, bits)))
    if is_by_word := zero_offset == "word" and is_aligned:
        words = (words.long() + (2**32 - 1) // (2**bits - 1)).int()
    zeros = (unpack_words(words, bits)[:, :rows].T + (zero_offset is not None and not is_by_word)) & (2**bits - 1)
    zeros, scale = _widened(zeros, bits), stored.scales("scales", (groups, rows)).T
    return _with_zeros(stored, quantization, weight, zeros, scale) | _group_index(stored, "g_idx", quantization)


def awq(stored: StoredMatrix, quantization: Quantization) -> Decoded:
    """Decode AWQ's GEMM packing, in which weights and zero points are both packed along the rows."""
    rows, groups = scale_shape(stored, quantization)
    scale = stored.scales("scales", (groups, rows)).T
    weight_words = stored.values(
        "qweight", [torch.int32], (stored.depth, _num_words(rows, 4)), (8, 1), columns_first=True
    )
    zero_words = stored.read("qzeros", [torch.int32], (groups, _num_words(rows, 4)))
    codes, zeros = (unpack_awq_words(words)[:, :rows].T for words in (weight_words, zero_words))
    return integers(stored, quantization, codes, zeros, scale)


def modelslim_w4a8(stored: StoredMatrix, quantization: Quantization) -> Decoded:
    """Decode msModelSlim's two's-complement int4. Two rows share a byte, except in files from older versions."""
    rows, groups = scale_shape(stored, quantization)
    per_byte = 1 if stored.shape("weight") == (rows, stored.depth) else 2
    values = stored.values("weight", [torch.int8], (rows // per_byte, stored.depth), (per_byte, 1))
    if per_byte == 2:
        values = torch.stack([values << 4 >> 4, values >> 4], 1).flatten(0, 1)
    if values.min() < -8 or values.max() > 7:
        raise ValueError(f"{stored.where('weight')} holds a value that does not fit in 4 bits")
    scale = stored.scales("weight_scale", (rows, 1), (rows,)).float().reshape(rows, 1)
    if quantization.group_size != "channel":
        scale = scale * stored.scales("weight_scale_second", (rows, groups)).float()
    _expect_zeros(stored, "weight_offset", "weight_offset_second")
    stored.used.add("scale_bias")  # safe to skip: it is the weights' row sums, precomputed for an Ascend operator
    return {"": pack_nibbles(values + 8), "_scale": scale}


def skip_input_scales(stored: StoredMatrix, quantization: Quantization) -> None:
    """Warn of the calibrated scales of the module's input, for a format that does not use them."""
    if unused := _INPUT_SCALE_KEYS & stored.module.tensors.keys():
        stored.used |= unused
        how = (
            "scales activations by their own range" if quantization.format.inputs else "leaves activations unquantized"
        )
        cure = '; experts use theirs with quantization="w4a4-nvfp4"' if quantization.name == "nvfp4" else ""
        warnings.warn(f"{quantization.name} {how}, so each {min(unused)} is unused{cure}", stacklevel=1)


def has_input_scale(stored: StoredMatrix) -> bool:
    return stored.first_present(*_INPUT_SCALE_KEYS) is not None


def has_activation_order(stored: StoredMatrix, quantization: Quantization) -> bool:
    """Return whether the matrix has a group index that differs from consecutive groups of columns."""
    in_order = torch.arange(stored.depth) // quantization.group_width(stored.depth)
    indices = (stored.read(key, INTEGERS, (stored.depth,)) for key in ("g_idx", "weight_g_idx") if key in stored)
    return any((index != in_order).any() for index in indices)


def _group_index(stored: StoredMatrix, key: str, quantization: Quantization) -> Decoded:
    index = torch.arange(stored.depth) // quantization.group_width(stored.depth)
    groups = int(index[-1]) + 1
    if key in stored:
        index = stored.read(key, INTEGERS, (stored.depth,))
    if index.min() < 0 or index.max() >= groups:
        raise ValueError(f"{stored.where(key)} names a group outside 0 to {groups - 1}")
    return {"_group_index": index.to(torch.int16)[None]} if quantization.group_index else {}


def integers(
    stored: StoredMatrix,
    quantization: Quantization,
    codes: torch.Tensor,
    zeros: torch.Tensor | None,
    scale: torch.Tensor,
    zero_key: str = "qzeros",
) -> Decoded:
    """Return the canonical packing of unsigned weight codes and zero points, which are given one per byte."""
    return _with_zeros(stored, quantization, _packed(stored, codes, _bits(quantization)), zeros, scale, zero_key)


def _from_words(stored: StoredMatrix, words: torch.Tensor, bits: int) -> torch.Tensor:
    """Return the canonical packing of unsigned codes that are packed along the rows of int32 `words`."""
    if bits == 4 and stored.depth % 2 == 0:  # unpacking them would take most of the time of loading a model
        return word_bytes(words)[:, : stored.depth // 2]
    return _packed(stored, _widened(unpack_words(words, bits), bits), max(bits, 4))


def _widened(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Shift codes of under 4 bits, so that their middle code becomes that of 4 bits."""
    return codes + 8 - 2 ** (bits - 1) if bits < 4 else codes


def _packed(stored: StoredMatrix, codes: torch.Tensor, bits: int) -> torch.Tensor:
    codes = codes[:, : stored.depth]
    return pack_nibbles(codes) if bits == 4 else (codes - 128).view(torch.int8)


def _with_zeros(
    stored: StoredMatrix,
    quantization: Quantization,
    weight: torch.Tensor,
    zeros: torch.Tensor | None,
    scale: torch.Tensor,
    zero_key: str = "qzeros",
) -> Decoded:
    offset, decoded = 2 ** (_bits(quantization) - 1), {"": weight, "_scale": scale}
    if zeros is not None and quantization.zero_points:
        decoded["_zero"] = (zeros - offset).view(torch.int8)
    elif zeros is not None and (zeros != offset).any():
        raise ValueError(f"{stored.where(zero_key)} holds zero points, but the config says that there are none")
    return decoded


def _fp8_bytes(stored: StoredMatrix) -> torch.Tensor:
    codes = stored.values("weight", [_E4M3], (stored.rows, stored.depth)).view(torch.uint8)
    if has_e4m3_nan(codes):
        raise ValueError(f"{stored.where('weight')} holds NaN")
    return codes


def _fp4_pairs(stored: StoredMatrix) -> torch.Tensor:
    key = "weight_packed" if "weight_packed" in stored else "weight"
    return stored.values(key, [torch.uint8, torch.int8], (stored.rows, math.ceil(stored.depth / 2)), (1, 2))


def _expect_zeros(stored: StoredMatrix, *keys: str) -> None:
    for key in keys:
        if key in stored and stored.read(key, [stored.dtype(key)], stored.shape(key)).float().any():
            raise ValueError(f"{stored.where(key)} is not all zeros, and this format has no zero points")


def scale_shape(stored: StoredMatrix, quantization: Quantization) -> tuple[int, ...]:
    return layouts(quantization, Matrix(1, stored.rows, stored.depth))["_scale"].shape


def _bits(quantization: Quantization) -> int:
    return ELEMENTS[quantization.format.weights.element].bits


def _num_words(count: int, bits: int) -> int:
    return math.ceil(count * bits / 32)
