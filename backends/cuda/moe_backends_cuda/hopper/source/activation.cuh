// The activations and their derivatives.
#pragma once

#include "plan.cuh"

INLINE float clamp_max(float value, float limit) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  return value;
}

INLINE float clamp_min(float value, float limit) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  return value;
}

INLINE float times_sigmoid(float value, float argument) {
  float power, reciprocal;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(argument * -1.4426950408889634f));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(1 + power));
  return value * reciprocal;
}

// This must match `projection.activate`.
INLINE float activate(float gate, float up) {
  if (HAS_LIMIT) up = clamp_min(clamp_max(up, LIMIT), -LIMIT);
  if (ACTIVATION == Activation::swiglu_clamp_input || ACTIVATION == Activation::swiglu_oai)
    gate = clamp_max(gate, LIMIT);
  switch (ACTIVATION) {
    case Activation::swiglu_clamp_output:
      return clamp_max(times_sigmoid(gate, gate), LIMIT) * up;
    case Activation::swiglu_oai:
      return times_sigmoid(gate, gate * ALPHA) * (up + 1);
    case Activation::gelu:
      return 0.5f * gate * (1 + erff(gate * 0.7071067811865476f)) * up;
    case Activation::gelu_tanh:
      return times_sigmoid(gate, 1.5957691216057308f * (gate + 0.044715f * gate * gate * gate)) * up;
    default:
      return times_sigmoid(gate, gate) * up;
  }
}

INLINE float activate(float value) {
  return ACTIVATION == Activation::relu2 ? clamp_min(value, 0) * clamp_min(value, 0) : value;
}

struct Derivatives {
  float value, by_gate, by_up;
};

// This must match `projection.gated_derivatives`. Without a gate, both arguments are the one pre-activation.
INLINE Derivatives derivatives(float gate, float up) {
  if (ACTIVATION == Activation::relu2) return {activate(gate), 2 * clamp_min(gate, 0), 0};
  bool passes_gate = true, passes_up = true;
  if (HAS_LIMIT) {
    passes_up = fabsf(up) <= LIMIT;
    up = clamp_min(clamp_max(up, LIMIT), -LIMIT);
  }
  if (HAS_LIMIT && ACTIVATION != Activation::swiglu_clamp_output) {
    passes_gate = gate <= LIMIT;
    gate = clamp_max(gate, LIMIT);
  }
  float argument = gate, slope = 1;
  if (ACTIVATION == Activation::gelu_tanh) {
    argument = 1.5957691216057308f * (gate + 0.044715f * gate * gate * gate);
    slope = 1.5957691216057308f * (1 + 0.134145f * gate * gate);
  } else if (ACTIVATION == Activation::swiglu_oai) {
    argument = gate * ALPHA, slope = ALPHA, up += 1;
  }
  const bool is_normal = ACTIVATION == Activation::gelu;
  const float cdf = is_normal ? 0.5f * (1 + erff(gate * 0.7071067811865476f)) : times_sigmoid(1, argument);
  const float density = is_normal ? 0.3989422804014327f * __expf(-0.5f * gate * gate) : cdf * (1 - cdf) * slope;
  float gated = gate * cdf;
  if (ACTIVATION == Activation::swiglu_clamp_output) {
    passes_gate = gated <= LIMIT;
    gated = clamp_max(gated, LIMIT);
  }
  return {gated * up, passes_gate ? (cdf + gate * density) * up : 0, passes_up ? gated : 0};
}
