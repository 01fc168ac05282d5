// The panel of the GEMM: a chunk of a strip's weights, transposed and widened, which stays in the L1 cache.
//
// Each line of a panel has one word for each weight row. The word holds 1, 2 or 4 consecutive weights in the type of
// the operands, which is float32, bfloat16 or int8. That is also the layout of the right operand of AMX.
#pragma once

#include "simd.h"

#ifdef HAS_AMX
enum { CHUNK = 128 };  // the lines of a panel
#else
enum { CHUNK = 64 };
#endif

enum { VECTORS = STRIP / LANES, LINE_STEP = 16, CACHE_LINE_BYTES = 64 };
typedef Words Line[VECTORS];

// The next strip's weights. The arithmetic on this strip prefetches them, a little at each step.
typedef struct {
  uintptr_t next;
  int64_t step;  // the bytes from one prefetch to the next, which spreads them evenly over the arithmetic
} Stream;

// Add the products of `count` input rows, [count, CHUNK] words, with the first `lines` lines of a panel to `sums`.
void multiply_panel(int operand, const uint32_t* inputs, int count, const Line* panel, int lines, Line* sums,
                    Stream* stream);

// Return the stream that prefetches `bytes` from `start` on, while `count` rows are multiplied by `lines` lines in all.
Stream new_stream(int operand, int count, int64_t lines, uintptr_t start, int64_t bytes);

// With AMX, these two go around a thread's products of bfloat16 or int8 operands.
void configure_tiles(void);
void release_tiles(void);
