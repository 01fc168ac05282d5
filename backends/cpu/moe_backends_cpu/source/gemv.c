// The kernel for one to four input rows, which streams the weights once and decodes them in registers.
//
// A step loads one vector of words from each of a few weight rows. Each lane then holds consecutive weights of one
// group, so that their products are summed before one multiplication by the scale. The inputs are stored in the order
// in which the weights leave the words, and so no weight has to change lanes.
//
// The rows of a step lie far apart, one in each section of the strip. Memory is then read as a few ascending streams,
// which the processor's prefetcher follows. It loses track of adjacent short rows that are read in turns.
#include "simd.h"

enum { PREFETCH_BYTES = 2048 };

INLINE void pack_as(int type, const Matrix* matrix, const float* restrict values, float* restrict row) {
  const int count = per_word(type);
  for (int64_t first = 0; first < matrix->depth; first += LANES * count) {
    for (int lane = 0; lane < LANES; ++lane) {
      UNROLL for (int index = 0; index < count; ++index)
        row[first + index * LANES + lane] = values[first + lane * count + index];
    }
    if ((type == INT4 || type == INT8) && matrix->zeros.data) {
      Floats sum = {0};
      UNROLL for (int index = 0; index < count; ++index) sum += load_floats(row + first + index * LANES);
      *(Floats*)(row + padded_depth(matrix) + first / count) = sum * (-1 / unit(type));
    }
  }
}

static void pack(const Matrix* matrix, const float* values, int row, int count, float* block) {
#define PACK(type) pack_as(type, matrix, values, block + row * packed_floats(matrix))
  FOR_TYPE(matrix->values.type, PACK)
}

INLINE uint32_t section_rows(const Strip* strip) { return ceil_div(strip->rows, GEMV_ROWS); }

// Multiply row number `first` of each of GEMV_ROWS sections. Past the strip's end they repeat its last row.
INLINE void multiply_rows(int type, int count, const Strip* strip, int first, const float* block, float* sums) {
  const Matrix* matrix = strip->matrix;
  const int64_t bytes = row_bytes(matrix), stride = matrix->values.row_stride, input_stride = packed_floats(matrix);
  const int64_t whole_steps = bytes / sizeof(Words), steps = ceil_div(bytes, sizeof(Words));
  // At the end of its section, a stream goes on in the same section of the next strip.
  const uint32_t section = section_rows(strip), lead = 1 + (PREFETCH_BYTES - 1) / (uint32_t)bytes;
  const int64_t ahead = (lead + (first + lead) / section * section * (GEMV_ROWS - 1)) * stride;
  const bool has_scales = bits_of(type) < 16 && strip->scales;
  const bool has_zeros = (type == INT4 || type == INT8) && strip->zeros;
  const float *input_sums = block + padded_depth(matrix), *scales = strip->scales, *zeros = strip->zeros;
  const int values = per_word(type);
  const uint8_t* rows[GEMV_ROWS];
  int64_t scale_rows[GEMV_ROWS];
  Floats totals[GEMV_ROWS][GEMV_MAX_INPUTS];
  UNROLL for (int r = 0; r < GEMV_ROWS; ++r) {
    rows[r] = strip->values + min(first + r * section, strip->rows - 1) * stride;
    scale_rows[r] = min(first + r * section, strip->rows - 1) * strip->scale_stride;
    UNROLL for (int i = 0; i < count; ++i) totals[r][i] = (Floats){0};
  }
  for (int64_t step = 0; step < steps; ++step) {
    Words words[GEMV_ROWS];
    Floats products[GEMV_ROWS][GEMV_MAX_INPUTS];
    UNROLL for (int r = 0; r < GEMV_ROWS; ++r) {
      const uint8_t* from = rows[r] + step * sizeof(Words);
      __builtin_prefetch((const void*)((uintptr_t)from + ahead));  // it may lie beyond the tensor, which is harmless
      if (__builtin_expect(step < whole_steps, true)) {
        words[r] = load_words(from);
      } else {
        words[r] = load_bytes(from, bytes % sizeof(Words));
      }
    }
    UNROLL for (int index = 0; index < values; ++index) {
      UNROLL for (int r = 0; r < GEMV_ROWS; ++r) {
        const Floats weights = unpack(type, words[r], index);
        UNROLL for (int i = 0; i < count; ++i) {
          const Floats inputs = load_floats(block + i * input_stride + (step * values + index) * LANES);
          if (bits_of(type) >= 16) {
            totals[r][i] = fma_lanes(weights, inputs, totals[r][i]);
          } else {
            products[r][i] = index ? fma_lanes(weights, inputs, products[r][i]) : weights * inputs;
          }
        }
      }
    }
    if (has_scales) {
      const uint32_t group = strip->word_groups[step * LANES];
      const Words lanes = load_words(strip->word_groups + step * LANES) - group;
      if (has_zeros) {
        UNROLL for (int r = 0; r < GEMV_ROWS; ++r) {
          const Floats zero = permute_lanes(load_floats(zeros + scale_rows[r] + group), lanes);
          UNROLL for (int i = 0; i < count; ++i)
            products[r][i] = fma_lanes(zero, load_floats(input_sums + i * input_stride + step * LANES), products[r][i]);
        }
      }
      UNROLL for (int r = 0; r < GEMV_ROWS; ++r) {
        const Floats scale = permute_lanes(load_floats(scales + scale_rows[r] + group), lanes);
        UNROLL for (int i = 0; i < count; ++i) totals[r][i] = fma_lanes(products[r][i], scale, totals[r][i]);
      }
    } else if (bits_of(type) < 16) {
      UNROLL for (int r = 0; r < GEMV_ROWS; ++r) {
        UNROLL for (int i = 0; i < count; ++i) totals[r][i] += products[r][i];
      }
    }
  }
  UNROLL for (int i = 0; i < count; ++i) {
    UNROLL for (int r = 0; r < GEMV_ROWS; ++r)
      sums[i * STRIP + first + r * section] = sum_lanes(totals[r][i]) * unit(type);
  }
}

INLINE void multiply_as(int type, const Strip* strip, const float* block, int count, float* sums) {
  switch (count) {
#define CASE(n) \
  case n: for (int r = 0; r < section_rows(strip); ++r) multiply_rows(type, n, strip, r, block, sums); break;
    CASE(1) CASE(2) CASE(3) CASE(4)
  }
}

static void multiply(const Strip* strip, const float* block, int count, float* sums, void* scratch) {
#define MULTIPLY(type) multiply_as(type, strip, block, count, sums)
  FOR_TYPE(strip->matrix->values.type, MULTIPLY)
}

const Kernel GEMV = {pack, multiply, true};
