"""Unpacking whole words gives every code's exact value, in the order into which the activations are permuted."""

import pytest
import torch

from moe_backends.quantization.elements import ELEMENTS

pytest.importorskip("triton")
import triton
import triton.language as tl

from moe_backends.kernels.quant import unpack

ROWS = 16


@triton.jit
def _unpack(
    packed, zeros, want, got, permuted, ELEMENT: tl.constexpr, PERMUTATION: tl.constexpr, BLOCK_K: tl.constexpr
):
    TYPE: tl.constexpr = got.dtype.element_ty
    row = tl.arange(0, 16)[:, None]
    offset, column = row * 16 + tl.arange(0, 16)[None, :], row * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    block, opaque_zero, expected = tl.load(packed + offset), tl.program_id(0), tl.load(want + column)
    points = None
    if zeros is not None:
        points = tl.load(zeros + offset)
    if PERMUTATION is None:
        values = unpack.to_float32(block, opaque_zero, ELEMENT) * unpack.exponent_bias_factor(ELEMENT, tl.float16)
    else:
        expected = unpack.permute_k(expected, PERMUTATION)
        if tl.int8 == TYPE:
            values = unpack.as_operand(unpack.to_bytes(block, points, opaque_zero), PERMUTATION)
        else:
            values = unpack.to_floats(block, points, opaque_zero, ELEMENT, TYPE)
            values = unpack.as_operand(
                values * tl.full([1], unpack.exponent_bias_factor(ELEMENT, TYPE), TYPE), PERMUTATION
            )
    tl.store(got + column, values)
    tl.store(permuted + column, expected)


CASES = [
    *((element, dtype, False) for element in ELEMENTS for dtype in (torch.bfloat16, torch.float16, torch.float32)),
    *((element, dtype, True) for element in ("int4", "int8") for dtype in (torch.bfloat16, torch.float16)),
    ("int4", torch.int8, False),
    ("int4", torch.int8, True),
]


@pytest.mark.parametrize(("name", "dtype", "with_zeros"), CASES, ids=str)
@pytest.mark.parametrize("threads", [1, 4])
def test_every_byte_at_every_offset(kernels, name, dtype, with_zeros, threads):
    element = ELEMENTS[name]
    per_word, per_register = 32 // element.bits, 4 // dtype.itemsize
    codes = torch.stack([torch.randperm(256) for _ in range(4)], 1).to(torch.uint8).view(ROWS, 64)
    if name == "e4m3":  # a loaded weight is never NaN
        codes[codes & 0x7F == 0x7F] = 0
    want, zeros = element.decode(codes.view(element.storage)), None
    if with_zeros:
        zeros = torch.randint(int(element.min), int(element.max) + 1, (ROWS, 16), dtype=torch.int8)
        want, zeros = want - zeros.repeat_interleave(per_word, 1), zeros.to(kernels.device)
    permutation = unpack.KPermutation(per_word // per_register, per_register, threads) if per_register > 1 else None
    want = want.to(kernels.device)
    got, permuted = torch.empty_like(want, dtype=dtype), torch.empty_like(want)
    packed = codes.view(torch.int32).to(kernels.device)
    _unpack[(1,)](packed, zeros, want, got, permuted, name, permutation, want.shape[1])
    assert torch.equal(got.float(), permuted)
    assert torch.equal(permuted.sort().values, want.sort().values)
