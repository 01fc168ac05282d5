// The mainloop for int4 weights and int8 activations. The weights are widened to int8 in registers.
//
// A span of columns shares one scale. Each half of a consumer's weights sums a span exactly in int32, and that partial
// product is scaled and accumulated in float32 while the SM's other consumer uses the tensor cores.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "mma.cuh"
#include "tables.cuh"

constexpr int SPAN = GROUP_SIZE < LINE ? GROUP_SIZE : LINE, SPAN_CHUNKS = ceil_div(SPAN, 32);
constexpr float WIDENED_RESCALE = HAS_ZEROS ? 1 : 0x1p-4f;

// Return the even (`r` is 0) or the odd columns of a word as int8, minus the zero point and divided by WIDENED_RESCALE.
// The activations were permuted to match (`unpack.KPermutation`).
//
// A code is its value plus 8. With the top bit flipped and in a byte's high nibble, it is therefore 16 times the value.
// A zero point needs a fifth bit and a subtraction. With 128 added first, no byte borrows from its neighbour.
INLINE uint32_t widen_int4(uint32_t word, int r, int8_t zero) {
  if (HAS_ZEROS) return ((word >> r * 4 & 0x0F0F0F0F) + uint32_t(120 - zero) * 0x01010101) ^ 0x80808080;
  uint32_t bytes;
  asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(bytes) : "r"(word << (4 - r * 4)), "n"(0xF0F0F0F0), "r"(0x80808080));
  return bytes;
}

// A thread's part of one half's weights in one span. It has two rows, which are 8 apart.
struct WidenedSpan {
  uint32_t left[SPAN_CHUNKS][4];
  float scales[2];
};

// Read a thread's weights of one half and one span from a stage.
INLINE WidenedSpan widen_span(const Consumer& c, const Job& job, int stage, int step, int span, int half) {
  const int own = c.group * CONSUMER_N + c.warp * 16 + lane() / 4, group = span * SPAN / GROUP_SIZE;
  const auto* scales = Scales::entries(c.shared.tables[stage], job, own, step);
  const auto* zeros = Zeros::entries(c.shared.tables[stage], job, own, step);
  const int ldsm_row = half * 64 + c.warp * 16 + lane() % 16;
  const auto* packed = reinterpret_cast<const cute::uint128_t*>(c.shared.weights[stage][c.group] + ldsm_row * LINE);
  uint32_t words[SPAN_CHUNKS][2];
#pragma unroll
  for (int chunk = 0; chunk < SPAN_CHUNKS; ++chunk) {
    cute::SM75_U32x2_LDSM_N::copy(packed[(span * SPAN_CHUNKS + chunk) ^ lane() % 8], words[chunk][0], words[chunk][1]);
  }
  WidenedSpan widened;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int8_t zero = HAS_ZEROS ? Zeros::entry(zeros, half * 64 + row * 8, group) : 0;
    widened.scales[row] = float(Scales::entry(scales, half * 64 + row * 8, group));
#pragma unroll
    for (int i = 0; i < 2 * SPAN_CHUNKS; ++i) {
      widened.left[i / 2][i % 2 * 2 + row] = widen_int4(words[i / 2][row], i % 2, zero);
    }
  }
  return widened;
}

template <int N>
INLINE void mainloop_int4_int8(Consumer& c, const Job& job, float (&acc)[N]) {
  static_assert(MAINLOOP != Mainloop::int4_int8 || WEIGHT_BYTES == LINE);
  constexpr int PRODUCTS = 2 * BLOCK_K / SPAN;
  int stage = 0;
#pragma unroll 1
  for (int step = 0; step < K_STEPS; ++step) {
    stage = c.acquire();
    const auto rows = c.rows(stage);
#pragma unroll
    for (int product = 0; product < PRODUCTS; ++product) {
      const int span = product / 2, half = product % 2;
      WidenedSpan own = widen_span(c, job, stage, step, span, half);
      uint32_t partial[N / 2];
#pragma unroll
      for (int chunk = 0; chunk < SPAN_CHUNKS; ++chunk) fence_registers(own.left[chunk]);
      cute::warpgroup_arrive();
#pragma unroll
      for (int chunk = 0; chunk < SPAN_CHUNKS; ++chunk) {
        const int column = span * SPAN + chunk * 32;
        Wgmma<int8_t, N>::issue(partial, chunk > 0, rows.at(column / LINE * BLOCK_M, column % LINE), own.left[chunk]);
      }
      cute::warpgroup_commit_batch();
      fence_registers(own.scales);
      cute::warpgroup_wait<0>();
      fence_registers(partial);
      if (product + 1 == PRODUCTS) c.release(stage, step < K_STEPS - 1);  // the last stage has the rows' scales
#pragma unroll
      for (int i = 0; i < N / 2; ++i) {
        float& sum = acc[half * (N / 2) + i];
        sum = fmaf(float(int32_t(partial[i])), own.scales[i / 2 % 2], sum);
      }
      fence_registers(acc);
    }
  }
  const float* row_scales = reinterpret_cast<const float*>(c.shared.tables[stage] + ROW_SCALES);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    acc[i] = acc[i] * WIDENED_RESCALE * row_scales[Fragments<N>::row(c.warp, i % (N / 2) / 8, i % 8)];
  }
  fence_registers(acc);
  c.release(stage);
}
