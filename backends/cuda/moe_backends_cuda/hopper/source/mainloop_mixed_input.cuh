// The mainloop for packed weights and 16-bit activations. The weights are dequantized in registers while the previous
// 32 columns' wgmma runs.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "dequantizers.cuh"
#include "mma.cuh"
#include "tables.cuh"

// Give a row's dequantizer its scale and zero point for a chunk of 32 columns, if they change there.
template <class Own, class Entry>
INLINE void update(Own& dequantize, const Entry* scales, const int8_t* zeros, int row_offset, int chunk) {
  const int group = chunk * 32 / GROUP_SIZE;
  if constexpr (cute::is_same_v<Own, Nvfp4>) {
    if (chunk % 2 == 0)
      dequantize.set_two(reinterpret_cast<const uint32_t*>(scales)[row_offset * Scales::WORDS + group / 4]);
    dequantize.select(chunk);
  } else if (chunk * 32 % GROUP_SIZE == 0) {
    dequantize.set(Scales::entry(scales, row_offset, group), HAS_ZEROS ? Zeros::entry(zeros, row_offset, group) : 0);
  }
}

// A job with at most this many rows uses the warp-level MMA, which is half as wide as our narrowest wgmma and needs no
// barrier. The two instructions round alike, so a row's result does not depend on which one it gets.
constexpr int FEW_ROWS = 8;

// Add a chunk's product for FEW_ROWS rows. `left` has both halves' weights for 16 columns, and then for the next 16.
INLINE void multiply_few_rows(Consumer& c, int stage, int chunk, const uint32_t (&left)[4][4], float (&acc)[16]) {
  const auto* row = reinterpret_cast<const cute::uint128_t*>(c.shared.rows[stage][chunk / 2] + lane() % 8 * LINE);
  uint2 right[2];
  cute::SM75_U32x4_LDSM_N::copy(row[(chunk % 2 * 4 + lane() / 8) ^ lane() % 8], right[0].x, right[0].y, right[1].x,
                                right[1].y);
#pragma unroll
  for (int i = 0; i < 4; ++i) mma_sync<Value>(acc + i % 2 * 8, left[i], right[i / 2]);
}

// Start to add a chunk's product for N rows.
template <int N>
INLINE void start_multiplying(Matrix<LINE> rows, int chunk, uint32_t (&left)[4][4], float (&acc)[N]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) fence_registers(left[i]);
  cute::warpgroup_arrive();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint64_t right = rows.at(chunk / 2 * BLOCK_M, chunk % 2 * 64 + i / 2 * 32);
    Wgmma<Value, N>::issue(acc + i % 2 * (N / 2), true, right, left[i]);
  }
  cute::warpgroup_commit_batch();
}

template <bool HAS_FEW_ROWS, int N>
INLINE void accumulate_dequantized(Consumer& c, const Job& job, float (&acc)[N]) {
  // A thread has WORDS words of each row in a chunk, and loads AHEAD words at a time.
  constexpr int CHUNKS = BLOCK_K / 32, WORDS = PACKED_BITS / 4, AHEAD = N <= 64 ? 4 : 2;
  // A thread has four weight rows, two in each half. It also supplies one row's address to its warp's ldmatrix.
  const int own = c.group * CONSUMER_N + c.warp * 16 + lane() / 4,
            ldsm_row = lane() / 16 * 64 + c.warp * 16 + lane() % 16;
  const int swizzle = WEIGHT_BYTES == LINE ? ldsm_row % 8 : ldsm_row / 2 % 4;
  fence_registers(acc);
#pragma unroll 1
  for (int step = 0; step < K_STEPS; ++step) {
    const int stage = c.acquire();
    const auto* packed =
        reinterpret_cast<const cute::uint128_t*>(c.shared.weights[stage][c.group] + ldsm_row * WEIGHT_BYTES);
    const auto* scales = Scales::entries(c.shared.tables[stage], job, own, step);
    const auto* zeros = Zeros::entries(c.shared.tables[stage], job, own, step);
    const auto rows = c.rows(stage);
    Dequantizer dequantize[4];
    uint32_t words[AHEAD][4];
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
#pragma unroll
      for (int i = 0; i < (chunk * WORDS % AHEAD ? 0 : AHEAD); ++i) {
        cute::SM75_U32x4_LDSM_N::copy(packed[(chunk * WORDS + i) ^ swizzle], words[i][0], words[i][1], words[i][2],
                                      words[i][3]);
      }
      uint32_t left[4][4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        update(dequantize[i], scales, zeros, i / 2 * 64 + i % 2 * 8, chunk);
#pragma unroll
        for (int r = 0; r < 4; ++r) {
          const uint32_t word = words[(chunk * WORDS + r * WORDS / 4) % AHEAD][i];
          left[r / 2 * 2 + i / 2][r % 2 * 2 + i % 2] = dequantize[i](word, r % (4 / WORDS));
        }
      }
      if constexpr (HAS_FEW_ROWS) {
        multiply_few_rows(c, stage, chunk, left, acc);
      } else {
        start_multiplying(rows, chunk, left, acc);
        if (chunk < CHUNKS - 1) cute::warpgroup_wait<1>();
      }
    }
    // Without this fence, TMA can refill the stage while an ldmatrix is still queued.
    if (HAS_FEW_ROWS) cutlass::arch::fence_view_async_shared();
    // If a wgmma is still in flight at the end of the loop, ptxas runs out of registers and waits after every wgmma.
    if (!HAS_FEW_ROWS) cute::warpgroup_wait<0>();
    c.release(stage);
  }
  fence_registers(acc);
}

template <int N>
INLINE void mainloop_mixed_input(Consumer& c, const Job& job, float (&acc)[N]) {
  constexpr bool MAY_HAVE_FEW_ROWS = N == 2 * FEW_ROWS;  // for any other N, only the wgmma loop is compiled
  if (MAY_HAVE_FEW_ROWS && job.rows <= FEW_ROWS) {
    accumulate_dequantized<MAY_HAVE_FEW_ROWS>(c, job, acc);
  } else {
    accumulate_dequantized<false>(c, job, acc);
  }
#pragma unroll
  for (int i = 0; i < N; ++i) acc[i] *= Dequantizer::RESCALE;
  if constexpr (HAS_GLOBAL_SCALES) {
    const float* own_scales = c.a.global_scales + job.expert * PARTS;
    const float first = own_scales[0], second = own_scales[PARTS - 1];
#pragma unroll
    for (int i = 0; i < N; ++i) acc[i] *= i < N / 2 ? first : second;
  }
}
