// The matrix kernel in plain C, which replaces the GEMV and the GEMM in the instruction set "plain".
#include "kernel.h"

static void pack(const Matrix* matrix, const float* values, int row, int count, float* block) {
  memcpy(block + row * matrix->depth, values, matrix->depth * sizeof(float));
}

static float weight_at(const Strip* strip, int row, int64_t column) {
  const Matrix* matrix = strip->matrix;
  const float value = value_at(matrix->values.type, strip->values + row * matrix->values.row_stride, column);
  if (!strip->scales) return value;
  const int64_t group = strip->group_index ? strip->group_index[column] : column / matrix->group_size;
  const int64_t index = row * strip->scale_stride + group;
  return (value - (strip->zeros ? strip->zeros[index] : 0)) * strip->scales[index];
}

static void multiply(const Strip* strip, const float* block, int count, float* sums, void* scratch) {
  const int64_t depth = strip->matrix->depth;
  for (int row = 0; row < strip->rows; ++row) {
    double totals[BLOCK_ROWS] = {0};
    for (int64_t column = 0; column < depth; ++column) {
      const double weight = weight_at(strip, row, column);
      for (int input = 0; input < count; ++input) totals[input] += weight * block[input * depth + column];
    }
    for (int input = 0; input < count; ++input) sums[input * STRIP + row] = totals[input];
  }
}

const Kernel* choose_kernel(const Matrix* matrix, int64_t dtype, int count) {
  static const Kernel plain = {pack, multiply, true};
  return &plain;
}

int64_t kernel_scratch_bytes(int64_t groups) { return 0; }
