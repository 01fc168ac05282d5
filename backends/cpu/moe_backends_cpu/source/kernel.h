// What a matrix kernel implements: the product of one block of input rows with one strip of an expert's weights.
//
// The kernels read the stored layout, in words of 32 bits that each hold 1 to 8 consecutive weights of a row.
#pragma once

#include "formats.h"

enum {
  STRIP = 64,        // the most weight rows in a strip
  BLOCK_ROWS = 256,  // the most input rows in a block
  PADDING = 512,     // an input row is padded with zeros to a multiple of this many values
  PACKED_SLACK = 4096,  // a kernel may read this many floats past the last block
};

// Consecutive rows of one part of one expert's matrix.
typedef struct {
  const Matrix* matrix;
  const uint8_t* values;
  int rows;
  const float *scales, *zeros;  // [rows, groups] and then one vector of padding, or null if there are none
  int64_t groups, scale_stride;
  const int32_t* word_groups;  // the group of each word of a padded row
  const int16_t* group_index;  // the group of each column, or null if `word_groups` holds
} Strip;

typedef struct {
  // Write a block's input row number `row` of `count`, in the layout that `multiply` reads. `values` is padded.
  void (*pack)(const Matrix* matrix, const float* values, int row, int count, float* block);
  // Write the products as float32 [count, STRIP]. `sums` has room for BLOCK_ROWS rows.
  void (*multiply)(const Strip* strip, const float* block, int count, float* sums, void* scratch);
  bool takes_short_strips;  // its time shrinks with the rows of a strip
} Kernel;

INLINE int per_word(int64_t type) { return 32 / bits_of(type); }
INLINE int64_t row_bytes(const Matrix* matrix) { return ceil_div(matrix->depth * bits_of(matrix->values.type), 8); }
INLINE int64_t padded_depth(const Matrix* matrix) { return round_up(matrix->depth, PADDING); }

// Return the floats that a block has for each of its rows. With zero points, the GEMV adds a sum for each word.
INLINE int64_t packed_floats(const Matrix* matrix) {
  return padded_depth(matrix) + (matrix->zeros.data ? padded_depth(matrix) / 4 : 0);
}

// Return the kernel for `count` rows of a layer whose dtype is `dtype`. Nothing else may affect the choice.
const Kernel* choose_kernel(const Matrix* matrix, int64_t dtype, int count);

// Return the bytes of scratch memory that any kernel needs for a matrix with `groups` groups in a row.
int64_t kernel_scratch_bytes(int64_t groups);
