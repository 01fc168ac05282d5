// The number formats in plain C. This is the definition against which every instruction set is tested.
//
// The conversions have no branches or library calls, so that the compiler vectorizes the loops around them.
#pragma once

#include <math.h>
#include <string.h>

#include "interface.h"

#define INLINE static inline __attribute__((always_inline))

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t ceil_div(int64_t total, int64_t step) { return (total + step - 1) / step; }
INLINE int64_t round_up(int64_t total, int64_t step) { return ceil_div(total, step) * step; }

// These two keep a NaN in `value`.
INLINE float at_most(float value, float limit) { return value > limit ? limit : value; }
INLINE float at_least(float value, float limit) { return value < limit ? limit : value; }

INLINE int bits_of(int64_t type) {
  switch (type) {
    case INT4: case E2M1: return 4;
    case INT8: case E4M3: case E8M0: return 8;
    case BF16: case F16: return 16;
    default: return 32;
  }
}

INLINE float as_float(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

INLINE uint32_t as_bits(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

INLINE float from_bf16(uint32_t code) { return as_float(code << 16); }

INLINE float from_f16(uint32_t code) {
  const int32_t magnitude = code & 0x7FFF;
  const float normal = as_float((magnitude << 13) + ((magnitude >= 0x7C00 ? 224 : 112) << 23));
  return as_float(as_bits(magnitude < 0x400 ? magnitude * 0x1p-24f : normal) | (code & 0x8000) << 16);
}

INLINE float from_e4m3(uint32_t code) {
  const int32_t magnitude = code & 0x7F;
  const float normal = magnitude == 0x7F ? NAN : as_float((magnitude << 20) + (120 << 23));
  return as_float(as_bits(magnitude < 8 ? magnitude * 0x1p-9f : normal) | (code & 0x80) << 24);
}

INLINE float from_e8m0(uint32_t code) { return as_float(code << 23 | (code == 0 || code == 255 ? 1 << 22 : 0)); }

INLINE float from_e2m1(uint32_t code) {
  static const float magnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  return code & 8 ? -magnitudes[code & 7] : magnitudes[code & 7];
}

INLINE uint16_t to_bf16(float value) {
  const uint32_t bits = as_bits(value);
  return value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

INLINE uint16_t to_f16(float value) {
  const float magnitude = at_most(fabsf(value), 65536);  // which becomes infinity
  const uint32_t bits = as_bits(magnitude);
  const uint32_t subnormal = as_bits(magnitude + 0.5f) - as_bits(0.5f);  // floats near 0.5 are 2^-24 apart
  const uint32_t normal = (bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
  return (value != value ? 0x7E00 : magnitude < 0x1p-14f ? subnormal : normal) | (as_bits(value) >> 16 & 0x8000);
}

// Return value number `index` of an array. The even one of two 4-bit values is in the low nibble.
INLINE float value_at(int64_t type, const void* data, int64_t index) {
  const uint8_t* bytes = data;
  switch (type) {
    case BF16: return from_bf16(((const uint16_t*)data)[index]);
    case F16: return from_f16(((const uint16_t*)data)[index]);
    case INT8: return (int8_t)bytes[index];
    case E4M3: return from_e4m3(bytes[index]);
    case E8M0: return from_e8m0(bytes[index]);
    case INT4: return (bytes[index / 2] >> index % 2 * 4 & 15) - 8;
    case E2M1: return from_e2m1(bytes[index / 2] >> index % 2 * 4 & 15);
    default: return ((const float*)data)[index];
  }
}

INLINE const uint8_t* row_of(const Rows* rows, int64_t slot, int64_t part, int64_t row) {
  return rows->data + slot * rows->slot_stride + part * rows->part_stride + row * rows->row_stride;
}

// Return the address of value number `index`.
INLINE void* address_in(Array array, int64_t index) { return (uint8_t*)array.data + index * (bits_of(array.type) / 8); }

INLINE int64_t groups_of(const Matrix* matrix) { return ceil_div(matrix->depth, matrix->group_size); }

// Convert `count` values to or from float32.
void read_floats(int64_t type, const void* restrict from, int64_t count, float* restrict to);
void write_floats(int64_t type, const float* restrict from, int64_t count, void* restrict to);

// Quantize one input row of `matrix` in place, after rounding it to `dtype`. Return a factor: the row stands for its
// new values times that. If the whole row has one scale, the values are those of `input_type`, and so exact in 16 bits.
float quantize_input(const Matrix* matrix, int64_t slot, int64_t dtype, float* row);
