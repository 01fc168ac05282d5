// The mainloop for operands that need no scale until its end: 16-bit weights, int8 weights with per-channel scales,
// and LoRA factors.
#pragma once

#include "mma.cuh"
#include "tables.cuh"

// Accumulate COUNT stages. Return the last stage, which the caller must release.
template <class Input, int N, int COUNT, bool IS_N_MAJOR = false>
INLINE int accumulate_stages(Consumer& c, Register<Input> (&total)[N]) {
  int held = 0;
  fence_registers(total);
#pragma unroll 1
  for (int step = 0; step < COUNT; ++step) {
    const int stage = c.acquire();
    const auto weights = c.weights(stage);
    const auto rows = c.rows(stage);
    cute::warpgroup_arrive();
#pragma unroll
    for (int byte = 0; byte < WEIGHT_BYTES; byte += 32) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint64_t left = IS_N_MAJOR ? weights.at(i * 64 + byte / 2, 0) : weights.at(i * 64, byte);
        Wgmma<Input, N>::template issue<IS_N_MAJOR>(total + i * (N / 2), true, rows.at(0, byte), left);
      }
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<1>();
    c.release(held, step > 0);
    held = stage;
  }
  cute::warpgroup_wait<0>();
  fence_registers(total);
  return held;
}

template <int N>
INLINE void mainloop_direct(Consumer& c, const Job& job, float (&acc)[N]) {
  using F = Fragments<N>;
  float scales[2][2];
#pragma unroll
  for (int i = 0; i < 4 * SCALES_ROWS; ++i) {
    const Channel channel = job.channel(c.group * CONSUMER_N + i / 2 * 64 + F::column(c.warp, 0, i % 2 * 2));
    scales[i / 2][i % 2] = channel.exists() ? reinterpret_cast<const float*>(c.a.scales)[channel.row(job.expert)] : 0;
  }
  Register<Operand> total[N] = {};
  const int stage = accumulate_stages<Operand, N, K_STEPS, N_MAJOR>(c, total);
  const float* row_scales = reinterpret_cast<const float*>(c.shared.tables[stage]);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const int half = i / (N / 2), fragment = i % (N / 2) / 8, entry = i % 8;
    acc[i] = float(Sum<Operand>(total[i]));
    if (SCALES_ROWS) acc[i] = acc[i] * scales[half][entry / 2 % 2] * row_scales[F::row(c.warp, fragment, entry)];
  }
  if (SCALES_ROWS) fence_registers(acc);
  c.release(stage);
}
