// The mainloop for block FP8. Each step's partial product is scaled and accumulated in float32, while the other
// consumer uses the tensor cores.
//
// The activations are the left operand, so that a thread needs only two of their scales for every 64 rows.
#pragma once

#include "mma.cuh"
#include "tables.cuh"

// The LoRA update also uses this loop, without scales, because ptxas spills `acc` if it is also a wgmma operand.
template <class Input, int COUNT, int N>
INLINE void mainloop_blockwise(Consumer& c, float (&acc)[N]) {
#pragma unroll 1
  for (int step = 0; step < COUNT; ++step) {
    const int stage = c.acquire();
    const auto weights = c.weights(stage);
    const auto rows = c.rows(stage);
    const float* table = reinterpret_cast<const float*>(c.shared.tables[stage]);
#pragma unroll
    for (int first = 0; first < N; first += 64) {
      float partial[64], scales[4] = {1, 1, 1, 1};
      cute::warpgroup_arrive();
#pragma unroll
      for (int byte = 0; byte < LINE; byte += 32) {
        multiply<Input, CONSUMER_N>(partial, byte > 0, weights.at(0, byte), rows.at(first, byte));
      }
      cute::warpgroup_commit_batch();
#pragma unroll
      for (int i = 0; i < (sizeof(Input) == 1 ? 4 : 0); ++i) {
        scales[i] = table[HALF_SCALES + c.group * 2 + i / 2] * table[first + c.warp * 16 + lane() / 4 + i % 2 * 8];
      }
      fence_registers(scales);
      cute::warpgroup_wait<0>();
      fence_registers(partial);
      if (first + 64 == N) c.release(stage);
#pragma unroll
      for (int i = 0; i < 64; ++i) acc[first + i] = fmaf(partial[i], scales[i / 32 * 2 + i / 2 % 2], acc[first + i]);
      fence_registers(acc);
    }
  }
}
