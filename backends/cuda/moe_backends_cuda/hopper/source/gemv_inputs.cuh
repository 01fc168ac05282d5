// Putting a block's input vectors in shared memory, as the 16-bit operands of the MMA.
//
// Quantized values are exact in 16 bits. Each thread converts the chunks of 8 values that it loaded itself.
#pragma once

#include "dequantizers.cuh"
#include "gemv_layout.cuh"
#include "scales.cuh"

class Inputs {
  static constexpr int CHUNKS = SIZE_K / 8, PADDED = round_up(CHUNKS, 32);  // so that a warp stays in one vector
  static constexpr int TURNS = ceil_div(VECTORS * PADDED, THREADS);
  static constexpr float LARGEST = INPUT == Element::int8 ? 127 : 448;
  // The number of chunks that share a scale, if a vector has several scales.
  static constexpr int GROUP_CHUNKS = HAS_MX_INPUT ? 4 : 16;

  union Chunk {
    uint4 whole;
    uint32_t pairs[4];
  };

  Shared& shared;
  const uint4* const source;

  // Call `visit(vector, chunk, exists)` with whole warps.
  template <class Visit>
  static INLINE void for_each_chunk(Visit visit) {
#pragma unroll 4
    for (int turn = 0; turn < TURNS; ++turn) {
      const uint32_t index = turn * THREADS + threadIdx.x;
      if (index < VECTORS * PADDED) visit(index / PADDED, index % PADDED, PADDED == CHUNKS || index % PADDED < CHUNKS);
    }
  }

  static uint32_t quantize(uint32_t pair, const Divisor& divide) {
    const float low = divide(widen_pair(pair).x), high = divide(widen_pair(pair).y);
    if (INPUT == Element::int8) return round_pair<Value>(rintf(low), rintf(high));
    asm("{ .reg .b16 codes; cvt.rn.satfinite.e4m3x2.f32 codes, %2, %1; cvt.rn.f16x2.e4m3x2 %0, codes; }"
        : "=r"(pair)
        : "f"(low), "f"(high));
    return pair;
  }

  // Return the bits of the largest magnitude in a chunk's group, whose chunks are in adjacent threads.
  static uint32_t group_amax(const Chunk& values) {
    uint32_t amax = max_magnitude(values.pairs);
#pragma unroll
    for (int distance = 1; distance < GROUP_CHUNKS; distance *= 2)
      amax = max(amax, __shfl_xor_sync(~0u, amax, distance));
    return amax;
  }

  // Pair up the values as the dequantizers pair up the weights: one from each half of a word of weights.
  static uint4 permute(const uint32_t (&pairs)[4]) {
    if (ELEMENT == Element::plain || IS_PLAIN_FP8) return {pairs[0], pairs[1], pairs[2], pairs[3]};
    const uint32_t first = pairs[BITS == 4 ? 2 : 1], second = pairs[BITS == 4 ? 1 : 2];
    return {__byte_perm(pairs[0], first, 0x5410), __byte_perm(pairs[0], first, 0x7632),
            __byte_perm(second, pairs[3], 0x5410), __byte_perm(second, pairs[3], 0x7632)};
  }

  Chunk read(int vector, int chunk, bool exists) const { return {exists ? shared.inputs[vector][chunk] : uint4{}}; }

 public:
  Inputs(const Arguments& a, const Job& job, Shared& shared)
      : shared(shared), source(a.inputs + (READS_TOKENS ? job.token : job.route) * CHUNKS) {}

  // Load them as one group of asynchronous copies.
  INLINE void start_loading() const {
    for_each_chunk([&](int vector, int chunk, bool exists) {
      if (exists) copy_async<16>(&shared.inputs[vector][chunk], source + vector * CHUNKS + chunk);
    });
    commit_copies();
  }

  // Load them without waiting for earlier asynchronous copies, as `wait_for_copies` would.
  INLINE void load() const {
    constexpr int BATCH = TURNS < 4 ? TURNS : 4;
#pragma unroll 1
    for (int first = 0; first < TURNS; first += BATCH) {
      uint4 chunks[BATCH];
#pragma unroll
      for (int i = 0; i < 2 * BATCH; ++i) {
        const uint32_t index = (first + i % BATCH) * THREADS + threadIdx.x, vector = index / PADDED,
                       chunk = index % PADDED;
        if (vector >= VECTORS || chunk >= CHUNKS) continue;
        if (i < BATCH) chunks[i] = __ldcg(source + vector * CHUNKS + chunk);
        if (i >= BATCH) shared.inputs[vector][chunk] = chunks[i % BATCH];
      }
    }
  }

  INLINE void convert() const {
    if constexpr (HAS_INPUT_SCALES && INPUT_GROUPS == 1) {
      for_each_chunk([&](int vector, int chunk, bool exists) {
        const uint32_t amax = __reduce_max_sync(~0u, max_magnitude(read(vector, chunk, exists).pairs));
        if (lane() == 0) atomicMax(shared.amax + vector, amax);
      });
      __syncthreads();
    }
    if constexpr (ELEMENT != Element::plain) {
      for_each_chunk([&](int vector, int chunk, bool exists) {
        Chunk values = read(vector, chunk, exists);
        if constexpr (HAS_MX_INPUT) {
          const MxRounder<INPUT> round(group_amax(values));
#pragma unroll
          for (int i = 0; i < 4; ++i) values.pairs[i] = round(values.pairs[i]);
        } else if constexpr (HAS_INPUT_SCALES) {
          const Divisor divide(scale_for(INPUT_GROUPS == 1 ? shared.amax[vector] : group_amax(values), LARGEST));
          if (exists && chunk % GROUP_CHUNKS == 0 && chunk / GROUP_CHUNKS < INPUT_GROUPS)
            shared.input_scales[vector][chunk / GROUP_CHUNKS] = divide.scale;
#pragma unroll
          for (int i = 0; i < 4; ++i) values.pairs[i] = quantize(values.pairs[i], divide);
        }
#pragma unroll
        for (int i = 0; i < 4 * HAS_BYTE_SCALES; ++i) {
          values.pairs[i] = multiply_pair(values.pairs[i], bfloat16_power(INPUT_EXPONENT));
        }
        if (exists) shared.inputs[vector][chunk] = permute(values.pairs);
      });
    }
    if (HAS_BYTE_SCALES && threadIdx.x == 0) shared.zero_inputs = {};
  }
};
