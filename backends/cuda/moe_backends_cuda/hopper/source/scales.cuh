// The scales with which activations are quantized. This must match `kernels/quant/scales.py`.
#pragma once

#include "plan.cuh"

INLINE float2 widen_pair(uint32_t pair) {
  return {float(Value::bitcast(uint16_t(pair))), float(Value::bitcast(uint16_t(pair >> 16)))};
}

// Computes correctly rounded float32 quotients.
struct Divisor {
  float scale, reciprocal;

  explicit Divisor(float scale) : scale(scale) { asm("rcp.approx.f32 %0, %1;" : "=f"(reciprocal) : "f"(scale)); }

  float operator()(float value) const {
    const float quotient = value * reciprocal;
    return fmaf(fmaf(quotient, -scale, value), reciprocal, quotient);
  }
};

// Return the bits of the largest absolute value. As an integer, NaN is the largest.
template <int N>
INLINE uint32_t max_magnitude(const uint32_t (&pairs)[N]) {
  uint32_t magnitudes = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) magnitudes = __vmaxu2(magnitudes, pairs[i] & 0x7FFF7FFF);
  return max(magnitudes & 0xFFFF, magnitudes >> 16);
}

// Return the scale that maps `amax`, a result of `max_magnitude`, to `largest`.
INLINE float scale_for(uint32_t amax, float largest) {
  const float scale = Divisor(largest)(widen_pair(amax).x);
  return scale < 0x1p-126f ? 0x1p-126f : scale;
}

// Return NaN for an infinite scale, because an activation could clamp an infinite sum to a finite value.
INLINE float nan_if_infinite(float scale) { return fmaf(scale, 0, scale); }

// Decode an e8m0 scale. The code 0 is a subnormal float32, and 255 is NaN.
INLINE float widen_e8m0(uint32_t code) { return nan_if_infinite(__uint_as_float(max(code << 23, 1u << 22))); }

// Rounds the values of an MX block to TYPE times the block's scale. `amax` is as for `scale_for`.
template <Element TYPE>
struct MxRounder {
  static constexpr bool IS_FP8 = TYPE == Element::e4m3;
  static constexpr float LARGEST = IS_FP8 ? 448 : 6, SMALLEST_NORMAL = IS_FP8 ? 0x1p-6f : 1;
  float scale;  // NaN if a value is not finite, and then so is every result

  explicit MxRounder(uint32_t amax)
      : scale(nan_if_infinite(fmaxf(power_below(widen_pair(amax).x) * (IS_FP8 ? 0x1p-8f : 0x1p-2f), 0x1p-126f))) {}

  static float power_below(float value) { return __int_as_float(__float_as_int(value) & 0x7F800000); }

  // The last bit of `shift` equals the spacing between TYPE's values, so adding it rounds to the nearest one.
  float round(float value) const {
    const float reciprocal = __uint_as_float(0x7F000000 - __float_as_uint(scale));
    const float scaled = fminf(fmaxf(value * reciprocal, -LARGEST), LARGEST);
    const float shift = fmaxf(power_below(scaled), SMALLEST_NORMAL) * (IS_FP8 ? 0x1.8p20f : 0x1.8p22f);
    return (scaled + shift - shift) * scale;
  }

  uint32_t operator()(uint32_t pair) const {
    return round_pair<Value>(round(widen_pair(pair).x), round(widen_pair(pair).y));
  }
};
