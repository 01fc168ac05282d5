// The activations, as `reference.activate` defines them. They call no library, so that the compiler vectorizes them.
#pragma once

#include "formats.h"

// Return e^x to 2e-7, as 2^n times the Taylor series of the remainder.
INLINE float exponential(float x) {
  const float clamped = at_least(at_most(x, 88), -87), shifter = 0x1.8p23f;
  const float shifted = fmaf(clamped, 1.44269504f, shifter), n = shifted - shifter;
  const float r = fmaf(n, 1.90465430e-9f, fmaf(n, -0.693147182f, clamped));  // ln 2 in two parts
  const float high = fmaf(fmaf(fmaf(1 / 720.f, r, 1 / 120.f), r, 1 / 24.f), r, 1 / 6.f);
  const float series = fmaf(fmaf(fmaf(high, r, 0.5f), r, 1), r, 1);
  return x > 88 ? INFINITY : series * as_float((as_bits(shifted) + 127) << 23);
}

INLINE float times_sigmoid(float value, float argument) { return value / (1 + exponential(-argument)); }

// Return cap * tanh(value / cap). Near zero, where the exponential would cancel, it takes the Taylor series.
INLINE float softly_capped(float value, float cap) {
  const float x = value / cap, square = x * x, e = exponential(-2 * fabsf(x));
  const float series = fmaf(fmaf(fmaf(-17 / 315.f, square, 2 / 15.f), square, -1 / 3.f), square, 1);
  return square < 1 / 16.f ? value * series : cap * copysignf((1 - e) / (1 + e), x);
}

// The normal distribution's tail is formula 7.1.26 of Abramowitz and Stegun, whose error is 1.5e-7.
INLINE float gelu(float x) {
  const float z = fabsf(x) * 0.707106781f, t = 1 / fmaf(0.3275911f, z, 1);
  const float high = fmaf(fmaf(1.061405429f, t, -1.453152027f), t, 1.421413741f);
  const float tail = 0.5f * t * fmaf(fmaf(high, t, -0.284496736f), t, 0.254829592f) * exponential(-at_most(z * z, 80));
  return x * (x < 0 ? tail : 1 - tail);
}

INLINE float activated(int kind, float limit, float alpha, float gate, float up) {
  const float low_gate = at_most(gate, limit), low_up = at_least(at_most(up, limit), -limit);
  switch (kind) {
    case GELU: return gelu(gate) * up;
    case GELU_TANH: return times_sigmoid(gate, 1.59576912f * gate * fmaf(0.044715f * gate, gate, 1)) * up;
    case RELU2: return at_least(gate, 0) * at_least(gate, 0);
    case SWIGLU_CLAMP_INPUT: return times_sigmoid(low_gate, low_gate) * low_up;
    case SWIGLU_CLAMP_OUTPUT: return at_most(times_sigmoid(gate, gate), limit) * low_up;
    case SWIGLU_OAI: return times_sigmoid(low_gate, alpha * low_gate) * (low_up + 1);
    case SITU: return times_sigmoid(softly_capped(gate, alpha), gate) * softly_capped(up, limit);
    default: return times_sigmoid(gate, gate) * up;
  }
}

INLINE void activate_as(int kind, const Activation* activation, const float* from, int64_t width, float* restrict to) {
  const float limit = activation->limit, alpha = activation->alpha, *up = kind == RELU2 ? from : from + width;
  for (int64_t i = 0; i < width; ++i) to[i] = activated(kind, limit, alpha, from[i], up[i]);
}

// Write the activation [width] of `from`, which is the gate followed by up, or up alone.
static inline void activate(const Activation* activation, const float* from, int64_t width, float* restrict to) {
  switch (activation->kind) {
#define CASE(kind) case kind: activate_as(kind, activation, from, width, to); break;
    CASE(SILU) CASE(GELU) CASE(GELU_TANH) CASE(RELU2)
    CASE(SWIGLU_CLAMP_INPUT) CASE(SWIGLU_CLAMP_OUTPUT) CASE(SWIGLU_OAI) CASE(SITU)
#undef CASE
  }
}
