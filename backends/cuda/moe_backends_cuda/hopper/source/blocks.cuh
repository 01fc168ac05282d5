// Block FP8. Each step's product is scaled and added in float32, while the other consumer has the tensor cores.
//
// The rows are the left operand, so that a thread needs two of their scales for each 64.
#pragma once

#include "mma.cuh"
#include "tables.cuh"

// Adapters' factors take this loop too, unscaled: ptxas spills sums that are also an instruction's operands.
template <class Input, int COUNT, int N>
INLINE void sum_blocks(Consumer& c, float (&sums)[N]) {
#pragma unroll 1
  for (int step = 0; step < COUNT; ++step) {
    const int stage = c.acquire();
    const auto weights = c.weights(stage);
    const auto rows = c.rows(stage);
    const float* table = reinterpret_cast<const float*>(c.shared.tables[stage]);
#pragma unroll
    for (int first = 0; first < N; first += 64) {
      float product[64], scales[4] = {1, 1, 1, 1};
      cute::warpgroup_arrive();
#pragma unroll
      for (int byte = 0; byte < LINE; byte += 32) {
        multiply<Input, SHARE>(product, byte > 0, weights.at(0, byte), rows.at(first, byte));
      }
      cute::warpgroup_commit_batch();
#pragma unroll
      for (int i = 0; i < (sizeof(Input) == 1 ? 4 : 0); ++i) {
        scales[i] = table[HALF_SCALES + c.group * 2 + i / 2] * table[first + c.warp * 16 + lane() / 4 + i % 2 * 8];
      }
      pin(scales);
      cute::warpgroup_wait<0>();
      pin(product);
      if (first + 64 == N) c.release(stage);
#pragma unroll
      for (int i = 0; i < 64; ++i) sums[first + i] = fmaf(product[i], scales[i / 32 * 2 + i / 2 % 2], sums[first + i]);
      pin(sums);
    }
  }
}
