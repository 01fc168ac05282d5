"""Unpacking weights 32 bits at a time, so that each instruction converts every value in a register.

A shift and a mask move values that are not adjacent in a word into one register, which permutes the weights along K.
Undoing that would cost instructions. The activations get the same permutation instead, which preserves the dot product.
"""

from dataclasses import dataclass

import triton
import triton.language as tl


@dataclass(frozen=True)
class KPermutation:
    """The order along K in which the MMA receives unpacked words.

    A word becomes `registers` registers of `values` values each. `threads` threads share a row and take one word each.
    The MMA sees their first registers, then their second ones, and so on. With one thread, a word's values stay
    together.
    """

    registers: int
    values: int
    threads: int

    @property
    def period(self) -> int:
        return self.threads * self.registers * self.values


@triton.jit
def as_operand(unpacked: tl.tensor, PERMUTATION: tl.constexpr) -> tl.tensor:
    """Reshape [n, words, registers, values] to [n, K] in PERMUTATION's order. No data moves between threads."""
    N: tl.constexpr = unpacked.shape[0]
    REGISTERS: tl.constexpr = PERMUTATION.registers
    VALUES: tl.constexpr = PERMUTATION.values
    THREADS: tl.constexpr = PERMUTATION.threads
    periods = tl.reshape(unpacked, [N, unpacked.shape[1] // THREADS, THREADS, REGISTERS, VALUES])
    return tl.reshape(tl.permute(periods, 0, 1, 3, 2, 4), [N, unpacked.shape[1] * REGISTERS * VALUES])


@triton.jit
def permute_k(rows: tl.tensor, PERMUTATION: tl.constexpr) -> tl.tensor:
    """Permute [n, K] from the stored order to PERMUTATION's order."""
    REGISTERS: tl.constexpr = PERMUTATION.registers
    VALUES: tl.constexpr = PERMUTATION.values
    THREADS: tl.constexpr = PERMUTATION.threads
    periods = tl.reshape(rows, [rows.shape[0], rows.shape[1] // PERMUTATION.period, THREADS, VALUES, REGISTERS])
    return tl.reshape(tl.permute(periods, 0, 1, 4, 2, 3), rows.shape)


@triton.jit
def to_floats(
    words: tl.tensor, zeros: tl.tensor | None, opaque_zero: tl.tensor, ELEMENT: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    """Unpack int32 [n, words] to [n, words, registers, 2] in a 16-bit TYPE.

    The results are exactly the values divided by `exponent_bias_factor`, minus `zeros` [n, words].

    `opaque_zero` is a 0 that the compiler cannot fold. Adding it keeps a mask in a register, so that masking and
    setting bits fuse into one instruction, which can take only one immediate operand.
    """
    IS_BFLOAT16: tl.constexpr = tl.bfloat16 == TYPE
    BITS: tl.constexpr = 4 if ELEMENT == "int4" or ELEMENT == "e2m1" else 8
    register = tl.arange(0, 16 // BITS)[None, None, :]
    words = words[:, :, None]
    if ELEMENT == "int4" or ELEMENT == "int8":
        low = words >> register * BITS
        if ELEMENT == "int4":  # the code becomes the low bits of a float whose ULP is 1
            values = split_halves(low & (0x000F000F + opaque_zero) | (0x43004300 if IS_BFLOAT16 else 0x64006400), TYPE)
            offset = tl.full([1], 128 + 8 if IS_BFLOAT16 else 1024 + 8, tl.float32)
        elif IS_BFLOAT16:  # only 7 bits fit the mantissa, so the sign bit selects what to subtract: 128 or 256
            values = split_halves(low & (0x007F007F + opaque_zero) | 0x43004300, TYPE)
            values -= split_halves(low & (0x00800080 + opaque_zero) | 0x43004300, TYPE)
            offset = tl.zeros([1], tl.float32)
        else:
            values = split_halves(low & (0x00FF00FF + opaque_zero) ^ 0x64806480, TYPE)
            offset = tl.full([1], 1024 + 128, tl.float32)
        if zeros is not None:
            values -= (zeros.to(tl.float32) + offset).to(TYPE)[:, :, None, None]
        else:
            values -= offset.to(TYPE)
    elif ELEMENT == "e2m1" and IS_BFLOAT16:  # one multiply places both the sign and the other three bits
        odd = register % 2 * 4
        values = split_halves((words >> register // 2 * 8 & 0x000F000F << odd) * (0x1040 >> odd) & -0x7E3F7E40, TYPE)
    else:  # the exponent goes into the low bits of the wider exponent, so subnormals stay subnormal
        WIDER: tl.constexpr = (8 if IS_BFLOAT16 else 5) - BITS // 2
        MAGNITUDE: tl.constexpr = (0x70007000 if BITS == 4 else 0x7F007F00) >> WIDER
        high = words << 16 - BITS - register * BITS
        values = split_halves(high & (-0x7FFF8000 + opaque_zero) | high >> WIDER & MAGNITUDE, TYPE)
    return values


@triton.constexpr_function
def exponent_bias_factor(element: str, dtype: tl.dtype) -> float:
    """Return the factor that `to_floats` omits: 2 to the difference between the two types' exponent biases."""
    bias = {"e2m1": 1, "e4m3": 7}.get(element)
    return 1.0 if bias is None else 2.0 ** ((127 if dtype == tl.bfloat16 else 15) - bias)


@triton.jit
def to_float32(words: tl.tensor, opaque_zero: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """Unpack int32 [n, words] to float32 [n, K] in stored order, divided by float16's `exponent_bias_factor`."""
    # Each code stays in place, under an exponent that makes its lowest bit worth 1.
    if ELEMENT == "int4" or ELEMENT == "int8":
        BITS: tl.constexpr = 4 if ELEMENT == "int4" else 8
        bit = tl.arange(0, 32 // BITS)[None, None, :] * BITS
        zero = (150 - bit % 16) << 23 | (1 << BITS - 1) << bit % 16
        codes = words[:, :, None] >> bit // 16 * 16 & ((((1 << BITS) - 1) << bit % 16) + opaque_zero)
        codes ^= (150 - bit % 16) << 23 if ELEMENT == "int4" else zero
        values = codes.to(tl.float32, bitcast=True) - zero.to(tl.float32, bitcast=True)
    else:
        values = tl.permute(to_floats(words, None, opaque_zero, ELEMENT, tl.float16).to(tl.float32), 0, 1, 3, 2)
    return tl.reshape(values, [words.shape[0], values.numel // words.shape[0]])


@triton.jit
def to_bytes(words: tl.tensor, zeros: tl.tensor | None, opaque_zero: tl.tensor) -> tl.tensor:
    """Unpack int4 codes in int32 [n, words] to int8 [n, words, 2, 4], minus `zeros` [n, words]."""
    codes = words[:, :, None] >> tl.arange(0, 2)[None, None, :] * 4 & (0x0F0F0F0F + opaque_zero)
    # With 128 added first, no byte borrows from its neighbour.
    codes += 0x78787878 if zeros is None else (120 - zeros[:, :, None].to(tl.int32)) * 0x01010101
    codes ^= -0x7F7F7F80
    even = tl.join(codes.to(tl.int8), (codes >> 16).to(tl.int8))
    odd = tl.join((codes >> 8).to(tl.int8), (codes >> 24).to(tl.int8))
    return tl.reshape(tl.join(even, odd), [words.shape[0], words.shape[1], 2, 4])


@triton.jit
def split_halves(pairs: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    return tl.join(pairs.to(tl.int16).to(TYPE, bitcast=True), (pairs >> 16).to(tl.int16).to(TYPE, bitcast=True))
