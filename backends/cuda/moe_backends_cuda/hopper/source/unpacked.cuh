// 4-bit weights, expanded in registers while the product of the 32 columns before them runs.
//
// A word's nibbles n and n + 4 make one register. The rows were stored in that order (`words.Order`), so the weights
// stay in their canonical packing.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "mma.cuh"
#include "tables.cuh"

constexpr bool IS_BFLOAT16 = cute::is_same_v<Value, cutlass::bfloat16_t>;

INLINE uint32_t fma_pair(uint32_t x, uint32_t y, uint32_t z) {
  uint32_t result;
  if constexpr (IS_BFLOAT16) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(x), "r"(y), "r"(z));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(x), "r"(y), "r"(z));
  }
  return result;
}

constexpr uint32_t twice(uint32_t bits) { return bits * 0x10001; }
constexpr uint32_t bfloat16_power(int exponent) { return twice((127 + exponent) << 7); }
constexpr uint32_t SIGNS = twice(0x8000);

INLINE uint32_t multiply_pair(uint32_t x, uint32_t y) { return fma_pair(x, y, SIGNS); }

// Each expander gives register `r` of a word, as the weights over RESCALE, rounded once.

// A nibble in a bfloat16's lowest bits is its code times 2^-133, so one instruction centres and scales it.
// That holds for scales from 2^-89 up to 2^31, and larger ones give results that are not finite.
struct SubnormalInt4 {
  static constexpr float RESCALE = 0x1p37f;
  uint32_t factors[2], centre;

  void set(uint16_t scale, int8_t) {
    factors[0] = multiply_pair(twice(scale), bfloat16_power(96));
    factors[1] = multiply_pair(twice(scale), bfloat16_power(92));
    centre = multiply_pair(twice(scale), bfloat16_power(-34) | SIGNS);
  }

  uint32_t operator()(uint32_t word, int r) const {
    return fma_pair(word >> r / 2 * 8 & twice(15 << r % 2 * 4), factors[r % 2], centre);
  }
};

// The nibble becomes the lowest bits of a number whose last bit is worth 1.
struct OffsetInt4 {
  static constexpr float RESCALE = 1;
  static constexpr uint32_t BASE = IS_BFLOAT16 ? 0x4300 : 0x6400, ONE = IS_BFLOAT16 ? 0x3F80 : 0x3C00;
  uint32_t factor, centre;

  void set(uint16_t scale, int8_t zero) {
    factor = twice(scale);
    centre = twice(Value(-float((IS_BFLOAT16 ? 128 : 1024) + 8 + zero)).raw());
  }

  uint32_t operator()(uint32_t word, int r) const {
    uint32_t based;
    asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(based) : "r"(word >> r * 4), "n"(twice(15)), "r"(twice(BASE)));
    return multiply_pair(fma_pair(based, twice(ONE), centre), factor);
  }
};

// One integer product puts the sign and the other three bits where a bfloat16 has them, for the value times 2^-126.
// That holds for scales from 2^-102 to 2^31, and larger ones give NaN.
struct E2m1 {
  static constexpr float RESCALE = 0x1p30f;
  uint32_t factor;

  void set(uint8_t code, int8_t) { factor = twice(min((code + 96) << 7, 0x7FC0)); }

  uint32_t operator()(uint32_t word, int r) const {
    const uint32_t nibbles = word >> r / 2 * 8 & twice(15 << r % 2 * 4);
    return multiply_pair(nibbles * (0x1040 >> r % 2 * 4) & twice(0x81C0), factor);
  }
};

using Expander = cute::conditional_t<ELEMENT == Element::e2m1, E2m1,
                                     cute::conditional_t<IS_BFLOAT16 && !HAS_ZEROS, SubnormalInt4, OffsetInt4>>;

template <int N>
INLINE void sum_unpacked(Consumer& c, const Job& job, float (&sums)[N]) {
  constexpr int CHUNKS = STEP / 32, AHEAD = N <= 64 ? 4 : N <= 128 ? 2 : 1;
  // Of a thread's four rows of weights, two are in each half. It also names one row for its warp to read.
  const int own = c.group * SHARE + c.warp * 16 + lane() / 4, named = lane() / 16 * 64 + c.warp * 16 + lane() % 16;
  const int swizzle = WEIGHT_BYTES == LINE ? named % 8 : named / 2 % 4;
  pin(sums);
#pragma unroll 1
  for (int step = 0; step < STEPS; ++step) {
    const int stage = c.acquire();
    const auto* packed =
        reinterpret_cast<const cute::uint128_t*>(c.shared.weights[stage][c.group] + named * WEIGHT_BYTES);
    const auto* scales = Scales::entries(c.shared.tables[stage], job, own, step);
    const auto* zeros = Zeros::entries(c.shared.tables[stage], job, own, step);
    const auto rows = c.rows(stage);
    Expander expand[4];
    uint32_t words[AHEAD][4];
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
#pragma unroll
      for (int i = 0; i < (chunk % AHEAD ? 0 : AHEAD); ++i) {
        cute::SM75_U32x4_LDSM_N::copy(packed[(chunk + i) ^ swizzle], words[i][0], words[i][1], words[i][2],
                                      words[i][3]);
      }
      uint32_t left[4][4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (chunk * 32 % GROUP == 0) {
          const int apart = i / 2 * 64 + i % 2 * 8, group = chunk * 32 / GROUP;
          expand[i].set(Scales::entry(scales, apart, group), HAS_ZEROS ? Zeros::entry(zeros, apart, group) : 0);
        }
#pragma unroll
        for (int r = 0; r < 4; ++r) left[r / 2 * 2 + i / 2][r % 2 * 2 + i % 2] = expand[i](words[chunk % AHEAD][i], r);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) pin(left[i]);
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint64_t right = rows.at(chunk / 2 * ROWS, chunk % 2 * 64 + i / 2 * 32);
        multiply<Value, N>(sums + i % 2 * (N / 2), true, right, left[i][0], left[i][1], left[i][2], left[i][3]);
      }
      cute::warpgroup_commit_batch();
      if (chunk < CHUNKS - 1) cute::warpgroup_wait<1>();
    }
    // With a product still running at the end of the loop, ptxas runs out of registers and waits after every one.
    cute::warpgroup_wait<0>();
    c.release(stage);
  }
  pin(sums);
#pragma unroll
  for (int i = 0; i < N; ++i) sums[i] *= Expander::RESCALE;
}
