// The vector operations of `simd.h` for AVX-512.
#include <immintrin.h>

enum { GEMV_ROWS = 4, TILE_ROWS = 6, TILE_VECTORS = 4 };

INLINE Floats fma_lanes(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats min_lanes(Floats a, Floats b) { return _mm512_min_ps(a, b); }
INLINE float sum_lanes(Floats values) { return _mm512_reduce_add_ps(values); }
INLINE Floats permute_lanes(Floats table, Words indices) { return _mm512_permutexvar_ps((__m512i)indices, table); }

INLINE Words load_bytes(const uint8_t* from, int count) {
  return (Words)_mm512_maskz_loadu_epi8((1ull << count) - 1, from);
}

INLINE float unit(int type) { return type == INT8 ? 0x1p-24f : 1; }

INLINE Floats from_half(Words words, int index) {
  return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)(words >> 16 * index)));
}

// One shuffle moves the byte to the top of its word, where it needs no sign extension.
INLINE Floats from_byte(Words words, int index) {
  const Words control = ((Words){0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12} + index) << 24 | 0x808080;
  return _mm512_cvtepi32_ps(_mm512_shuffle_epi8((__m512i)words, (__m512i)control));
}

// The permutation looks only at the low four bits of a word.
INLINE Floats from_nibble(int type, Words words, int index) {
  const Floats int4 = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
  const Floats e2m1 = {0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6};
  return permute_lanes(type == INT4 ? int4 : e2m1, words >> 4 * index);
}

INLINE void transpose(Words rows[LANES]) {
  __m512i a[LANES], b[LANES];
  UNROLL for (int i = 0; i < LANES; i += 2) {
    a[i] = _mm512_unpacklo_epi32((__m512i)rows[i], (__m512i)rows[i + 1]);
    a[i + 1] = _mm512_unpackhi_epi32((__m512i)rows[i], (__m512i)rows[i + 1]);
  }
  UNROLL for (int i = 0; i < LANES; i += 4) {
    b[i] = _mm512_unpacklo_epi64(a[i], a[i + 2]), b[i + 1] = _mm512_unpackhi_epi64(a[i], a[i + 2]);
    b[i + 2] = _mm512_unpacklo_epi64(a[i + 1], a[i + 3]), b[i + 3] = _mm512_unpackhi_epi64(a[i + 1], a[i + 3]);
  }
  UNROLL for (int i = 0; i < 4; ++i) {  // each 4 x 4 block is transposed by now, and this moves the blocks
    const __m512i even = _mm512_shuffle_i32x4(b[i], b[i + 4], 0x88), odd = _mm512_shuffle_i32x4(b[i], b[i + 4], 0xDD);
    const __m512i next_even = _mm512_shuffle_i32x4(b[i + 8], b[i + 12], 0x88);
    const __m512i next_odd = _mm512_shuffle_i32x4(b[i + 8], b[i + 12], 0xDD);
    rows[i] = (Words)_mm512_shuffle_i32x4(even, next_even, 0x88);
    rows[i + 4] = (Words)_mm512_shuffle_i32x4(odd, next_odd, 0x88);
    rows[i + 8] = (Words)_mm512_shuffle_i32x4(even, next_even, 0xDD);
    rows[i + 12] = (Words)_mm512_shuffle_i32x4(odd, next_odd, 0xDD);
  }
}

#ifdef HAS_VNNI
// Add the dot product of each word's four unsigned bytes in `a` with its four signed bytes in `b`.
INLINE Words dot_int8(Words sums, Words a, Words b) {
  return (Words)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
}
#endif

#ifdef HAS_BF16
INLINE Words dot_bf16(Words sums, Words a, Words b) {
  return (Words)_mm512_dpbf16_ps((__m512)sums, (__m512bh)a, (__m512bh)b);
}

// Round to bfloat16, and return words with `low` in their low halves.
INLINE Words pair_bf16(Floats low, Floats high) {
  const Words lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const __m512i halves = (__m512i)_mm512_cvtne2ps_pbh(high, low);
  return (Words)_mm512_permutexvar_epi16((__m512i)(lanes | (lanes + 16) << 16), halves);
}
#endif
