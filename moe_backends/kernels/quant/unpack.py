"""Unpacking weights 32 bits at a time, so that each instruction serves every value in a register.

A shift and a mask take values that lie apart in a word and leave them side by side in a register. The weights are
left in that order. A sum does not care, so the rows that they multiply are stored in the same order instead.
"""

from dataclasses import dataclass

import triton
import triton.language as tl


@dataclass(frozen=True)
class Order:
    """The order along the depth in which a matrix instruction gets unpacked words.

    A word becomes `registers` registers of `values` each. Where `threads` share a row and take a word each, the
    instruction sees their first registers, then their second ones, and so on. With 1 a word's values stay together.
    """

    registers: int
    values: int
    threads: int

    @property
    def period(self) -> int:
        return self.threads * self.registers * self.values


@triton.jit
def as_operand(unpacked: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    """[n, words, registers, values] to [n, depth] in ORDER, which moves nothing between threads."""
    N: tl.constexpr = unpacked.shape[0]
    REGISTERS: tl.constexpr = ORDER.registers
    VALUES: tl.constexpr = ORDER.values
    THREADS: tl.constexpr = ORDER.threads
    periods = tl.reshape(unpacked, [N, unpacked.shape[1] // THREADS, THREADS, REGISTERS, VALUES])
    return tl.reshape(tl.permute(periods, 0, 1, 3, 2, 4), [N, unpacked.shape[1] * REGISTERS * VALUES])


@triton.jit
def reorder(rows: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    """[n, depth] from the stored order to ORDER."""
    REGISTERS: tl.constexpr = ORDER.registers
    VALUES: tl.constexpr = ORDER.values
    THREADS: tl.constexpr = ORDER.threads
    periods = tl.reshape(rows, [rows.shape[0], rows.shape[1] // ORDER.period, THREADS, VALUES, REGISTERS])
    return tl.reshape(tl.permute(periods, 0, 1, 4, 2, 3), rows.shape)


@triton.jit
def to_floats(
    words: tl.tensor, zeros: tl.tensor | None, nought: tl.tensor, ELEMENT: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    """int32 [n, words] to [n, words, registers, 2] in a 16-bit TYPE: exactly the values over `unit`, less `zeros`.

    `zeros` is [n, words]. `nought` is a 0 that the compiler cannot see. It keeps a mask in a register, so that
    masking and setting bits is one instruction, which has room for only one constant.
    """
    IS_BRAIN: tl.constexpr = tl.bfloat16 == TYPE
    BITS: tl.constexpr = 4 if ELEMENT == "int4" or ELEMENT == "e2m1" else 8
    register = tl.arange(0, 16 // BITS)[None, None, :]
    words = words[:, :, None]
    if ELEMENT == "int4" or ELEMENT == "int8":
        low = words >> register * BITS
        if ELEMENT == "int4":  # as the last bits of a float whose last bit is 1
            values = _halves(low & (0x000F000F + nought) | (0x43004300 if IS_BRAIN else 0x64006400), TYPE)
            offset = tl.full([1], 128 + 8 if IS_BRAIN else 1024 + 8, tl.float32)
        elif IS_BRAIN:  # only 7 bits fit, so the sign becomes what is subtracted: 128 or 256
            values = _halves(low & (0x007F007F + nought) | 0x43004300, TYPE)
            values -= _halves(low & (0x00800080 + nought) | 0x43004300, TYPE)
            offset = tl.zeros([1], tl.float32)
        else:
            values = _halves(low & (0x00FF00FF + nought) ^ 0x64806480, TYPE)
            offset = tl.full([1], 1024 + 128, tl.float32)
        if zeros is not None:
            values -= (zeros.to(tl.float32) + offset).to(TYPE)[:, :, None, None]
        else:
            values -= offset.to(TYPE)
    elif ELEMENT == "e2m1" and IS_BRAIN:  # one product makes two copies: of the sign, and of the other bits
        odd = register % 2 * 4
        values = _halves((words >> register // 2 * 8 & 0x000F000F << odd) * (0x1040 >> odd) & -0x7E3F7E40, TYPE)
    else:  # the exponent goes to the low end of the wider one, so subnormals stay subnormal
        WIDER: tl.constexpr = (8 if IS_BRAIN else 5) - BITS // 2
        MAGNITUDE: tl.constexpr = (0x70007000 if BITS == 4 else 0x7F007F00) >> WIDER
        high = words << 16 - BITS - register * BITS
        values = _halves(high & (-0x7FFF8000 + nought) | high >> WIDER & MAGNITUDE, TYPE)
    return values


@triton.constexpr_function
def unit(element: str, dtype: tl.dtype) -> float:
    """The factor that `to_floats` leaves out: the difference between two exponent biases."""
    bias = {"e2m1": 1, "e4m3": 7}.get(element)
    return 1.0 if bias is None else 2.0 ** ((127 if dtype == tl.bfloat16 else 15) - bias)


@triton.jit
def to_float32(words: tl.tensor, nought: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """int32 [n, words] to [n, depth] in the stored order: exactly the values over float16's `unit`."""
    if ELEMENT == "int4" or ELEMENT == "int8":  # each stays where it is, under the exponent that gives its last bit 1
        BITS: tl.constexpr = 4 if ELEMENT == "int4" else 8
        bit = tl.arange(0, 32 // BITS)[None, None, :] * BITS
        zero = (150 - bit % 16) << 23 | (1 << BITS - 1) << bit % 16
        codes = words[:, :, None] >> bit // 16 * 16 & ((((1 << BITS) - 1) << bit % 16) + nought)
        codes ^= (150 - bit % 16) << 23 if ELEMENT == "int4" else zero
        values = codes.to(tl.float32, bitcast=True) - zero.to(tl.float32, bitcast=True)
    else:
        values = tl.permute(to_floats(words, None, nought, ELEMENT, tl.float16).to(tl.float32), 0, 1, 3, 2)
    return tl.reshape(values, [words.shape[0], values.numel // words.shape[0]])


@triton.jit
def to_bytes(words: tl.tensor, zeros: tl.tensor | None, nought: tl.tensor) -> tl.tensor:
    """int4 in int32 [n, words] to int8 [n, words, 2, 4], less `zeros` [n, words]."""
    codes = words[:, :, None] >> tl.arange(0, 2)[None, None, :] * 4 & (0x0F0F0F0F + nought)
    # With 128 added first, no byte borrows from its neighbour.
    codes += 0x78787878 if zeros is None else (120 - zeros[:, :, None].to(tl.int32)) * 0x01010101
    codes ^= -0x7F7F7F80
    even = tl.join(codes.to(tl.int8), (codes >> 16).to(tl.int8))
    odd = tl.join((codes >> 8).to(tl.int8), (codes >> 24).to(tl.int8))
    return tl.reshape(tl.join(even, odd), [words.shape[0], words.shape[1], 2, 4])


@triton.jit
def _halves(pairs: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    return tl.join(pairs.to(tl.int16).to(TYPE, bitcast=True), (pairs >> 16).to(tl.int16).to(TYPE, bitcast=True))
