// Multiplying input rows by a panel in the tiles of AMX. Tiles 0 to 3 hold sums, 4 and 5 inputs, and 6 and 7 weights.
//
// A tile always has 16 rows. Those past a block's last are read and multiplied too, and their sums are ignored.

enum { AMX_ROWS = 16, INPUT_STRIDE = CHUNK * sizeof(uint32_t) };
_Static_assert(BLOCK_ROWS % AMX_ROWS == 0 && PACKED_SLACK >= AMX_ROWS * CHUNK, "whole tiles must stay in bounds");

void configure_tiles(void) {
  static const _Alignas(64) struct {
    uint8_t palette, reserved[15];
    uint16_t bytes[16];
    uint8_t rows[16];
  } config = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  _tile_loadconfig(&config);
}

void release_tiles(void) { _tile_release(); }

#define TILE_DOT(sums, inputs, weights) \
  if (operand == INT8) _tile_dpbsud(sums, inputs, weights); else _tile_dpbf16ps(sums, inputs, weights)

// Multiply 16 or 32 input rows by two vectors of each line, from number `first` on.
INLINE void multiply_square(int operand, bool is_tall, int first, const uint32_t* inputs, const Line* panel, int lines,
                            Line* sums, Stream* stream) {
  _tile_loadd(0, &sums[0][first], sizeof(Line));
  _tile_loadd(1, &sums[0][first + 1], sizeof(Line));
  if (is_tall) {
    _tile_loadd(2, &sums[AMX_ROWS][first], sizeof(Line));
    _tile_loadd(3, &sums[AMX_ROWS][first + 1], sizeof(Line));
  }
  for (int line = 0; line < lines; line += LINE_STEP) {
    _tile_loadd(4, inputs + line, INPUT_STRIDE);
    _tile_loadd(6, &panel[line][first], sizeof(Line));
    TILE_DOT(0, 4, 6);
    _tile_loadd(7, &panel[line][first + 1], sizeof(Line));
    TILE_DOT(1, 4, 7);
    if (is_tall) {
      _tile_loadd(5, inputs + AMX_ROWS * CHUNK + line, INPUT_STRIDE);
      TILE_DOT(2, 5, 6);
      TILE_DOT(3, 5, 7);
    }
    for (int64_t offset = 0; offset < stream->step; offset += CACHE_LINE_BYTES) prefetch(stream->next + offset);
    stream->next += stream->step;
  }
  _tile_stored(0, &sums[0][first], sizeof(Line));
  _tile_stored(1, &sums[0][first + 1], sizeof(Line));
  if (is_tall) {
    _tile_stored(2, &sums[AMX_ROWS][first], sizeof(Line));
    _tile_stored(3, &sums[AMX_ROWS][first + 1], sizeof(Line));
  }
}

INLINE void multiply_in_tiles(int operand, const uint32_t* inputs, int count, const Line* panel, int lines, Line* sums,
                              Stream* stream) {
  for (int row = 0; row < count; row += 2 * AMX_ROWS) {
    for (int first = 0; first < VECTORS; first += 2)
      multiply_square(operand, count - row > AMX_ROWS, first, inputs + row * CHUNK, panel, lines, sums + row, stream);
  }
}
