// The mainloop for 4-bit weights, which are dequantized in registers while the previous 32 columns' wgmma runs.
//
// A word's nibbles n and n + 4 form one register. The activations were permuted to match (`unpack.KPermutation`), so
// the weights stay in their canonical packing.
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

// Each dequantizer returns register `r` of a word: the weights divided by RESCALE, and rounded only once.

// A nibble in a bfloat16's lowest bits is its code times 2^-133, so one FMA centers and scales it. That is valid for
// scales from 2^-89 up to 2^31. Larger scales give non-finite results.
struct SubnormalInt4 {
  static constexpr float RESCALE = 0x1p37f;
  uint32_t factors[2], center;

  void set(uint16_t scale, int8_t) {
    factors[0] = multiply_pair(twice(scale), bfloat16_power(96));
    factors[1] = multiply_pair(twice(scale), bfloat16_power(92));
    center = multiply_pair(twice(scale), bfloat16_power(-34) | SIGNS);
  }

  uint32_t operator()(uint32_t word, int r) const {
    return fma_pair(word >> r / 2 * 8 & twice(15 << r % 2 * 4), factors[r % 2], center);
  }
};

// The nibble becomes the low bits of a float whose ULP is 1.
struct OffsetInt4 {
  static constexpr float RESCALE = 1;
  static constexpr uint32_t BASE = IS_BFLOAT16 ? 0x4300 : 0x6400, ONE = IS_BFLOAT16 ? 0x3F80 : 0x3C00;
  uint32_t factor, center;

  void set(uint16_t scale, int8_t zero) {
    factor = twice(scale);
    center = twice(Value(-float((IS_BFLOAT16 ? 128 : 1024) + 8 + zero)).raw());
  }

  uint32_t operator()(uint32_t word, int r) const {
    uint32_t based;
    asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(based) : "r"(word >> r * 4), "n"(twice(15)), "r"(twice(BASE)));
    return multiply_pair(fma_pair(based, twice(ONE), center), factor);
  }
};

// One integer multiply puts the sign and the other three bits where a bfloat16 has them, giving the value times 2^-126.
// That is valid for scales from 2^-102 to 2^31. Larger scales give NaN.
struct E2m1 {
  static constexpr float RESCALE = 0x1p30f;
  uint32_t factor;

  void set(uint8_t code, int8_t) { factor = twice(min((code + 96) << 7, 0x7FC0)); }

  uint32_t operator()(uint32_t word, int r) const {
    const uint32_t nibbles = word >> r / 2 * 8 & twice(15 << r % 2 * 4);
    return multiply_pair(nibbles * (0x1040 >> r % 2 * 4) & twice(0x81C0), factor);
  }
};

using Dequantizer = cute::conditional_t<ELEMENT == Element::e2m1, E2m1,
                                        cute::conditional_t<IS_BFLOAT16 && !HAS_ZEROS, SubnormalInt4, OffsetInt4>>;

template <int N>
INLINE void mainloop_mixed_input(Consumer& c, const Job& job, float (&acc)[N]) {
  constexpr int CHUNKS = BLOCK_K / 32, AHEAD = N <= 64 ? 4 : N <= 128 ? 2 : 1;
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
      for (int i = 0; i < (chunk % AHEAD ? 0 : AHEAD); ++i) {
        cute::SM75_U32x4_LDSM_N::copy(packed[(chunk + i) ^ swizzle], words[i][0], words[i][1], words[i][2],
                                      words[i][3]);
      }
      uint32_t left[4][4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (chunk * 32 % GROUP_SIZE == 0) {
          const int row_offset = i / 2 * 64 + i % 2 * 8, group = chunk * 32 / GROUP_SIZE;
          dequantize[i].set(Scales::entry(scales, row_offset, group),
                            HAS_ZEROS ? Zeros::entry(zeros, row_offset, group) : 0);
        }
#pragma unroll
        for (int r = 0; r < 4; ++r)
          left[r / 2 * 2 + i / 2][r % 2 * 2 + i % 2] = dequantize[i](words[chunk % AHEAD][i], r);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) fence_registers(left[i]);
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint64_t right = rows.at(chunk / 2 * BLOCK_M, chunk % 2 * 64 + i / 2 * 32);
        multiply<Value, N>(acc + i % 2 * (N / 2), true, right, left[i][0], left[i][1], left[i][2], left[i][3]);
      }
      cute::warpgroup_commit_batch();
      if (chunk < CHUNKS - 1) cute::warpgroup_wait<1>();
    }
    // If a wgmma is still in flight at the end of the loop, ptxas runs out of registers and waits after every wgmma.
    cute::warpgroup_wait<0>();
    c.release(stage);
  }
  fence_registers(acc);
#pragma unroll
  for (int i = 0; i < N; ++i) acc[i] *= Dequantizer::RESCALE;
}
