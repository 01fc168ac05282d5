// The GEMV's mainloop. The warps take turns with the steps, and each has a ring of stages of its own.
#pragma once

#include "gemv_step.cuh"

class Multiplier {
  static constexpr int TURNS = ceil_div(VECTORS * STEPS, WARPS);

  // The weights are read once. This L2 policy keeps them from evicting the logits, the tables and the kernels' code.
  static constexpr uint64_t EVICT_FIRST = 0x12F0000000000000;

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
      const Step current{shared, words, vector, step};
      if (SIZE_K % STEP_K && step == STEPS - 1) {
        current.add_to<SIZE_K % STEP_K>(totals);
      } else {
        current.add_to<STEP_K>(totals);
      }
    }
#pragma unroll
    for (int distance = 1; distance < Step::THREADS_PER_SUM; distance *= 2) {
      totals[0] += __shfl_xor_sync(~0u, totals[0], distance);
      totals[1] += __shfl_xor_sync(~0u, totals[1], distance);
    }
    return {totals[0], totals[1]};
  }
};
