// Vectors, and the weights in a vector of words. The header of each instruction set defines:
//
//   LANES                      the floats in a vector
//   GEMV_ROWS                  the weight rows that the GEMV reads at once
//   TILE_ROWS, TILE_VECTORS    the accumulators of the GEMM
//   fma_lanes, min_lanes, sum_lanes, permute_lanes, transpose
//   from_half, from_byte, from_nibble, which return value number `index` of each word, divided by `unit(type)`
#pragma once

#include "kernel.h"

#if defined(__AVX512F__)
enum { LANES = 16 };
#elif defined(__AVX2__)
enum { LANES = 8 };
#else
enum { LANES = 4 };
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef int32_t Integers __attribute__((vector_size(4 * LANES)));

#define UNROLL _Pragma("GCC unroll 16")

INLINE Floats splat(float value) { return value - (Floats){0}; }

INLINE Words load_words(const void* from) {
  Words words;
  memcpy(&words, from, sizeof words);
  return words;
}

INLINE Floats load_floats(const float* from) { return (Floats)load_words(from); }

// Fetch a line into the L2 cache. The address is an integer because it may lie beyond the tensor, which is harmless.
INLINE void prefetch(uintptr_t address) { __builtin_prefetch((const void*)address, 0, 2); }

#if defined(__AVX512F__)
#include "simd_avx512.h"
#elif defined(__AVX2__)
#include "simd_avx2.h"
#else
#include "simd_neon.h"
#endif

#ifndef __AVX512F__
// Load fewer bytes than a vector has, and fill up with zeros.
INLINE Words load_bytes(const uint8_t* from, int count) {
  union { Words words; volatile uint8_t bytes[sizeof(Words)]; } padded = {0};
  for (int i = 0; i < count; ++i) padded.bytes[i] = from[i];  // a call of memcpy would spill the accumulators
  return padded.words;
}
#endif

// Shifting the bits into place would make subnormal floats, which are very slow on Intel's processors. So every code is
// read as a normal number v, and a subnormal one is then 2v - 2^-6, which for all others is at least v.
INLINE Floats from_e4m3_lanes(Words words, int index) {
  const Words top = words << (24 - 8 * index);
  const Floats normal = (Floats)((top >> 4 & 0x07F00000) + (120 << 23));
  return (Floats)((Words)min_lanes(normal, fma_lanes(normal, splat(2), splat(-0x1p-6f))) | (top & 0x80000000));
}

// Return weight number `index` of each word, divided by `unit(type)`.
INLINE Floats unpack(int type, Words words, int index) {
  switch (type) {
    case BF16: return (Floats)(words << (16 - 16 * index) & 0xFFFF0000);
    case F16: return from_half(words, index);
    case INT8: return from_byte(words, index);
    case E4M3: return from_e4m3_lanes(words, index);
    case INT4: case E2M1: return from_nibble(type, words, index);
    default: return (Floats)words;
  }
}

// Expand `action(type)` for the type of a matrix's weights, which is then a constant.
#define FOR_TYPE(type, action)      \
  switch (type) {                   \
    case BF16: action(BF16); break; \
    case F16: action(F16); break;   \
    case INT8: action(INT8); break; \
    case E4M3: action(E4M3); break; \
    case INT4: action(INT4); break; \
    case E2M1: action(E2M1); break; \
    default: action(F32);           \
  }

enum { GEMV_MAX_INPUTS = 4 };
extern const Kernel GEMV;
