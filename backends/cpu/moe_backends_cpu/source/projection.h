// One matrix product for the sorted routes of several experts, shared out over the threads.
#pragma once

#include "kernel.h"
#include "workers.h"

// Consecutive sorted routes of one slot: at most BLOCK_ROWS, from row number `first` of their wave.
typedef struct {
  int64_t slot;
  int first, count;
} Block;

// The blocks that go through the layer together. There are few enough for their intermediate results to stay in cache.
typedef struct {
  const Block* blocks;
  int64_t count;
  int rows;
} Wave;

// Write input row number `row` of the wave to `values` as float32, and return a factor by which it is to be multiplied.
typedef float (*Source)(const void* context, int row, float* values);

// The largest sizes among the matrices that a `Projector` is to serve.
typedef struct {
  int64_t packed_floats, groups;
} Extent;

// The memory in which products are computed, one after another.
typedef struct {
  const Resources* resources;
  int64_t dtype;
  Extent extent;
  float *packed, *factors;
  int32_t* word_groups;
  uint8_t* scratch;  // `scratch_bytes` for each worker
  int64_t scratch_bytes;
} Projector;

Extent including(Extent extent, const Matrix* matrix);

// Return the most rows in a wave.
int wave_rows(const Resources* resources, int64_t routes);

// Divide one slot's `count` routes into blocks of nearly equal size. Return the number of blocks.
int64_t split_into_blocks(int64_t slot, int64_t count, Block* blocks);

// Return the next wave of `count` blocks, and number their rows.
Wave next_wave(Block* blocks, int64_t count, int max_rows);

Projector new_projector(Arena* arena, Extent extent, int max_rows, int64_t dtype);

// Write the product of the wave's input rows with `matrix` to `out`, [rows, parts * width], or add it to what is there.
void project(const Projector* projector, const Matrix* matrix, Wave wave, Source source, const void* context,
             float* out, bool accumulates);
