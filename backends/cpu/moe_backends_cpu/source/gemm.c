// The kernel for blocks of many rows. It widens a panel of weights once, and multiplies all of the block's rows by it.
#include "panel.h"

typedef struct {
  Line panel[CHUNK];
  Line stored[CHUNK];  // the weights' words, transposed
  Line scales[];       // a line for each group, and then the same for the zero points
} Scratch;

int64_t kernel_scratch_bytes(int64_t groups) { return sizeof(Scratch) + 2 * round_up(groups, LANES) * sizeof(Line); }

// A block is stored chunk by chunk, as [chunks, count, CHUNK] words, so that the panel's inputs are contiguous.
INLINE void pack_as(int operand, const Matrix* matrix, const float* restrict values, int row, int count, float* block) {
  const int size = CHUNK * per_word(operand);
  for (int64_t first = 0; first < matrix->depth; first += size) {
    void* to = block + (first / size * count + row) * CHUNK;
    if (operand == INT8) {
      for (int i = 0; i < size; ++i) ((int8_t*)to)[i] = values[first + i] == values[first + i] ? values[first + i] : 0;
    } else {
      write_floats(operand, values + first, size, to);
    }
  }
  if (operand == INT8) {  // the weights are made unsigned by adding 128, and this undoes that
    int32_t sum = 0;
    for (int64_t i = 0; i < matrix->depth; ++i) sum += values[i] == values[i] ? (int32_t)values[i] : 0;
    memcpy(block + count * padded_depth(matrix) / 4 + row, &(int32_t){-128 * sum}, sizeof sum);
  }
}

// Transpose `words` words, from byte `first` on, of rows of `bytes` bytes. Whatever lies beyond them becomes zeros.
static void transpose_words(const Strip* strip, const uint8_t* from, int64_t stride, int64_t bytes, int64_t first,
                            int64_t words, uint32_t flip, Line* to) {
  for (int vector = 0; vector < VECTORS; ++vector) {
    for (int64_t word = 0; word < words; word += LANES) {
      const int64_t offset = first + 4 * word, rows = strip->rows - vector * LANES;
      Words tile[LANES];
      if (rows >= LANES && offset + (int64_t)sizeof(Words) <= bytes) {
        const uint8_t* corner = from + vector * LANES * stride + offset;
        UNROLL for (int r = 0; r < LANES; ++r) tile[r] = load_words(corner + r * stride);
      } else {
        Words edge[LANES] = {0};
        for (int r = 0; r < min(rows, LANES) && offset < bytes; ++r)
          memcpy(&edge[r], from + (vector * LANES + r) * stride + offset, min(bytes - offset, sizeof(Words)));
        UNROLL for (int r = 0; r < LANES; ++r) tile[r] = edge[r];
      }
      transpose(tile);
      UNROLL for (int i = 0; i < LANES; ++i) to[word + i][vector] = tile[i] ^ flip;
    }
  }
}

INLINE Words as_operand(int operand, const Floats* weights) {
#ifdef HAS_BF16
  if (operand == BF16) return pair_bf16(weights[0], weights[1]);
#endif
  return (Words)weights[0];
}

// Dequantize `words` lines of stored words, which start at word number `first` of the rows, into the panel.
INLINE void widen_as(int type, int operand, bool is_indexed, const Strip* strip, const Line* stored, int64_t first,
                     int words, Scratch* scratch) {
  const Line *scales = scratch->scales, *zeros = scales + round_up(strip->groups, LANES);
  const int count = per_word(type), lines = count / per_word(operand);
  for (int word = 0; word < words; ++word) {
    for (int vector = 0; vector < VECTORS; ++vector) {
      const Words codes = stored[word][vector];
      Floats weights[8], scale = splat(unit(type)), offset = {0};
      UNROLL for (int index = 0; index < count; ++index) {
        if (bits_of(type) < 16 && (is_indexed || index == 0) && strip->scales) {
          const int64_t column = min((first + word) * count + index, strip->matrix->depth - 1);
          const int group = is_indexed ? strip->group_index[column] : strip->word_groups[first + word];
          scale = (Floats)scales[group][vector] * unit(type);
          if (strip->zeros) offset = -(Floats)zeros[group][vector] * (Floats)scales[group][vector];
        }
        weights[index] = unpack(type, codes, index);
        if (bits_of(type) < 16) weights[index] = fma_lanes(weights[index], scale, offset);
      }
      UNROLL for (int line = 0; line < lines; ++line)
        scratch->panel[word * lines + line][vector] = as_operand(operand, weights + line * per_word(operand));
    }
  }
}

// Fill `lines` lines of the panel, which are the lines from `first` on of the whole strip.
INLINE void fill_panel(int operand, const Strip* strip, int64_t first, int lines, Scratch* scratch) {
  const Matrix* matrix = strip->matrix;
  const int type = matrix->values.type, ratio = per_word(type) / per_word(operand);
  const int64_t stride = matrix->values.row_stride, word = first / ratio;
  if (type == operand) {
    const uint32_t flip = operand == INT8 ? 0x80808080 : 0;
    transpose_words(strip, strip->values, stride, row_bytes(matrix), 4 * word, lines, flip, scratch->panel);
    return;
  }
  if (word % LINE_STEP == 0) {  // a whole cache line of each row is read at once, though it may fill two panels
    const int words = round_up(lines / ratio, LINE_STEP);
    transpose_words(strip, strip->values, stride, row_bytes(matrix), 4 * word, words, 0, scratch->stored);
  }
  const Line* stored = scratch->stored + word % LINE_STEP;
#define WIDEN(type)                                                             \
  if ((type == INT4 || type == INT8) && strip->group_index) {                   \
    widen_as(type, operand, true, strip, stored, word, lines / ratio, scratch); \
  } else if (bits_of(type) < bits_of(operand)) {                                \
    widen_as(type, operand, false, strip, stored, word, lines / ratio, scratch); \
  }
  if (operand != INT8) FOR_TYPE(type, WIDEN)
}

INLINE void multiply_as(int operand, const Strip* strip, const float* block, int count, Line* sums, Scratch* scratch) {
  const Matrix* matrix = strip->matrix;
  const int64_t lines = round_up(ceil_div(matrix->depth, per_word(operand)), LINE_STEP), groups = strip->groups;
  const float* const tables[] = {strip->scales, strip->zeros};
  for (int i = 0; i < 2 && tables[i]; ++i) {
    const int64_t words = round_up(groups, LANES);
    Line* to = scratch->scales + i * words;
    transpose_words(strip, (const uint8_t*)tables[i], 4 * strip->scale_stride, 4 * words, 0, words, 0, to);
  }
  const int64_t bytes = STRIP * matrix->values.row_stride;
  Stream stream = new_stream(operand, count, lines, (uintptr_t)strip->values + bytes, bytes);
  memset(sums, 0, count * sizeof(Line));
#ifdef HAS_AMX
  if (operand != F32) configure_tiles();
#endif
  for (int64_t first = 0; first < lines; first += CHUNK) {
    const int filled = min(CHUNK, lines - first);
    fill_panel(operand, strip, first, filled, scratch);
    multiply_panel(operand, (const uint32_t*)block + first * count, count, scratch->panel, filled, sums, &stream);
  }
#ifdef HAS_AMX
  if (operand != F32) release_tiles();
#endif
  for (int row = 0; row < count && operand == INT8; ++row) {
    const uint32_t correction = as_bits(block[count * padded_depth(matrix) / 4 + row]);
    for (int vector = 0; vector < VECTORS; ++vector)
      sums[row][vector] = (Words)__builtin_convertvector((Integers)(sums[row][vector] + correction), Floats);
  }
}

#define DEFINE_GEMM(operand)                                                                                        \
  static void pack_##operand(const Matrix* matrix, const float* values, int row, int count, float* block) {         \
    pack_as(operand, matrix, values, row, count, block);                                                            \
  }                                                                                                                 \
  static void multiply_##operand(const Strip* strip, const float* block, int count, float* sums, void* scratch) {   \
    multiply_as(operand, strip, block, count, (Line*)sums, scratch);                                                \
  }                                                                                                                 \
  static const Kernel GEMM_##operand = {pack_##operand, multiply_##operand, false};

DEFINE_GEMM(F32)
#ifdef HAS_VNNI
DEFINE_GEMM(INT8)
#endif
#ifdef HAS_BF16
DEFINE_GEMM(BF16)
#endif

const Kernel* choose_kernel(const Matrix* matrix, int64_t dtype, int count) {
  if (count <= GEMV_MAX_INPUTS && !matrix->group_index.data) return &GEMV;
#ifdef HAS_VNNI
  const bool fits_int32 = matrix->depth < (1ll << 31) / (128 * 128);
  if (matrix->values.type == INT8 && matrix->input_type == INT8 && fits_int32) return &GEMM_INT8;
#endif
#ifdef HAS_BF16
  if (dtype == BF16 && (matrix->values.type == BF16 || matrix->scales.data)) return &GEMM_BF16;
#endif
  return &GEMM_F32;
}
