// Converting whole rows, and quantizing activations as `reference.fake_quantize_inputs` does.
#include "formats.h"

#include <float.h>

INLINE void read_as(int type, const void* restrict from, int64_t count, float* restrict to) {
  for (int64_t i = 0; i < count; ++i) to[i] = value_at(type, from, i);
}

void read_floats(int64_t type, const void* restrict from, int64_t count, float* restrict to) {
  switch (type) {
    case BF16: read_as(BF16, from, count, to); break;
    case F16: read_as(F16, from, count, to); break;
    case INT8: read_as(INT8, from, count, to); break;
    case E4M3: read_as(E4M3, from, count, to); break;
    case E8M0: read_as(E8M0, from, count, to); break;
    default: memcpy(to, from, count * sizeof(float));
  }
}

void write_floats(int64_t type, const float* restrict from, int64_t count, void* restrict to) {
  uint16_t* halves = to;
  if (type == BF16) {
    for (int64_t i = 0; i < count; ++i) halves[i] = to_bf16(from[i]);
  } else if (type == F16) {
    for (int64_t i = 0; i < count; ++i) halves[i] = to_f16(from[i]);
  } else {
    memcpy(to, from, count * sizeof(float));
  }
}

// A type to which activations are rounded: its largest value and that value's exponent, the bits after its leading
// one, and the value below which its steps get no smaller.
typedef struct {
  float largest;
  int exponent, mantissa_bits;
  float smallest_normal;
} Grid;

static Grid grid_of(int64_t type) {
  return type == INT8 ? (Grid){127, 6, 7, 128} : type == E4M3 ? (Grid){448, 8, 3, 0x1p-6f} : (Grid){6, 2, 1, 1};
}

// Adding a float whose last bit is worth one step of the grid rounds to that step, with ties to even.
INLINE float round_to(Grid grid, float value) {
  const float magnitude = at_most(fabsf(value), grid.largest);
  const uint32_t binade = as_bits(at_least(magnitude, grid.smallest_normal)) & 0x7F800000;
  const float shifter = as_float(binade + ((23u - grid.mantissa_bits) << 23));
  return copysignf(magnitude + shifter - shifter, value);
}

static float dynamic_scale(Grid grid, int64_t scale_type, float global, const float* values, int64_t count) {
  int32_t amax = 0;  // compared as integers, a NaN is the largest
  for (int64_t i = 0; i < count; ++i) {
    const int32_t magnitude = as_bits(values[i]) & 0x7FFFFFFF;
    amax = magnitude > amax ? magnitude : amax;
  }
  if (amax >> 23 == 255) return NAN;
  if (scale_type == E8M0) return from_e8m0(max((amax >> 23) - grid.exponent, 1));
  if (scale_type == E4M3) return round_to(grid_of(E4M3), at_least(as_float(amax) / (grid.largest * global), 0x1p-9f));
  return at_least(as_float(amax) / grid.largest, FLT_MIN);
}

float quantize_input(const Matrix* matrix, int64_t slot, int64_t dtype, float* row) {
  const Grid grid = grid_of(matrix->input_type);
  const int64_t depth = matrix->depth, size = matrix->input_group_size;
  if (dtype == BF16) {
    for (int64_t i = 0; i < depth; ++i) row[i] = from_bf16(to_bf16(row[i]));
  } else if (dtype == F16) {
    for (int64_t i = 0; i < depth; ++i) row[i] = from_f16(to_f16(row[i]));
  }
  // A static scale is the only one, except with e4m3 scales, which it multiplies.
  const float global = matrix->input_scale.data ? value_at(F32, row_of(&matrix->input_scale, slot, 0, 0), 0) : 1;
  const bool is_dynamic = !matrix->input_scale.data || matrix->input_scale_type == E4M3;
  float scale = 1;
  for (int64_t first = 0; first < depth; first += size) {
    const int64_t count = min(size, depth - first);
    if (is_dynamic) scale = dynamic_scale(grid, matrix->input_scale_type, global, row + first, count);
    const float divisor = scale * global, factor = size < depth ? scale : 1;
    for (int64_t i = first; i < first + count; ++i) row[i] = round_to(grid, row[i] / divisor) * factor;
  }
  return size < depth ? global : scale * global;
}
