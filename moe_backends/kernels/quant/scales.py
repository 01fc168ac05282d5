"""Rounding activations to a format's grid."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from moe_backends.kernels.launch.launcher import ceil_div


@dataclass(frozen=True)
class Rounding:
    """How rows of `depth` values are rounded.

    Attributes:
        group: Values that share a scale; None for the whole row.
        storage: The type that the rounded values are kept in, beside their scales: e8m0 bytes if those are
            powers of two, or else float32. With None they are multiplied out again.
    """

    element: str
    depth: int
    group: int | None
    power_of_two: bool
    storage: torch.dtype | None

    @property
    def groups(self) -> int:
        return ceil_div(self.depth, self.group or self.depth)

    @property
    def per_byte(self) -> int:
        return 2 if self.storage is not None and self.element == "e2m1" else 1


@triton.jit
def nearest(scaled: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """float32 to the element's nearest value, ties to even, by adding a number whose last bit is one gap."""
    MOST: tl.constexpr = 127.0 if ELEMENT == "int8" else 448.0 if ELEMENT == "e4m3" else 6.0
    scaled = tl.clamp(scaled, -MOST, MOST, propagate_nan=tl.PropagateNan.ALL)
    if ELEMENT == "int8":
        shift = 1.5 * 2**23
    else:
        power = _power_below(scaled)
        shift = (
            tl.maximum(power, 2**-6) * (1.5 * 2**20) if ELEMENT == "e4m3" else tl.maximum(power, 1.0) * (1.5 * 2**22)
        )
    return (scaled + shift) - shift


@triton.jit
def to_operand(scaled: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """A cast of values within TYPE's range. FNUZ gets the byte that e4m3fn would have, which there is worth half."""
    return (scaled * 0.5 if tl.float8e4b8 == TYPE else scaled).to(TYPE)


@triton.jit
def pack_e2m1(values: tl.tensor) -> tl.tensor:
    """[n, columns] of `nearest` values to bytes [n, columns / 2], the even column in the low half."""
    size = tl.abs(values)
    codes = tl.minimum(tl.minimum(2 * size, size + 2), size * 0.5 + 4).to(tl.int32) | tl.where(values < 0, 8, 0)
    low, high = tl.split(tl.reshape(codes, [codes.shape[0], codes.shape[1] // 2, 2]))
    return (low | high << 4).to(tl.uint8)


@triton.jit
def _power_below(values: tl.tensor) -> tl.tensor:
    return (values.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def magnitudes(values: tl.tensor) -> tl.tensor:
    """float32 to integers in the order of their sizes, with NaN above all."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scale_for(largest: tl.tensor, R: tl.constexpr) -> tl.tensor:
    """From the highest of a group's `magnitudes`. A scale that is not finite is what carries a NaN through integers."""
    largest = largest.to(tl.float32, bitcast=True)
    if R.power_of_two:
        scale = _power_below(largest) * (2**-8 if R.element == "e4m3" else 2**-2)
    else:
        scale = divide(largest, tl.full([1], 127.0 if R.element == "int8" else 448.0, tl.float32))
    return tl.maximum(scale, 2.0**-126, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def divide(values: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """The nearest float32 to each quotient, so that ties round as on a CPU, at a fraction of `tl.div_rn`'s cost."""
    reciprocal = 1.0 / scale
    quotient = values * reciprocal
    return tl.fma(tl.fma(quotient, -scale, values), reciprocal, quotient)  # the remainder is exact


@triton.jit
def divide_by_static(values: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """As `divide`, within e4m3's range, for a scale that the values may far exceed."""
    return divide(tl.clamp(values, -448.0 * scale, 448.0 * scale, propagate_nan=tl.PropagateNan.ALL), scale)


@triton.jit
def scale_groups(values: tl.tensor, R: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """float32 [n, whole groups] to [n, groups, size] over their scales, and those scales as [n, groups, 1]."""
    SIZE: tl.constexpr = values.shape[1] if R.group is None else R.group
    groups = tl.reshape(values, [values.shape[0], values.shape[1] // SIZE, SIZE])
    scale = scale_for(tl.max(magnitudes(groups), 2, keep_dims=True), R)
    return divide_by_dynamic(groups, scale, R), scale


@triton.jit
def divide_by_dynamic(values: tl.tensor, scale: tl.tensor, R: tl.constexpr) -> tl.tensor:
    """As `divide`, for a scale from `scale_for`."""
    if R.power_of_two:  # negating its exponent inverts it
        scaled = values * (0x7F000000 - scale.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
    else:
        scaled = divide(values, scale)
    return scaled
