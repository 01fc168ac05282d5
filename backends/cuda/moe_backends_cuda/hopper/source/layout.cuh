// What the warps of a block share: the kernel's arguments, its shared memory and the barriers on it.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/numeric_types.h>

enum class Product { whole, blocks, unpacked };
enum class Element { plain, int4, e2m1 };
enum class Activation { none, relu2, silu, swiglu_clamp_input, swiglu_clamp_output, swiglu_oai, gelu, gelu_tanh };
enum class Stored { plain, reordered, e4m3 };

#include "plan.h"  // the types and constants of `plan.Plan.header`

// A call would put the sums on the stack, and make every product wait for the one before.
#define INLINE __forceinline__

constexpr int ceil_div(int total, int step) { return (total + step - 1) / step; }

constexpr bool IS_FIRST = ACTIVATION != Activation::none;  // it writes sorted rows, and the second a row for each route
constexpr bool SWAPPED = PRODUCT != Product::blocks;       // the weights are the left operand
constexpr int LINE = 128;                                  // bytes that are swizzled together
constexpr int SHARE = 128;                                 // rows of the weights for each consumer, in two halves
constexpr int SPAN = CONSUMERS * SHARE;
constexpr int OUTPUTS = SPAN / PARTS;
constexpr int ACROSS = ceil_div(WIDTH, OUTPUTS);
constexpr int STEPS = ceil_div(DEPTH, STEP);
constexpr int LINES = STEP * sizeof(Operand) / LINE;
constexpr int WEIGHT_BYTES = ELEMENT == Element::plain ? LINE : STEP / 2;  // of a row, in a step
constexpr int ADAPTER_STEP = WEIGHT_BYTES / sizeof(Value);
constexpr int ADAPTER_STEPS = ceil_div(ADAPTER_COLUMNS, ADAPTER_STEP);

// The stages keep the dispatcher within STAGES + 4 jobs of the storers, so the queue needs no barrier for its reuse.
constexpr int QUEUE = 16;
static_assert(STAGES >= 2 && STAGES + 4 <= QUEUE);

struct alignas(64) TensorMap {
  uint8_t opaque[128];
};

// The two sides of a product.
struct Maps {
  TensorMap weights, rows;
};

// In the order of `HopperGemm.__call__`.
struct Arguments {
  const uint8_t* source;
  const float* source_scales;
  const Value* bias;
  const uint8_t* scales;
  const uint8_t* zeros;
  const float* route_weights;
  uint8_t* out;
  float* out_scales;
  const int* order;
  const int4* tiles;
  uint32_t* counters;
  int most_tiles;
};

using Barrier = cutlass::arch::ClusterTransactionBarrier;

struct Shared {
  uint8_t weights[STAGES][CONSUMERS][SHARE * WEIGHT_BYTES];
  uint8_t rows[STAGES][LINES][ROWS * LINE];
  uint8_t results[ROWS * OUTPUTS * sizeof(Value)];
  int4 jobs[QUEUE];
  uint32_t tables[STAGES][TABLE_WORDS];
  Barrier announced[QUEUE];             // from the dispatcher to all
  Barrier full[STAGES], empty[STAGES];  // between loaders and consumers
  Barrier finished, drained;            // between consumers and storers

  // The place of 16 bytes of a row of `results`.
  uint4* result(int row, int chunk) {
    return reinterpret_cast<uint4*>(results) + row * (OUTPUTS / 8) + (chunk ^ (row & 7));
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// A place in the ring of stages.
struct Cursor {
  int stage = 0;
  uint32_t phase = 0;

  void advance() {
    if (++stage == STAGES) {
      stage = 0;
      phase ^= 1;
    }
  }
};

INLINE int lane() { return threadIdx.x % 32; }

// The shuffle tells the compiler that a whole warp has the same value.
INLINE int uniform(int value) { return __shfl_sync(~0u, value, 0); }

INLINE uint32_t shared_address(const void* pointer) { return uint32_t(__cvta_generic_to_shared(pointer)); }
