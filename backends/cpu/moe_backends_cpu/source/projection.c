#include "projection.h"

enum {
  ROWS_PER_WORKER = 128,  // in a wave
  MAX_WAVE_ROWS = 4096,
  MIN_STRIP = 8,
  VECTOR_FLOATS = CACHE_LINE / sizeof(float),
};

// A worker's own memory.
typedef struct {
  float *sums, *row, *scales, *zeros;
  void* kernel;
} Scratch;

typedef struct {
  const Projector* projector;
  const Matrix* matrix;
  Wave wave;
  Source source;
  const void* context;
  float* out;
  bool accumulates;
  int64_t groups, strip_rows, strips_per_part;
} Product;

Extent including(Extent extent, const Matrix* matrix) {
  if (!matrix->values.data) return extent;
  return (Extent){max(extent.packed_floats, packed_floats(matrix)), max(extent.groups, groups_of(matrix))};
}

int wave_rows(const Resources* resources, int64_t routes) {
  return min(routes, min(MAX_WAVE_ROWS, max(BLOCK_ROWS, ROWS_PER_WORKER * resources->threads)));
}

int64_t split_into_blocks(int64_t slot, int64_t count, Block* blocks) {
  const int64_t total = ceil_div(count, BLOCK_ROWS);
  for (int64_t i = 0; i < total; ++i) blocks[i] = (Block){slot, 0, count * (i + 1) / total - count * i / total};
  return total;
}

Wave next_wave(Block* blocks, int64_t count, int max_rows) {
  Wave wave = {blocks, 0, 0};
  for (; wave.count < count && wave.rows + blocks[wave.count].count <= max_rows; ++wave.count) {
    blocks[wave.count].first = wave.rows;
    wave.rows += blocks[wave.count].count;
  }
  return wave;
}

static int64_t scale_floats(Extent extent) { return STRIP * extent.groups + VECTOR_FLOATS; }

static int64_t scratch_floats(Extent extent) {
  return BLOCK_ROWS * STRIP + extent.packed_floats + 2 * scale_floats(extent);
}

Projector new_projector(Arena* arena, Extent extent, int max_rows, int64_t dtype) {
  Projector projector = {arena->resources, dtype, extent};
  projector.packed = take(arena, (max_rows * extent.packed_floats + PACKED_SLACK) * sizeof(float));
  projector.factors = take(arena, max_rows * sizeof(float));
  projector.word_groups = take(arena, extent.packed_floats * sizeof(int32_t));
  projector.scratch_bytes = scratch_floats(extent) * sizeof(float) + kernel_scratch_bytes(extent.groups);
  projector.scratch = take(arena, arena->resources->threads * projector.scratch_bytes);
  return projector;
}

static Scratch scratch_of(const Projector* projector, int worker) {
  float* sums = (float*)(projector->scratch + worker * projector->scratch_bytes);
  const Extent extent = projector->extent;
  float *row = sums + BLOCK_ROWS * STRIP, *scales = row + extent.packed_floats;
  return (Scratch){sums, row, scales, scales + scale_floats(extent), sums + scratch_floats(extent)};
}

static const Block* block_of(Wave wave, int row) {
  int64_t low = 0;
  for (int64_t high = wave.count; high - low > 1;) {
    const int64_t middle = (low + high) / 2;
    *(wave.blocks[middle].first <= row ? &low : &high) = middle;
  }
  return &wave.blocks[low];
}

static float* packed_block(const Product* product, const Block* block) {
  return product->projector->packed + block->first * packed_floats(product->matrix);
}

static void pack_row(const void* context, int64_t row, int worker) {
  const Product* product = context;
  const Projector* projector = product->projector;
  const Matrix* matrix = product->matrix;
  const Block* block = block_of(product->wave, row);
  float* values = scratch_of(projector, worker).row;
  float factor = product->source(product->context, row, values);
  if (matrix->input_type) factor *= quantize_input(matrix, block->slot, projector->dtype, values);
  projector->factors[row] = factor;
  memset(values + matrix->depth, 0, (padded_depth(matrix) - matrix->depth) * sizeof(float));
  const Kernel* kernel = choose_kernel(matrix, projector->dtype, block->count);
  kernel->pack(matrix, values, row - block->first, block->count, packed_block(product, block));
}

// Convert `count` scales or zero points to float32, and prefetch as many for the next strip.
static const float* read_table(const Rows* table, const uint8_t* from, int64_t count, float* to) {
  const int64_t bytes = count * bits_of(table->type) / 8;
  for (int64_t offset = bytes; offset < 2 * bytes; offset += CACHE_LINE)
    __builtin_prefetch((const void*)((uintptr_t)from + offset), 0, 2);
  read_floats(table->type, from, count, to);
  return to;
}

// Return the strip with its scales. If a row has only one, that goes to `row_scales`, to be applied after the sum.
static Strip strip_at(const Product* product, int64_t slot, int64_t part, int64_t first, Scratch scratch,
                      float* row_scales) {
  const Matrix* matrix = product->matrix;
  Strip strip = {matrix, row_of(&matrix->values, slot, part, first), min(product->strip_rows, matrix->width - first)};
  for (int row = 0; row < STRIP; ++row) row_scales[row] = 1;
  if (!matrix->scales.data) return strip;

  strip.groups = product->groups, strip.word_groups = product->projector->word_groups;
  strip.scale_stride = matrix->group_rows > 1 ? 0 : strip.groups;  // no strip crosses a block of rows
  const int64_t count = (strip.rows - 1) * strip.scale_stride + strip.groups;
  const uint8_t* scales = row_of(&matrix->scales, slot, part, first / matrix->group_rows);
  strip.scales = read_table(&matrix->scales, scales, count, scratch.scales);
  if (matrix->zeros.data)
    strip.zeros = read_table(&matrix->zeros, row_of(&matrix->zeros, slot, part, first), count, scratch.zeros);
  if (matrix->group_index.data) strip.group_index = (const int16_t*)row_of(&matrix->group_index, slot, part, 0);
  if (strip.groups == 1 && !strip.zeros) {
    for (int row = 0; row < strip.rows; ++row) row_scales[row] = strip.scales[row * strip.scale_stride];
    strip.scales = NULL;
  }
  if (matrix->globals.data) {
    const float global = value_at(F32, row_of(&matrix->globals, slot, part, 0), 0);
    for (int row = 0; row < STRIP; ++row) row_scales[row] *= global;
  }
  return strip;
}

static void multiply_strip(const void* context, int64_t index, int worker) {
  const Product* product = context;
  const Projector* projector = product->projector;
  const Matrix* matrix = product->matrix;
  const int64_t strips = matrix->parts * product->strips_per_part, columns = matrix->parts * matrix->width;
  const Block* block = &product->wave.blocks[index / strips];
  const int64_t part = index % strips / product->strips_per_part;
  const int64_t first = index % product->strips_per_part * product->strip_rows;
  const Scratch scratch = scratch_of(projector, worker);
  float row_scales[STRIP], bias[STRIP] = {0};
  const Strip strip = strip_at(product, block->slot, part, first, scratch, row_scales);
  const Kernel* kernel = choose_kernel(matrix, projector->dtype, block->count);
  kernel->multiply(&strip, packed_block(product, block), block->count, scratch.sums, scratch.kernel);

  for (int i = 0; i < strip.rows && matrix->bias.data; ++i)
    bias[i] = value_at(matrix->bias.type, row_of(&matrix->bias, block->slot, part, first + i), 0);
  for (int row = 0; row < block->count; ++row) {
    const float factor = projector->factors[block->first + row], *restrict sums = scratch.sums + row * STRIP;
    float* restrict out = product->out + (block->first + row) * columns + part * matrix->width + first;
    if (product->accumulates) {
      for (int i = 0; i < strip.rows; ++i) out[i] += sums[i] * row_scales[i] * factor;
    } else {
      for (int i = 0; i < strip.rows; ++i) out[i] = sums[i] * row_scales[i] * factor + bias[i];
    }
  }
}

static void number_word_groups(const Matrix* matrix, int64_t groups, int32_t* word_groups) {
  const int64_t words = padded_depth(matrix) / per_word(matrix->values.type);
  const int64_t size = matrix->group_size / per_word(matrix->values.type);
  for (int64_t group = 0; group < groups; ++group) {
    const int64_t end = group == groups - 1 ? words : (group + 1) * size;
    for (int64_t word = group * size; word < end; ++word) word_groups[word] = group;
  }
}

// Return the rows in a strip, which are fewer than STRIP if that is the only way to keep all workers busy.
static int64_t strip_rows(const Projector* projector, const Matrix* matrix, Wave wave) {
  const int64_t all_rows = wave.count * matrix->parts * matrix->width, workers = projector->resources->threads;
  int64_t rows = STRIP;
  while (workers > 1 && rows > MIN_STRIP && all_rows < 4 * workers * rows) rows /= 2;
  for (int64_t i = 0; i < wave.count && rows < STRIP; ++i) {
    if (!choose_kernel(matrix, projector->dtype, wave.blocks[i].count)->takes_short_strips) return STRIP;
  }
  return rows;
}

void project(const Projector* projector, const Matrix* matrix, Wave wave, Source source, const void* context,
             float* out, bool accumulates) {
  const int64_t rows = strip_rows(projector, matrix, wave), strips = ceil_div(matrix->width, rows);
  const Product product = {projector, matrix, wave, source, context, out, accumulates, groups_of(matrix), rows, strips};
  if (matrix->scales.data) number_word_groups(matrix, product.groups, projector->word_groups);
  run_tasks(projector->resources, wave.rows, wave.rows * matrix->depth, pack_row, &product);
  const int64_t vectors = wave.rows * matrix->parts * matrix->width * matrix->depth / VECTOR_FLOATS;
  run_tasks(projector->resources, wave.count * matrix->parts * strips, vectors, multiply_strip, &product);
}
