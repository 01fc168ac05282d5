// What a thread block's warps share: the kernel's arguments, its shared memory and its barriers.
#pragma once

#include "plan.cuh"

constexpr bool IS_GATE_UP = ACTIVATION != Activation::none;  // gate_up writes sorted rows, and down scatters by route
constexpr bool SWAP_AB = MAINLOOP != Mainloop::blockwise;    // the weights are the left operand
constexpr int CONSUMER_N = 128;                              // the weight rows of each consumer, in two halves
constexpr int BLOCK_N = CONSUMERS * CONSUMER_N;
constexpr int OUTPUTS = BLOCK_N / PARTS;
// In training the storers apply the activation or its derivative, so the consumers hand over every accumulator.
constexpr bool STORERS_ACTIVATE = STORED == Stored::with_preactivation || STORED == Stored::gradients;
constexpr int RESULT_COLUMNS = STORERS_ACTIVATE ? BLOCK_N : OUTPUTS;
constexpr int GRID_N = ceil_div(SIZE_N, OUTPUTS);
constexpr int K_STEPS = ceil_div(SIZE_K, BLOCK_K);
constexpr int LINES = BLOCK_K * sizeof(Operand) / LINE;
constexpr int PACKED_BITS = ELEMENT == Element::int8 || ELEMENT == Element::e4m3 ? 8 : 4;
constexpr int WEIGHT_BYTES = ELEMENT == Element::plain ? LINE : BLOCK_K * PACKED_BITS / 8;  // per weight row and stage
constexpr int ADAPTER_BLOCK_K = WEIGHT_BYTES / sizeof(Value);
constexpr int ADAPTER_STEPS = ceil_div(ADAPTER_COLUMNS, ADAPTER_BLOCK_K);

// The pipeline keeps the scheduler within NUM_STAGES + 4 jobs of the storers, so reusing a queue slot needs no barrier.
constexpr int QUEUE = 16;
static_assert(NUM_STAGES >= 2 && NUM_STAGES + 4 <= QUEUE);

// The TMA descriptors of a GEMM's two operands.
struct Maps {
  TensorMap weights, rows;
};

// `HopperGemm.launch` packs the fields in this order.
struct Arguments {
  const uint8_t* source;
  const float* source_scales;
  const Value* bias;
  const uint8_t* scales;
  const uint8_t* zeros;
  const float* global_scales;
  const float* route_weights;
  uint8_t* out;
  float* out_scales;  // with Stored::gradients, each tile's term of `DownGradients.route_weights`
  uint4* unprepared;  // what down's adapters read, if `out` is quantized or permuted
  uint4* preactivation;
  uint4* grad_preactivation;
  const int* sorted_token_ids;
  const int4* tiles;
  uint32_t* counters;
  int max_tiles;
  alignas(8) bool evicts_first;  // weights that only one job reads are marked to leave L2 first
};

struct Shared {
  uint8_t weights[NUM_STAGES][CONSUMERS][CONSUMER_N * WEIGHT_BYTES];
  uint8_t rows[NUM_STAGES][LINES][BLOCK_M * LINE];
  uint8_t results[BLOCK_M * RESULT_COLUMNS * sizeof(Value)];
  int4 jobs[QUEUE];
  uint32_t tables[NUM_STAGES][TABLE_WORDS];
  Barrier published[QUEUE];                     // from the scheduler to all warps
  Barrier full[NUM_STAGES], empty[NUM_STAGES];  // between loaders and consumers
  Barrier finished, drained;                    // between consumers and storers

  // Return the swizzled address of a 16-byte chunk of a row of `results`.
  uint4* result(int row, int chunk) {
    return reinterpret_cast<uint4*>(results) + row * (RESULT_COLUMNS / 8) + (chunk ^ (row & 7));
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

using PipelineState = RingPosition<NUM_STAGES>;
