// One step of the GEMV: a warp multiplies one line of each of its block's weight rows by an input vector.
//
// The weights are the left operand of an MMA, and all scales are applied to its float32 results. A thread has two rows.
// `words` holds its word of each 16 bytes of them.
#pragma once

#include "dequantizers.cuh"
#include "gemv_layout.cuh"
#include "scales.cuh"

// Return which register of a dequantized word becomes register `i` of the left operand, for the columns from `k` on.
INLINE int index_in_word(int k, int i) { return (BITS == 4 ? k / 16 % 2 * 2 : 0) + i / 2; }

// The inputs that go with one word of quantized weights.
using InputWords = cute::conditional_t<BITS == 4, uint4, uint2>;

// Return the inputs for the 16 columns from `k` on.
INLINE uint2 inputs_at(int k, uint4 inputs) { return k % 32 ? uint2{inputs.z, inputs.w} : uint2{inputs.x, inputs.y}; }
INLINE uint2 inputs_at(int, uint2 inputs) { return inputs; }

// The step for dense weights, and for those with float scales. Every column of the right operand has the input vector,
// and a new MMA starts wherever the scales change.
struct FloatScaledStep {
  static constexpr int THREADS_PER_SUM = 1;
  static constexpr int SEGMENT_K = NUM_GROUPS == 1 || GROUP_SIZE > STEP_K ? STEP_K : GROUP_SIZE;  // with one scale
  static constexpr bool IS_DENSE = ELEMENT == Element::plain;

  using UnpackIntegers = cute::conditional_t<IS_SYMMETRIC_BFLOAT16, SubnormalInteger, CenteredInteger>;
  using Unpack = cute::conditional_t<IS_PLAIN_FP8, E4m3, UnpackIntegers>;
  using Operand = cute::conditional_t<IS_PLAIN_FP8, cutlass::half_t, Value>;

  // A row's entries for one step.
  template <class Entry>
  struct Entries {
    static constexpr int COUNT = STEP_K / SEGMENT_K, SIZES = (COUNT | NUM_GROUPS) * sizeof(Entry) | 16;
    alignas(SIZES & -SIZES) Entry of[COUNT];
  };

  const Shared& shared;
  const uint32_t (&words)[8][2];
  const uint32_t vector, step;

  // Multiply the 16 columns from `k` on.
  INLINE void multiply(float (&sums)[4], const Unpack (&unpack)[2], int k) const {
    const uint4* inputs = shared.inputs[vector] + step * (STEP_K / 8);
    const int chunk = k * BITS / 128, own = lane() % 4;
    uint32_t left[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      left[i] = IS_DENSE ? words[(chunk + i / 2) % 8][i % 2] : unpack[i % 2](words[chunk][i % 2], index_in_word(k, i));
    }
    if constexpr (IS_DENSE) {
      const uint32_t* pairs = reinterpret_cast<const uint32_t*>(inputs) + k / 2 + own;
      mma_sync<Operand>(sums, left, {pairs[0], pairs[4]});
    } else {
      mma_sync<Operand>(sums, left, inputs_at(k, reinterpret_cast<const InputWords*>(inputs)[chunk * 4 + own]));
    }
  }

  // Add the first STEP_COLUMNS columns to the totals of this thread's two rows.
  template <int STEP_COLUMNS>
  INLINE void add_to(float (&totals)[2]) const {
    const int row = lane() / 4, group = NUM_GROUPS == 1        ? 0
                                        : STEP_K >= GROUP_SIZE ? step * (STEP_K / GROUP_SIZE)
                                                               : step * STEP_K / GROUP_SIZE;
    Entries<Scale> scales[2];
    Entries<int8_t> zeros[2];
#pragma unroll
    for (int run = 0; run < 2 * !IS_DENSE; ++run) {
      scales[run] =
          reinterpret_cast<const Entries<Scale>&>(shared.scales[vector][run][row % SCALE_ROWS * NUM_GROUPS + group]);
      if (HAS_ZEROS)
        zeros[run] = reinterpret_cast<const Entries<int8_t>&>(shared.zeros[vector][run][row * NUM_GROUPS + group]);
    }
    const Value one = Value::bitcast(IS_BFLOAT16 ? 0x3F80 : 0x3C00);
    float sums[2] = {};
    constexpr int SPAN = IS_DENSE ? STEP_K / 2 : SEGMENT_K;
#pragma unroll
    for (int start = 0; start < STEP_COLUMNS; start += SPAN) {
      Unpack unpack[2];
      float partial[4] = {};
#pragma unroll
      for (int run = 0; run < 2 * !IS_DENSE; ++run) {
        unpack[run].set(one, HAS_ZEROS ? zeros[run].of[start / SPAN] : 0);
      }
#pragma unroll
      for (int k = start; k < start + SPAN && k < STEP_COLUMNS; k += 16) multiply(partial, unpack, k);
#pragma unroll
      for (int run = 0; run < 2; ++run) {
        sums[run] += IS_DENSE ? partial[2 * run] : partial[2 * run] * float(scales[run].of[start / SPAN]);
      }
    }
    const float input_scale = HAS_INPUT_SCALES ? shared.input_scales[vector][INPUT_GROUPS == 1 ? 0 : step] : 1;
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      totals[run] += sums[run] * (IS_DENSE ? 1 : Unpack::RESCALE) * input_scale * shared.factors[vector][run];
    }
  }
};

// The step for weights with a one-byte scale for every 16 or 32 columns. The threads of a row share the work of
// applying those scales.
//
// A span is 128 values along K. Each of the MMA's 8 result columns sums 16 of them, because the right operand has zeros
// in place of the others. Each of a row's four threads thus gets two separate sums, which cover 32 adjacent values.
struct ByteScaledStep {
  static constexpr int THREADS_PER_SUM = 4, SPAN = 128;
  static constexpr float RESCALE = (BITS == 4 ? 0x1p126f : 0x1p120f) / float(1ull << INPUT_EXPONENT);

  const Shared& shared;
  const uint32_t (&words)[8][2];
  const uint32_t vector, step;

  // Multiply the 16 columns from `k` on.
  INLINE void multiply(float (&sums)[4], int k) const {
    const int chunk = k * BITS / 128, own = lane() % 4;
    const auto* inputs = reinterpret_cast<const InputWords*>(shared.inputs[vector] + step * (STEP_K / 8));
    const bool has_inputs = lane() / 4 == k % SPAN / 32 * 2 + own / 2;
    const auto* from = has_inputs ? inputs + chunk * 4 + own : reinterpret_cast<const InputWords*>(&shared.zero_inputs);
    uint32_t left[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t word = words[chunk][i % 2];
      left[i] = BITS == 4 ? widen_e2m1(word, index_in_word(k, i)) : widen_e4m3(word, index_in_word(k, i));
    }
    mma_sync<Value>(sums, left, inputs_at(k, *from));
  }

  // Return the scaled total of two sums for the 32 columns whose first scale is at `scales`.
  static float scaled(float first, float second, const Scale* scales) {
    if constexpr (HAS_GLOBAL_SCALES) {  // NVFP4
      const uint32_t both = E4m3()(*reinterpret_cast<const uint16_t*>(scales), 0);
      return (first * float(cutlass::half_t::bitcast(both)) + second * float(cutlass::half_t::bitcast(both >> 16))) *
             RESCALE;
    } else {
      return (first + second) * RESCALE * widen_e8m0(*scales);
    }
  }

  // Add this thread's share of the first STEP_COLUMNS columns to its two totals.
  template <int STEP_COLUMNS>
  INLINE void add_to(float (&totals)[2]) const {
    const int first_column = lane() % 4 * 32;
    const int first_scale = lane() / 4 * NUM_GROUPS + step * (STEP_K / GROUP_SIZE) + first_column / GROUP_SIZE;
#pragma unroll
    for (int start = 0; start < STEP_COLUMNS; start += SPAN) {
      float partial[4] = {};
#pragma unroll
      for (int k = start; k < start + SPAN && k < STEP_COLUMNS; k += 16) multiply(partial, k);
      if (start + SPAN > STEP_COLUMNS && start + first_column >= STEP_COLUMNS) break;
#pragma unroll
      for (int run = 0; run < 2; ++run) {
        const Scale* scales = &shared.scales[vector][run][first_scale + start / GROUP_SIZE];
        totals[run] += scaled(partial[2 * run], partial[2 * run + 1], scales) * shared.factors[vector][run];
      }
    }
  }
};

using Step = cute::conditional_t<HAS_BYTE_SCALES, ByteScaledStep, FloatScaledStep>;
