// The vector operations of `simd.h` for AVX2.
#include <immintrin.h>

enum { GEMV_ROWS = 2, TILE_ROWS = 6, TILE_VECTORS = 2 };

INLINE Floats fma_lanes(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats min_lanes(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE Floats permute_lanes(Floats table, Words indices) { return _mm256_permutevar8x32_ps(table, (__m256i)indices); }

INLINE float sum_lanes(Floats values) {
  const __m128 four = _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
  const __m128 two = four + _mm_movehl_ps(four, four);
  return two[0] + two[1];
}

INLINE float unit(int type) { return type == E2M1 ? 0x1p-25f : type == INT8 || type == INT4 ? 0x1p-24f : 1; }

INLINE Floats from_half(Words words, int index) {
  const __m256i halves = (__m256i)(words >> 16 * index & 0xFFFF);
  return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
}

// One shuffle moves the byte to the top of its word, where it needs no sign extension.
INLINE Floats from_byte(Words words, int index) {
  const Words control = ((Words){0, 4, 8, 12, 0, 4, 8, 12} + index) << 24 | 0x808080;
  return _mm256_cvtepi32_ps(_mm256_shuffle_epi8((__m256i)words, (__m256i)control));
}

// A table turns the nibbles into bytes, once for the four even and once for the four odd indices.
INLINE Floats from_nibble(int type, Words words, int index) {
  const __m128i int4 = _mm_setr_epi8(-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7);
  const __m128i twice_e2m1 = _mm_setr_epi8(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12);
  const __m256i table = _mm256_broadcastsi128_si256(type == INT4 ? int4 : twice_e2m1);
  return from_byte((Words)_mm256_shuffle_epi8(table, (__m256i)(words >> index % 2 * 4 & 0x0F0F0F0F)), index / 2);
}

INLINE void transpose(Words rows[LANES]) {
  __m256i a[LANES], b[LANES];
  UNROLL for (int i = 0; i < LANES; i += 2) {
    a[i] = _mm256_unpacklo_epi32((__m256i)rows[i], (__m256i)rows[i + 1]);
    a[i + 1] = _mm256_unpackhi_epi32((__m256i)rows[i], (__m256i)rows[i + 1]);
  }
  UNROLL for (int i = 0; i < LANES; i += 4) {
    b[i] = _mm256_unpacklo_epi64(a[i], a[i + 2]), b[i + 1] = _mm256_unpackhi_epi64(a[i], a[i + 2]);
    b[i + 2] = _mm256_unpacklo_epi64(a[i + 1], a[i + 3]), b[i + 3] = _mm256_unpackhi_epi64(a[i + 1], a[i + 3]);
  }
  UNROLL for (int i = 0; i < 4; ++i) {
    rows[i] = (Words)_mm256_permute2x128_si256(b[i], b[i + 4], 0x20);
    rows[i + 4] = (Words)_mm256_permute2x128_si256(b[i], b[i + 4], 0x31);
  }
}
