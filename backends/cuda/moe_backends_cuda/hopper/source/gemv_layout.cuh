// What the warps of a GEMV thread block share: the kernel's arguments, its job and its shared memory.
#pragma once

#include "plan.cuh"

constexpr bool SHRINKS = ROLE == Role::gate_up_shrink || ROLE == Role::down_shrink;  // the weights are LoRA's A
constexpr bool READS_TOKENS = ROLE == Role::gate_up || ROLE == Role::gate_up_shrink;
constexpr int VECTORS = ROLE == Role::down ? TOP_K : 1;  // the routes whose products a block sums
constexpr int THREADS = 32 * WARPS;

// A block's weight rows are two runs of 8 adjacent ones. In a gated projection, one run is gate and the other is up.
constexpr int ROWS = 16, OUTPUTS = ROWS / PARTS, GRID_N = SIZE_N / OUTPUTS;
constexpr bool HAS_TWO_PARTS = PARTS == 2 && !INTERLEAVED;
constexpr int RUN_DISTANCE = HAS_TWO_PARTS ? SIZE_N : 8;

// In one step, a warp multiplies one line of each row.
constexpr int BITS = ELEMENT == Element::plain ? 16 : ELEMENT == Element::int4 || ELEMENT == Element::e2m1 ? 4 : 8;
constexpr int ROW_BYTES = SIZE_K * BITS / 8, STEP_K = LINE * 8 / BITS, STEPS = ceil_div(ROW_BYTES, LINE);

// The MX formats and NVFP4 have one-byte scales. Their weights reach the MMA as very small bfloat16 values, so their
// inputs are first multiplied by 2^INPUT_EXPONENT. MX inputs are also multiplied by their block's scale, and that
// product is exact in bfloat16.
constexpr bool HAS_BYTE_SCALES = ELEMENT != Element::plain && sizeof(Scale) == 1;
constexpr int INPUT_EXPONENT = 63;
constexpr bool HAS_MX_INPUT = INPUT != Element::plain && HAS_BYTE_SCALES;
constexpr bool HAS_INPUT_SCALES = INPUT != Element::plain && !HAS_BYTE_SCALES;
constexpr bool IS_PLAIN_FP8 = ELEMENT == Element::e4m3 && !HAS_BYTE_SCALES;  // both operands become float16

constexpr int round_up(int size, int step) { return ceil_div(size, step) * step; }

// The float types of `Arguments`, as in `decode._TYPE_CODES`.
enum class Type : uint64_t { float32, bfloat16, float16 };

// `decode._Product` packs the fields in this order.
struct Arguments {
  const uint4* inputs;
  void* out;
  const uint8_t* weights;
  const Value* bias;
  const uint8_t* scales;
  const uint8_t* zeros;
  const float* global_scales;
  const void* addend;
  Type addend_type;

  const float* shrunk;
  const uint4* lora_b;
  const int* owners;
  const float* lora_scales;
  const int* adapters;

  // Either the routes, or what the router needs.
  const void* ids;
  const float* route_weights;
  uint64_t ids_are_64_bits;
  const void* logits;
  Type logits_type;
  const float* selection_bias;
  const int* slots;
  unsigned long long* load;
};

INLINE float load_float(const void* from, Type type, int index) {
  if (type == Type::float32) return __ldcg(static_cast<const float*>(from) + index);
  const uint16_t bits = __ldcg(static_cast<const uint16_t*>(from) + index);
  return type == Type::bfloat16 ? float(cutlass::bfloat16_t::bitcast(bits)) : float(cutlass::half_t::bitcast(bits));
}

struct Job {
  const int route = blockIdx.x / GRID_N * VECTORS;  // the first of VECTORS
  const int token = route / TOP_K;
  const int n_start = blockIdx.x % GRID_N * OUTPUTS;

  // Return the index of one of the block's rows among those of all experts.
  int64_t row(int slot, int index) const {
    return int64_t(slot) * (PARTS * SIZE_N) + (HAS_TWO_PARTS ? 1 : PARTS) * n_start + index / 8 * RUN_DISTANCE +
           index % 8;
  }
};

INLINE bool is_local(int slot) { return slot >= 0 && slot < EXPERTS; }

constexpr int SCALE_ROWS = HAS_BLOCK_SCALES ? 1 : 8;  // in each run

struct Shared {
  uint4 ring[WARPS][NUM_STAGES][ROWS * LINE / 16];
  uint4 inputs[VECTORS][SIZE_K / 8];
  uint4 zero_inputs;  // for `ByteScaledStep`
  alignas(16) Scale scales[VECTORS][2][round_up(SCALE_ROWS * NUM_GROUPS, 16)];
  alignas(16) int8_t zeros[HAS_ZEROS ? VECTORS : 1][2][HAS_ZEROS ? round_up(8 * NUM_GROUPS, 16) : 16];
  float sums[WARPS][ROWS];
  float input_scales[VECTORS][INPUT_GROUPS];
  uint32_t amax[VECTORS];
  int slots[VECTORS];
  float route_weights[VECTORS];
  float factors[VECTORS][2];  // of each run's products
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

template <int BYTES>
INLINE void copy_async(void* to, const void* from) {
  if constexpr (BYTES == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(to)), "l"(from), "n"(BYTES)
                 : "memory");
  }
}

INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Wait for all but this thread's latest groups of copies.
template <int PENDING>
INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
