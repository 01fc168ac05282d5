// The vector operations of `simd.h` for 64-bit Arm.
#include <arm_neon.h>

enum { GEMV_ROWS = 2, TILE_ROWS = 6, TILE_VECTORS = 4 };

INLINE Floats fma_lanes(Floats a, Floats b, Floats c) {
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

INLINE Floats min_lanes(Floats a, Floats b) { return (Floats)vminq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE float sum_lanes(Floats values) { return vaddvq_f32((float32x4_t)values); }

INLINE Words look_up_bytes(Words table, Words indices) {
  return (Words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
}

INLINE Floats permute_lanes(Floats table, Words indices) {
  return (Floats)look_up_bytes((Words)table, indices * 0x04040404 + 0x03020100);
}

INLINE float unit(int type) { return type == E2M1 ? 0x1p-25f : type == INT8 || type == INT4 ? 0x1p-24f : 1; }

INLINE Floats from_half(Words words, int index) {
  return (Floats)vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32((uint32x4_t)(words >> 16 * index))));
}

// One lookup moves the byte to the top of its word, where it needs no sign extension.
INLINE Floats from_byte(Words words, int index) {
  return (Floats)vcvtq_f32_s32((int32x4_t)look_up_bytes(words, ((Words){0, 4, 8, 12} + index) << 24 | 0x808080));
}

// A table turns the nibbles into bytes, once for the four even and once for the four odd indices.
INLINE Floats from_nibble(int type, Words words, int index) {
  const int8x16_t int4 = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
  const int8x16_t twice_e2m1 = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  const Words nibbles = words >> index % 2 * 4 & 0x0F0F0F0F;
  return from_byte(look_up_bytes((Words)(type == INT4 ? int4 : twice_e2m1), nibbles), index / 2);
}

INLINE void transpose(Words rows[LANES]) {
  uint64x2_t pairs[LANES];
  UNROLL for (int i = 0; i < LANES; i += 2) {
    pairs[i] = (uint64x2_t)vtrn1q_u32((uint32x4_t)rows[i], (uint32x4_t)rows[i + 1]);
    pairs[i + 1] = (uint64x2_t)vtrn2q_u32((uint32x4_t)rows[i], (uint32x4_t)rows[i + 1]);
  }
  UNROLL for (int i = 0; i < 2; ++i) {
    rows[i] = (Words)vtrn1q_u64(pairs[i], pairs[i + 2]);
    rows[i + 2] = (Words)vtrn2q_u64(pairs[i], pairs[i + 2]);
  }
}
