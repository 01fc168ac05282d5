"""Unpacking whole words gives every code's exact value, in the order that the rows are given."""

import pytest
import torch

from moe_backends.quantization.elements import ELEMENTS

pytest.importorskip("triton")
import triton
import triton.language as tl

from moe_backends.kernels.quant import unpack

ROWS = 16


@triton.jit
def _unpack(packed, zeros, want, got, reordered, ELEMENT: tl.constexpr, ORDER: tl.constexpr, DEPTH: tl.constexpr):
    TYPE: tl.constexpr = got.dtype.element_ty
    row = tl.arange(0, 16)[:, None]
    place, column = row * 16 + tl.arange(0, 16)[None, :], row * DEPTH + tl.arange(0, DEPTH)[None, :]
    block, nought, expected = tl.load(packed + place), tl.program_id(0), tl.load(want + column)
    points = None
    if zeros is not None:
        points = tl.load(zeros + place)
    if ORDER is None:
        values = unpack.to_float32(block, nought, ELEMENT) * unpack.unit(ELEMENT, tl.float16)
    else:
        expected = unpack.reorder(expected, ORDER)
        if tl.int8 == TYPE:
            values = unpack.as_operand(unpack.to_bytes(block, points, nought), ORDER)
        else:
            values = unpack.to_floats(block, points, nought, ELEMENT, TYPE)
            values = unpack.as_operand(values * tl.full([1], unpack.unit(ELEMENT, TYPE), TYPE), ORDER)
    tl.store(got + column, values)
    tl.store(reordered + column, expected)


CASES = [
    *((element, dtype, False) for element in ELEMENTS for dtype in (torch.bfloat16, torch.float16, torch.float32)),
    *((element, dtype, True) for element in ("int4", "int8") for dtype in (torch.bfloat16, torch.float16)),
    ("int4", torch.int8, False),
    ("int4", torch.int8, True),
]


@pytest.mark.parametrize(("name", "dtype", "with_zeros"), CASES, ids=str)
@pytest.mark.parametrize("threads", [1, 4])
def test_every_byte_in_every_place(kernels, name, dtype, with_zeros, threads):
    element = ELEMENTS[name]
    per_word, per_register = 32 // element.bits, 4 // dtype.itemsize
    codes = torch.stack([torch.randperm(256) for _ in range(4)], 1).to(torch.uint8).view(ROWS, 64)
    if name == "e4m3":  # a loaded weight is never NaN
        codes[codes & 0x7F == 0x7F] = 0
    want, zeros = element.decode(codes.view(element.storage)), None
    if with_zeros:
        zeros = torch.randint(int(element.min), int(element.max) + 1, (ROWS, 16), dtype=torch.int8)
        want, zeros = want - zeros.repeat_interleave(per_word, 1), zeros.to(kernels.device)
    order = unpack.Order(per_word // per_register, per_register, threads) if per_register > 1 else None
    want = want.to(kernels.device)
    got, reordered = torch.empty_like(want, dtype=dtype), torch.empty_like(want)
    packed = codes.view(torch.int32).to(kernels.device)
    _unpack[(1,)](packed, zeros, want, got, reordered, name, order, want.shape[1])
    assert torch.equal(got.float(), reordered)
    assert torch.equal(reordered.sort().values, want.sort().values)
