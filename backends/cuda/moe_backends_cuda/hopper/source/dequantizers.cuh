// Turning a word of packed weights into registers of two 16-bit floats each.
//
// A register takes one value from each half of the word. The activations were permuted to match
// (`unpack.KPermutation`), so the weights stay in their canonical packing.
#pragma once

#include "plan.cuh"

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

// Each dequantizer returns register `r` of a word: the weights divided by RESCALE. They are rounded only once, except
// that a split scale's smaller term is rounded too.

// A nibble in a bfloat16's lowest bits is its code times 2^-133, so one FMA centers and scales it. That is valid for
// scales from 2^-89 up to 2^31. Larger scales give non-finite results.
struct SubnormalInt4 {
  static constexpr float RESCALE = 0x1p37f;
  uint32_t factors[2], center;

  void set(Value scale, int8_t) {
    factors[0] = multiply_pair(twice(scale.raw()), bfloat16_power(96));
    factors[1] = multiply_pair(twice(scale.raw()), bfloat16_power(92));
    center = multiply_pair(twice(scale.raw()), bfloat16_power(-34) | SIGNS);
  }

  uint32_t operator()(uint32_t word, int r) const {
    return fma_pair(word >> r / 2 * 8 & twice(15 << r % 2 * 4), factors[r % 2], center);
  }
};

// The same works for a byte, because the first binade of normal values continues the subnormals' spacing.
struct SubnormalInt8 {
  static constexpr float RESCALE = 0x1p37f;
  uint32_t factor, center;

  void set(Value scale, int8_t) {
    factor = multiply_pair(twice(scale.raw()), bfloat16_power(96));
    center = multiply_pair(twice(scale.raw()), bfloat16_power(-30) | SIGNS);
  }

  uint32_t operator()(uint32_t word, int r) const {
    uint32_t code;
    asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(code) : "r"(word >> r * 8), "n"(twice(255)), "r"(twice(128)));
    return fma_pair(code, factor, center);
  }
};

constexpr bool HAS_VALUE_SCALES = cute::is_same_v<Scale, Value>;

// Subtracts the zero point from 4-bit or 8-bit integers, and applies no scale. The result, divided by RESCALE, is
// exact.
//
// The code becomes the low bits of a subnormal bfloat16, or of a float16 whose ULP is 1.
struct CenteredInteger {
  static constexpr int BITS = ELEMENT == Element::int8 ? 8 : 4, MIDDLE = 1 << BITS - 1;
  // A bfloat16 cannot hold the 2^133 that would restore a subnormal code. `ScaledInteger` explains float16's exponent.
  static constexpr int EXPONENT = IS_BFLOAT16 ? 8 : HAS_VALUE_SCALES ? 0 : BITS;
  static constexpr float RESCALE = 1 << EXPONENT;
  static constexpr uint32_t FACTOR = IS_BFLOAT16 ? bfloat16_power(133 - EXPONENT) : twice((15 - EXPONENT) << 10);
  static constexpr uint32_t FLIPPED = twice((IS_BFLOAT16 ? 0 : 0x6400) | (BITS == 8 ? MIDDLE : 0));  // bytes are signed
  uint32_t center;

  void set(Value, int8_t zero) {
    const float value = (zero + MIDDLE + (IS_BFLOAT16 ? 0 : 1024)) / -RESCALE;
    center = round_pair<Value>(value, value);
  }

  uint32_t operator()(uint32_t word, int r) const {
    uint32_t code;
    asm("lop3.b32 %0, %1, %2, %3, 0x6A;"
        : "=r"(code)
        : "r"(word >> r * BITS), "n"(twice(2 * MIDDLE - 1)), "r"(FLIPPED));
    return fma_pair(code, FACTOR, center);
  }
};

// Dequantizes integers with any zero point and any type of scale.
//
// A scale with more precision than the layer's dtype is split into two terms, so that it is not rounded before it is
// applied. A scale of another type is also multiplied by 2^EXPONENT, or a small one would lose bits in float16.
struct ScaledInteger {
  static constexpr bool IS_SPLIT = !HAS_VALUE_SCALES && !cute::is_same_v<Scale, cutlass::bfloat16_t>;
  static constexpr float RESCALE = HAS_VALUE_SCALES ? CenteredInteger::RESCALE : 1;
  CenteredInteger centered;
  uint32_t factor, remainder;

  void set(Value scale, int8_t zero) {
    centered.set(scale, zero);
    factor = twice(scale.raw());
  }

  template <class Other>
  void set(Other scale, int8_t zero) {
    const float exact = float(scale) * CenteredInteger::RESCALE;
    centered.set({}, zero);
    factor = round_pair<Value>(exact, exact);
    const float rest = exact - float(Value::bitcast(uint16_t(factor)));
    remainder = round_pair<Value>(rest, rest);
  }

  uint32_t operator()(uint32_t word, int r) const {
    const uint32_t pair = centered(word, r);
    return fma_pair(pair, factor, IS_SPLIT ? multiply_pair(pair, remainder) : SIGNS);
  }
};

// Return nibble `r` of each half of a word as a bfloat16, which has its e2m1 value times 2^-126.
//
// The sign and the other three bits need different shifts. One `lop3` merges the two shifted words for two adjacent
// nibbles.
INLINE uint32_t widen_e2m1(uint32_t word, int r) {
  const uint32_t signs = r < 2 ? word << 8 : word, magnitudes = r < 2 ? word << 2 : word >> 6;
  uint32_t two;
  asm("lop3.b32 %0, %1, %2, %3, 0xE4;" : "=r"(two) : "r"(signs), "r"(magnitudes), "n"(twice(0x8800)));
  return two << (r % 2 ? 0 : 4) & twice(0x81C0);
}

// MXFP4's dequantizer is valid for scales from 2^-102 to 2^31. Larger scales give non-finite results.
struct E2m1 {
  static constexpr float RESCALE = 0x1p30f;
  uint32_t factor;

  void set(uint8_t code, int8_t) { factor = twice(min((code + 96) << 7, 0x7FC0)); }

  uint32_t operator()(uint32_t word, int r) const { return multiply_pair(widen_e2m1(word, r), factor); }
};

// Return a pair of bytes of a word as bfloat16s: bytes 0 and 2, or else 1 and 3. Each has its e4m3 value times 2^-120.
INLINE uint32_t widen_e4m3(uint32_t word, bool is_odd) {
  uint32_t extended;  // the permutation also extends each byte's sign
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(word), "r"(is_odd ? 0xB391 : 0xA280));
  return extended << 4 & twice(0x87F0);
}

// MXFP8 has the same scales as MXFP4, so `factor` is again the scale times 2^96.
struct Mxfp8 : E2m1 {
  static constexpr float RESCALE = 0x1p24f;

  uint32_t operator()(uint32_t word, int r) const { return multiply_pair(widen_e4m3(word, r), factor); }
};

// NVFP4 has an e4m3 scale for every 16 columns, so the two pairs of threads in a row have different ones. A word of
// four scales covers two chunks of 32 columns, and a thread converts its scales for both at once.
struct Nvfp4 : E2m1 {
  uint32_t both;

  void set_two(uint32_t codes) {
    both = multiply_pair(multiply_pair(widen_e4m3(codes, lane() % 4 / 2), bfloat16_power(108)), bfloat16_power(108));
  }

  // Written this way, ptxas folds the choice of a half into the multiplications.
  void select(int chunk) {
    if (chunk % 2 == 0) asm("{ .reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {a, a}; }" : "=r"(factor) : "r"(both));
    if (chunk % 2 == 1) asm("{ .reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {b, b}; }" : "=r"(factor) : "r"(both));
  }
};

// The GEMV turns FP8 weights with float scales into float16 in any layer, since one instruction converts a pair of
// adjacent ones. It decodes NVFP4's scales in the same way.
struct E4m3 {
  static constexpr float RESCALE = 1;

  void set(Value, int8_t) {}

  uint32_t operator()(uint32_t word, int r) const {
    uint32_t pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(uint16_t(word >> r * 16)));
    return pair;
  }
};

constexpr bool IS_SYMMETRIC_BFLOAT16 = IS_BFLOAT16 && !HAS_ZEROS;
using SubnormalInteger = cute::conditional_t<ELEMENT == Element::int8, SubnormalInt8, SubnormalInt4>;
using IntegerDequantizer =
    cute::conditional_t<IS_SYMMETRIC_BFLOAT16 && HAS_VALUE_SCALES, SubnormalInteger, ScaledInteger>;
using FloatDequantizer =
    cute::conditional_t<ELEMENT == Element::e4m3, Mxfp8, cute::conditional_t<HAS_GLOBAL_SCALES, Nvfp4, E2m1>>;
using Dequantizer =
    cute::conditional_t<ELEMENT == Element::e2m1 || ELEMENT == Element::e4m3, FloatDequantizer, IntegerDequantizer>;
