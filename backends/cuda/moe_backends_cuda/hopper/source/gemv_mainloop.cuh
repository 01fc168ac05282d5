// The GEMV's mainloop. The warps take turns with the steps, and each has a ring of stages of its own.
//
// The weights are the left operand of an MMA whose right operand has the input vector in every column. Float scales are
// applied after the MMA, in float32. An FP4 or MXFP8 weight times its scale is exact in bfloat16.
#pragma once

#include "dequantizers.cuh"
#include "gemv_layout.cuh"

class Multiplier {
  using Unpack = cute::conditional_t<IS_PLAIN_FP8, E4m3, Dequantizer>;
  using Operand = cute::conditional_t<IS_PLAIN_FP8, cutlass::half_t, Value>;

  static constexpr int TURNS = ceil_div(VECTORS * STEPS, WARPS);
  static constexpr int SEGMENT_K = NUM_GROUPS == 1 || GROUP_SIZE > STEP_K ? STEP_K : GROUP_SIZE;  // with one scale
  static constexpr bool SCALES_SUMS = ELEMENT == Element::int4 || ELEMENT == Element::int8 || IS_PLAIN_FP8;

  // The weights are read once. This L2 policy keeps them from evicting the logits, the tables and the kernels' code.
  static constexpr uint64_t EVICT_FIRST = 0x12F0000000000000;

  // A row's entries for one step.
  template <class Entry>
  struct Entries {
    static constexpr int COUNT = STEP_K / SEGMENT_K, SIZES = (COUNT | NUM_GROUPS) * sizeof(Entry) | 16;
    alignas(SIZES & -SIZES) Entry of[COUNT];
  };

  const Arguments& a;
  const Job& job;
  Shared& shared;
  const int warp;

  uint4* stage(uint32_t turn) const { return shared.ring[warp][turn % NUM_STAGES]; }

  // Copy the block's rows of a table [experts, rows, NUM_GROUPS]. Each run is contiguous there.
  template <int RUN_ROWS, class Entry, int SIZE>
  INLINE void load_table(Entry (*to)[2][SIZE], const uint8_t* table) const {
    constexpr int BYTES = RUN_ROWS * NUM_GROUPS * sizeof(Entry), UNIT = (BYTES | 16) & -(BYTES | 16),
                  UNITS = BYTES / UNIT;
    for (uint32_t index = threadIdx.x; index < VECTORS * 2 * UNITS; index += THREADS) {
      const int vector = index / UNITS / 2, run = index / UNITS % 2, offset = index % UNITS * UNIT,
                slot = shared.slots[vector];
      const int64_t block = (slot * PARTS + run * (PARTS - 1)) * ceil_div(SIZE_N, 128) + job.n_start / 128;
      const int64_t row = RUN_ROWS == 1 ? block : job.row(slot, run * 8);
      if (is_local(slot))
        copy_async<UNIT>(reinterpret_cast<uint8_t*>(to[vector][run]) + offset,
                         table + row * (NUM_GROUPS * sizeof(Entry)) + offset);
    }
  }

  // Load one turn's stage as a group of copies, which may be empty.
  INLINE void load_stage(int turn) const {
    const uint32_t index = turn * WARPS + warp;
    const int slot = index < VECTORS * STEPS ? shared.slots[index / STEPS] : -1;
    const int row = lane() / 8, chunk = lane() % 8, offset = index % STEPS * LINE + chunk * 16;
    // ptxas writes an illegal instruction for a copy with a cache hint if it sees a warp-uniform term in its target.
    // The shuffle hides that term.
    const uint32_t to = __shfl_sync(~0u, shared_address(stage(turn) + row * 8 + (chunk ^ row)), lane());
    if (is_local(slot) && (ROW_BYTES % LINE == 0 || offset < ROW_BYTES)) {
      const uint8_t* from = a.weights + job.row(slot, row) * ROW_BYTES + offset;
#pragma unroll
      for (int i = 0; i < ROWS; i += 4) {
        asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"((to ^ i % 8 * 16) + i * LINE),
                     "l"(from + int64_t(i / 8 * RUN_DISTANCE + i % 8) * ROW_BYTES), "l"(EVICT_FIRST)
                     : "memory");
      }
    }
    commit_copies();
  }

  // Multiply 16 columns, from `k` on in a step. `words` has this thread's word of each 16 bytes of its two rows.
  static INLINE void multiply(float (&sums)[4], const uint32_t (&words)[8][2], const Unpack (&unpack)[2],
                              const uint4* inputs, int k) {
    const int chunk = k * BITS / 128, own = lane() % 4;
    uint32_t left[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      left[i] = BITS == 16 ? words[(chunk + i / 2) % 8][i % 2]
                           : unpack[i % 2](words[chunk][i % 2], (BITS == 4 ? k / 16 % 2 * 2 : 0) + i / 2);
    }
    if constexpr (BITS == 16) {
      const uint32_t* pairs = reinterpret_cast<const uint32_t*>(inputs) + k / 2 + own;
      mma_sync<Operand>(sums, left, {pairs[0], pairs[4]});
    } else if constexpr (BITS == 8) {
      mma_sync<Operand>(sums, left, reinterpret_cast<const uint2*>(inputs)[k / 4 + own]);
    } else {
      const uint4 pairs = inputs[chunk * 4 + own];
      mma_sync<Operand>(sums, left, k % 32 ? uint2{pairs.z, pairs.w} : uint2{pairs.x, pairs.y});
    }
  }

  // Prepare a row's dequantizer for the 32 columns from `k` on in a step.
  template <class Own>
  static INLINE void update(Own& unpack, const Entries<Scale>& scales, const Entries<int8_t>& zeros, int k) {
    if constexpr (cute::is_same_v<Own, Nvfp4>) {
      if (k % 64 == 0) unpack.set_two(reinterpret_cast<const uint32_t*>(scales.of)[k / 64]);
      unpack.select(k / 32);
    } else if constexpr (ELEMENT == Element::e2m1 || HAS_MX_INPUT) {
      unpack.set(scales.of[k / SEGMENT_K], 0);
    } else if constexpr (ELEMENT == Element::int4 || ELEMENT == Element::int8) {
      if (k % SEGMENT_K == 0) unpack.set(IS_BFLOAT16 ? 0x3F80 : 0x3C00, HAS_ZEROS ? zeros.of[k / SEGMENT_K] : 0);
    }
  }

  // Add the first STEP_COLUMNS columns of a step to the totals of this thread's two rows.
  template <int STEP_COLUMNS>
  INLINE void add_step(float (&totals)[2], const uint32_t (&words)[8][2], int vector, int step) const {
    const int row = lane() / 4, group = NUM_GROUPS == 1        ? 0
                                        : STEP_K >= GROUP_SIZE ? step * (STEP_K / GROUP_SIZE)
                                                               : step * STEP_K / GROUP_SIZE;
    Entries<Scale> scales[2];
    Entries<int8_t> zeros[2];
#pragma unroll
    for (int run = 0; run < 2 * (ELEMENT != Element::plain); ++run) {
      scales[run] =
          reinterpret_cast<const Entries<Scale>&>(shared.scales[vector][run][row % SCALE_ROWS * NUM_GROUPS + group]);
      if (HAS_ZEROS)
        zeros[run] = reinterpret_cast<const Entries<int8_t>&>(shared.zeros[vector][run][row * NUM_GROUPS + group]);
    }
    Unpack unpack[2];
    float sums[2] = {};
    constexpr int SPAN = SCALES_SUMS ? SEGMENT_K : STEP_K / 2;
#pragma unroll
    for (int start = 0; start < STEP_COLUMNS; start += SPAN) {
      float partial[4] = {};
#pragma unroll
      for (int k = start; k < start + SPAN && k < STEP_COLUMNS; k += 16) {
#pragma unroll
        for (int run = 0; run < 2 * (k % 32 == 0); ++run) update(unpack[run], scales[run], zeros[run], k);
        multiply(partial, words, unpack, shared.inputs[vector] + step * (STEP_K / 8), k);
      }
#pragma unroll
      for (int run = 0; run < 2; ++run) {
        sums[run] += ELEMENT == Element::plain
                         ? partial[2 * run]
                         : partial[2 * run] * (SCALES_SUMS ? float(scales[run].of[start / SEGMENT_K]) : 1);
      }
    }
    const float input_scale = HAS_INPUT_SCALES ? shared.input_scales[vector][INPUT_GROUPS == 1 ? 0 : step] : 1;
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      totals[run] +=
          sums[run] * (ELEMENT == Element::plain ? 1 : Unpack::RESCALE) * input_scale * shared.factors[vector][run];
    }
  }

 public:
  Multiplier(const Arguments& a, const Job& job, Shared& shared, int warp)
      : a(a), job(job), shared(shared), warp(warp) {}

  // Start one group of copies for the tables, and one for each stage.
  INLINE void start_loading() const {
    if constexpr (ELEMENT != Element::plain) load_table<SCALE_ROWS>(shared.scales, a.scales);
    if constexpr (HAS_ZEROS) load_table<8>(shared.zeros, a.zeros);
    commit_copies();
#pragma unroll
    for (int turn = 0; turn < NUM_STAGES; ++turn) load_stage(turn);
  }

  // Return the warp's sums for rows lane / 4 and 8 + lane / 4.
  INLINE float2 run() const {
    float totals[2] = {};
#pragma unroll 1
    for (int turn = 0; turn < TURNS; ++turn) {
      const uint32_t index = turn * WARPS + warp, vector = index / STEPS, step = index % STEPS;
      if (index >= VECTORS * STEPS) break;
      wait_for_copies<NUM_STAGES - 1>();
      __syncwarp();
      const uint4* row = stage(turn) + lane() % ROWS * 8;
      uint32_t words[8][2];
#pragma unroll
      for (int chunk = 0; chunk < 8; chunk += 2) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[chunk][0]), "=r"(words[chunk][1]), "=r"(words[chunk + 1][0]),
                       "=r"(words[chunk + 1][1])
                     : "r"(shared_address(row + ((chunk + lane() / ROWS) ^ lane() % 8)))
                     : "memory");
      }
      __syncwarp();
      TURNS > NUM_STAGES ? load_stage(turn + NUM_STAGES) : commit_copies();
      if (!is_local(shared.slots[vector])) continue;
      if (SIZE_K % STEP_K && step == STEPS - 1) {
        add_step<SIZE_K % STEP_K>(totals, words, vector, step);
      } else {
        add_step<STEP_K>(totals, words, vector, step);
      }
    }
    return {totals[0], totals[1]};
  }
};
