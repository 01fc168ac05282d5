"""Computing activation scales, and quantizing activations with them. `ACT` is an `ActQuant`."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from moe_backends.kernels.launch.launcher import ceil_div


@dataclass(frozen=True)
class ActQuant:
    """The quantization of rows of `size_k` activations.

    Attributes:
        group_size: The number of values that share a scale, or None for one scale per row.
        scale: The type of the scales, as in `QuantArgs`.
        storage: The dtype of the quantized values. Their scales are stored separately, as float32 or as bytes. With
            None, the values are dequantized again at once (fake quantization).
        has_global: Each expert has a global scale above the e4m3 ones. The GEMM applies it to its result.
    """

    element: str
    size_k: int
    group_size: int | None
    scale: str
    storage: torch.dtype | None
    has_global: bool = False

    @property
    def power_of_two(self) -> bool:
        return self.scale == "e8m0"

    @property
    def num_groups(self) -> int:
        return ceil_div(self.size_k, self.group_size or self.size_k)

    @property
    def per_byte(self) -> int:
        return 2 if self.storage is not None and self.element == "e2m1" else 1


@triton.jit
def round_to_element(scaled: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """Return float32 values clamped and rounded to the nearest ELEMENT, with ties to even.

    It adds and subtracts a number whose last bit equals the spacing between ELEMENT's values.
    """
    MAX: tl.constexpr = 127.0 if ELEMENT == "int8" else 448.0 if ELEMENT == "e4m3" else 6.0
    scaled = tl.clamp(scaled, -MAX, MAX, propagate_nan=tl.PropagateNan.ALL)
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
    """Cast values within TYPE's range to TYPE. FNUZ gets the e4m3fn byte, which it reads as half the value."""
    return (scaled * 0.5 if tl.float8e4b8 == TYPE else scaled).to(TYPE)


@triton.jit
def pack_e2m1(values: tl.tensor) -> tl.tensor:
    """Pack rounded values [n, columns] into bytes [n, columns / 2], with the even column in the low nibble."""
    size = tl.abs(values)
    codes = tl.minimum(tl.minimum(2 * size, size + 2), size * 0.5 + 4).to(tl.int32) | tl.where(values < 0, 8, 0)
    low, high = tl.split(tl.reshape(codes, [codes.shape[0], codes.shape[1] // 2, 2]))
    return (low | high << 4).to(tl.uint8)


@triton.jit
def _power_below(values: tl.tensor) -> tl.tensor:
    return (values.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def magnitudes(values: tl.tensor) -> tl.tensor:
    """Return integers that sort like the absolute values of float32 `values`, with NaN above all others."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scale_for(amax: tl.tensor, ACT: tl.constexpr) -> tl.tensor:
    """Return a group's scale, given the max of its `magnitudes`.

    Integer values cannot hold NaN, so a non-finite scale is what propagates it.
    """
    amax = amax.to(tl.float32, bitcast=True)
    if ACT.power_of_two:
        scale = _power_below(amax) * (2**-8 if ACT.element == "e4m3" else 2**-2)
    else:
        scale = divide(amax, tl.full([1], 127.0 if ACT.element == "int8" else 448.0, tl.float32))
    return tl.maximum(scale, 2.0**-126, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def divide(values: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Return the correctly rounded float32 quotients, so that ties round as on a CPU, faster than `tl.div_rn`."""
    reciprocal = 1.0 / scale
    quotient = values * reciprocal
    return tl.fma(tl.fma(quotient, -scale, values), reciprocal, quotient)  # the remainder is exact


@triton.jit
def divide_by_static(values: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Return `divide(values, scale)` clamped to e4m3's range, since values may far exceed a static scale."""
    return divide(tl.clamp(values, -448.0 * scale, 448.0 * scale, propagate_nan=tl.PropagateNan.ALL), scale)


@triton.jit
def scale_groups(values: tl.tensor, ACT: tl.constexpr, global_scale: tl.tensor | None) -> tuple[tl.tensor, tl.tensor]:
    """Return float32 [n, groups * size] divided by its scales, as [n, groups, size], and the scales [n, groups, 1]."""
    SIZE: tl.constexpr = values.shape[1] if ACT.group_size is None else ACT.group_size
    groups = tl.reshape(values, [values.shape[0], values.shape[1] // SIZE, SIZE])
    amax = magnitudes(groups)
    if SIZE == 16:
        # The threads of so small a group may not be adjacent, and Triton before 3.8 then combines the wrong ones.
        for _ in tl.static_range(4):
            amax = tl.max(tl.reshape(amax, [amax.shape[0], amax.shape[1], amax.shape[2] // 2, 2]), 3)
    else:
        amax = tl.max(amax, 2, keep_dims=True)
    return divide_groups(groups, amax, ACT, global_scale)


@triton.jit
def divide_groups(
    groups: tl.tensor, amax: tl.tensor, ACT: tl.constexpr, global_scale: tl.tensor | None
) -> tuple[tl.tensor, tl.tensor]:
    """Return `groups` divided by their scales and `global_scale`, and the scales. `amax` is as for `scale_for`."""
    if ACT.scale == "e4m3":
        outer = tl.full([1], 1.0, tl.float32) if global_scale is None else global_scale
        largest = amax.to(tl.float32, bitcast=True)
        scale = round_to_element(tl.maximum(divide_by_static(largest, 6.0 * outer), 2.0**-9), "e4m3")
        scale = tl.where(amax < 0x7F800000, scale, float("nan"))
        scaled = divide_by_static(groups, scale * outer)
    else:
        scale = scale_for(amax, ACT)
        scaled = _divide_by_dynamic(groups, scale, ACT)
    return scaled, scale


@triton.jit
def _divide_by_dynamic(values: tl.tensor, scale: tl.tensor, ACT: tl.constexpr) -> tl.tensor:
    """Return `divide(values, scale)` for a scale from `scale_for`."""
    if ACT.power_of_two:  # negating its exponent inverts it
        scaled = values * (0x7F000000 - scale.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
    else:
        scaled = divide(values, scale)
    return scaled
