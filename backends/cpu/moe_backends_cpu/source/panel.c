// Multiplying input rows by a panel, in vector registers or in the tiles of AMX.
#include "panel.h"

INLINE Words dot(int operand, Words sums, Words weights, Words inputs) {
#ifdef HAS_VNNI
  if (operand == INT8) return dot_int8(sums, weights, inputs);
#endif
#ifdef HAS_BF16
  if (operand == BF16) return dot_bf16(sums, weights, inputs);
#endif
  return (Words)fma_lanes((Floats)weights, (Floats)inputs, (Floats)sums);
}

// Multiply `rows` input rows by TILE_VECTORS vectors of each line, from number `first` on.
INLINE void multiply_in_registers(int operand, int rows, int first, const uint32_t* inputs, const Line* panel,
                                  int lines, Line* sums, Stream* stream) {
  Words tile[TILE_ROWS][TILE_VECTORS];
  Stream ahead = *stream;
  UNROLL for (int r = 0; r < rows; ++r) {
    UNROLL for (int v = 0; v < TILE_VECTORS; ++v) tile[r][v] = sums[r][first + v];
  }
  for (int line = 0; line < lines; ++line, ahead.next += ahead.step) {
    prefetch(ahead.next);
    UNROLL for (int r = 0; r < rows; ++r) {
      const Words input = inputs[r * CHUNK + line] + (Words){0};
      UNROLL for (int v = 0; v < TILE_VECTORS; ++v)
        tile[r][v] = dot(operand, tile[r][v], panel[line][first + v], input);
    }
  }
  UNROLL for (int r = 0; r < rows; ++r) {
    UNROLL for (int v = 0; v < TILE_VECTORS; ++v) sums[r][first + v] = tile[r][v];
  }
  *stream = ahead;
}

INLINE void multiply_in_vectors(int operand, const uint32_t* inputs, int count, const Line* panel, int lines,
                                Line* sums, Stream* stream) {
  // The tiles have nearly equal heights, since one of a single row would wait for its own results.
  for (int row = 0, tiles = (count + TILE_ROWS - 1) / TILE_ROWS; tiles > 0; --tiles) {
    const int rows = (count - row) / tiles;
    for (int first = 0; first < VECTORS; first += TILE_VECTORS) {
      switch (rows) {
#define CASE(n) \
  case n: multiply_in_registers(operand, n, first, inputs + row * CHUNK, panel, lines, sums + row, stream); break;
        CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6)
      }
    }
    row += rows;
  }
}

#ifdef HAS_AMX
#include "amx.h"
#endif

void multiply_panel(int operand, const uint32_t* inputs, int count, const Line* panel, int lines, Line* sums,
                    Stream* stream) {
  if (operand == F32) multiply_in_vectors(F32, inputs, count, panel, lines, sums, stream);
#if defined(HAS_AMX)
  if (operand == BF16) multiply_in_tiles(BF16, inputs, count, panel, lines, sums, stream);
  if (operand == INT8) multiply_in_tiles(INT8, inputs, count, panel, lines, sums, stream);
#else
#ifdef HAS_BF16
  if (operand == BF16) multiply_in_vectors(BF16, inputs, count, panel, lines, sums, stream);
#endif
#ifdef HAS_VNNI
  if (operand == INT8) multiply_in_vectors(INT8, inputs, count, panel, lines, sums, stream);
#endif
#endif
}

Stream new_stream(int operand, int count, int64_t lines, uintptr_t start, int64_t bytes) {
#ifdef HAS_AMX
  const int64_t squares = ceil_div(count, 2 * AMX_ROWS) * (VECTORS / 2);
  if (operand != F32) return (Stream){start, bytes / (squares * lines / LINE_STEP)};
#endif
  const int64_t tiles = ceil_div(count, TILE_ROWS) * (VECTORS / TILE_VECTORS);
  return (Stream){start, min(bytes / (tiles * lines), CACHE_LINE_BYTES)};
}
