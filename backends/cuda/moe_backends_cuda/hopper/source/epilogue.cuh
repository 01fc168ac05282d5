// The epilogue applies the route weight, bias and activation to the accumulators, and writes them to shared memory in
// the layer's dtype.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "mma.cuh"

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

INLINE uint32_t round_pair(float low, float high) {
  uint32_t pair;
  if constexpr (cute::is_same_v<Value, cutlass::bfloat16_t>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

INLINE void store_fragment(Shared& shared, const float (&values)[8], int first_row, int first_column) {
  uint32_t pairs[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) pairs[i] = round_pair(values[2 * i], values[2 * i + 1]);
  const int left = lane() / 8 % 2, right = lane() / 16;
  const int row = first_row + (SWAP_AB ? right : left) * 8 + lane() % 8;
  auto& place = *reinterpret_cast<cute::uint128_t*>(shared.result(row, first_column / 8 + (SWAP_AB ? left : right)));
  using Store = cute::conditional_t<SWAP_AB, cute::SM90_U16x8_STSM_T, cute::SM90_U32x4_STSM_N>;
  Store::copy(pairs[0], pairs[1], pairs[2], pairs[3], place);
}

// This is separate from the stores, so that the compiler can merge repeated loads of one value.
template <int N>
INLINE void apply_route_weight_and_bias(Consumer& c, const Job& job, float (&acc)[N]) {
  using F = Fragments<N>;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const int fragment = i / 16, half = i / 8 % 2, entry = i % 8;
    float& sum = acc[F::index(half, fragment, entry)];
    if (WEIGHT_ON_INPUT) {
      sum *= c.a.route_weights[c.a.sorted_token_ids[job.start + min(F::row(c.warp, fragment, entry), job.rows - 1)]];
    }
    if (HAS_BIAS) {
      Channel channel = job.channel(c.group * CONSUMER_N + half * 64);
      channel.column += F::first_column(c.warp, fragment);
      if (!channel.exists()) channel.column = 0;  // a fragment is whole or missing, and a missing one is not stored
      channel.column += F::column(c.warp, fragment, entry) - F::first_column(c.warp, fragment);
      sum += float(c.a.bias[channel.row(job.expert)]);
    }
  }
}

template <int N>
INLINE void epilogue(Consumer& c, const Job& job, float (&acc)[N]) {
  using F = Fragments<N>;
  apply_route_weight_and_bias(c, job, acc);
  c.shared.drained.wait(c.results_phase ^= 1);
#pragma unroll
  for (int fragment = 0; fragment < F::COUNT; ++fragment) {
#pragma unroll
    for (int half = 0; half < 2 / PARTS; ++half) {
      float results[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float first = acc[F::index(half, fragment, i)];
        results[i] = PARTS == 2 ? activate(first, acc[F::index(1, fragment, i)]) : activate(first);
      }
      const int first_column = c.group * (CONSUMER_N / PARTS) + half * 64 + F::first_column(c.warp, fragment);
      store_fragment(c.shared, results, F::first_row(c.warp, fragment), first_column);
    }
  }
  c.shared.finished.arrive();
}
