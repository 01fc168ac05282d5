// The mainloop for FP8. Each step's partial product is scaled and accumulated in float32, while the other consumer uses
// the tensor cores. Weights with per-channel scales use it too, because an FP8 wgmma accumulates too coarsely to sum
// all of K.
//
// The activations are the left operand, so that a thread needs only two of their scales for every 64 rows.
#pragma once

#include "mma.cuh"
#include "tables.cuh"

// Accumulate COUNT stages. Return the last, which the caller must release if the weights have per-channel scales.
//
// The LoRA update also uses this loop, without scales, because ptxas spills `acc` if it is also a wgmma operand.
template <class Input, int COUNT, int N>
INLINE int accumulate_blocks(Consumer& c, float (&acc)[N]) {
  constexpr bool IS_FP8 = sizeof(Input) == 1;
  int stage = 0;
#pragma unroll 1
  for (int step = 0; step < COUNT; ++step) {
    stage = c.acquire();
    const auto weights = c.weights(stage);
    const auto rows = c.rows(stage);
    const float* table = reinterpret_cast<const float*>(c.shared.tables[stage]);
#pragma unroll
    for (int first = 0; first < N; first += 64) {
      float partial[64], scales[4] = {1, 1, 1, 1};
      cute::warpgroup_arrive();
#pragma unroll
      for (int byte = 0; byte < LINE; byte += 32) {
        Wgmma<Input, CONSUMER_N>::issue(partial, byte > 0, weights.at(0, byte), rows.at(first, byte));
      }
      cute::warpgroup_commit_batch();
#pragma unroll
      for (int i = 0; i < 4 * (IS_FP8 && HAS_BLOCK_SCALES); ++i) {
        scales[i] = table[HALF_SCALES + c.group * 2 + i / 2] * table[first + c.warp * 16 + lane() / 4 + i % 2 * 8];
      }
      if (HAS_BLOCK_SCALES) fence_registers(scales);
      cute::warpgroup_wait<0>();
      fence_registers(partial);
      if (first + 64 == N) c.release(stage, !IS_FP8 || HAS_BLOCK_SCALES || step < COUNT - 1);
#pragma unroll
      for (int i = 0; i < 64; ++i) acc[first + i] = fmaf(partial[i], scales[i / 32 * 2 + i / 2 % 2], acc[first + i]);
      fence_registers(acc);
    }
  }
  return stage;
}

template <int N>
INLINE void mainloop_blockwise(Consumer& c, const Job& job, float (&acc)[N]) {
  // A warp needs all of its consumer's channel scales. Each thread loads two of each half before the loop.
  float2 channel_scales[2];
#pragma unroll
  for (int half = 0; half < 2 * !HAS_BLOCK_SCALES; ++half) {
    const Channel channel = job.channel(c.group * CONSUMER_N + half * 64 + lane() * 2);
    channel_scales[half] =
        channel.exists() ? reinterpret_cast<const float2*>(c.a.scales)[channel.row(job.expert) / 2] : float2{};
  }
  const int stage = accumulate_blocks<Operand, K_STEPS>(c, acc);
  if constexpr (!HAS_BLOCK_SCALES) {
    const float* table = reinterpret_cast<const float*>(c.shared.tables[stage]);
    float row_scales[N / 32];
#pragma unroll
    for (int i = 0; i < N / 32; ++i) row_scales[i] = table[i / 2 * 64 + c.warp * 16 + lane() / 4 + i % 2 * 8];
    fence_registers(row_scales);
    c.release(stage);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int half = i / 16, pair = i % 16 / 2;
      const float scale =
          __shfl_sync(~0u, i % 2 ? channel_scales[half].y : channel_scales[half].x, pair * 4 + lane() % 4);
#pragma unroll
      for (int row = 0; row < N / 32; ++row) {
        float& sum = acc[row / 2 * 64 + half * 32 + pair * 4 + row % 2 * 2 + i % 2];
        sum = sum * scale * row_scales[row];
      }
    }
  }
}
