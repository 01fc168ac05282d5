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
