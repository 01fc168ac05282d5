// Models in plain C of the instructions that are newer than AVX-512 itself, after Intel's descriptions of them.
// Included ahead of the kernels, it lets those for VNNI, bfloat16 and AMX run on any processor with AVX-512.
#include <immintrin.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define MODEL static __attribute__((noinline, unused))

typedef union {
  __m512i integers;
  __m512 floats;
  __m512bh pairs;
  float f32[16];
  uint32_t u32[16];
  uint16_t u16[32];
  uint8_t u8[64];
  int8_t s8[64];
} Register;

// These instructions treat subnormal numbers as zero.
static inline float widened(uint16_t half) {
  const uint32_t bits = (uint32_t)(half & 0x7F80 ? half : half & 0x8000) << 16;
  float value;
  memcpy(&value, &bits, 4);
  return value;
}

MODEL __m512i model_dpbusd(__m512i sums, __m512i unsigned_bytes, __m512i signed_bytes) {
  Register c = {sums}, a = {unsigned_bytes}, b = {signed_bytes};
  for (int i = 0; i < 64; ++i) c.u32[i / 4] += a.u8[i] * b.s8[i];
  return c.integers;
}

MODEL __m512 model_dpbf16(__m512 sums, __m512bh left, __m512bh right) {
  Register c = {.floats = sums}, a = {.pairs = left}, b = {.pairs = right};
  for (int i = 31; i >= 0; --i) c.f32[i / 2] += widened(a.u16[i]) * widened(b.u16[i]);
  return c.floats;
}

MODEL __m512bh model_cvtne2(__m512 high, __m512 low) {
  Register result, from[2] = {{.floats = low}, {.floats = high}};
  for (int i = 0; i < 32; ++i) {
    const uint32_t bits = from[i / 16].u32[i % 16];
    result.u16[i] = (bits & 0x7FFFFFFF) > 0x7F800000 ? bits >> 16 | 0x40 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
  return result.pairs;
}

// The real instructions fault without a configuration. The model has only the one in which all 8 tiles are whole.
__attribute__((weak)) _Thread_local struct Tiles {
  Register rows[8][16];
  int is_configured;
} tiles;

static inline Register* tile(int number) {
  if (!tiles.is_configured) abort();
  return tiles.rows[number];
}

MODEL void model_loadconfig(const void* address) {
  uint8_t whole[64] = {1};
  for (int i = 0; i < 8; ++i) whole[16 + 2 * i] = 64, whole[48 + i] = 16;
  if (memcmp(address, whole, 64)) abort();
  tiles = (struct Tiles){.is_configured = 1};
}

MODEL void model_loadd(int number, const void* base, long stride) {
  for (int row = 0; row < 16; ++row) memcpy(&tile(number)[row], (const char*)base + row * stride, 64);
}

MODEL void model_stored(int number, void* base, long stride) {
  for (int row = 0; row < 16; ++row) memcpy((char*)base + row * stride, &tile(number)[row], 64);
}

// Word k of a row of `left` meets row k of `right`. The bytes of `left` are signed, and those of `right` unsigned.
MODEL __attribute__((no_sanitize("address", "undefined"))) void model_dot(int is_int8, int sums, int left, int right) {
  Register *c = tile(sums), *a = tile(left), *b = tile(right);
  for (int m = 0; m < 16; ++m) {
    for (int k = 0; k < 16; ++k) {
      const Register word = {_mm512_set1_epi32(a[m].u32[k])};
      if (is_int8) c[m].integers = model_dpbusd(c[m].integers, b[k].integers, word.integers);
      if (!is_int8) c[m].floats = model_dpbf16(c[m].floats, word.pairs, b[k].pairs);
    }
  }
}

#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbsud
#undef _tile_dpbf16ps
#define _mm512_dpbusd_epi32 model_dpbusd
#define _mm512_dpbf16_ps model_dpbf16
#define _mm512_cvtne2ps_pbh model_cvtne2
#define _tile_loadconfig model_loadconfig
#define _tile_release() (tiles.is_configured = 0)
#define _tile_loadd model_loadd
#define _tile_stored model_stored
#define _tile_dpbsud(sums, left, right) model_dot(1, sums, left, right)
#define _tile_dpbf16ps(sums, left, right) model_dot(0, sums, left, right)
