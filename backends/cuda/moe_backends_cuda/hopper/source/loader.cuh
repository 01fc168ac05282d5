// The warps that fill the stages: weights by TMA, and the rows, which may be anywhere, by asynchronous copies.
//
// Only the rows that a job has are copied. What the others hold reaches no result but their own, which is not stored.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "dispatcher.cuh"
#include "tables.cuh"

// Copy 16 bytes, or clear them.
INLINE void copy_chunk(uint32_t to, const void* from, bool exists) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(exists ? 16 : 0));
}

class Loader {
  static constexpr int SWEEP = 4 * LOADERS;  // rows that the loaders copy a line of with one instruction each
  static constexpr int HELD = ceil_div(ROWS, 8 * SWEEP);

  // Where a job's rows are. Each thread holds a few, and the others of its warp ask it.
  struct Sources {
    int rows[HELD];
  };

  const Arguments& a;
  Shared& shared;
  const int warp;
  Cursor cursor;

  int held_row(int index) const { return (index * 8 + lane() / 4) * SWEEP + warp * 4 + lane() % 4; }

  Sources fetch_routes(const Job& job) const {
    Sources routes;
#pragma unroll
    for (int i = 0; i < HELD; ++i) routes.rows[i] = GATHERS && held_row(i) < job.rows ? a.order[job.start + held_row(i)] : 0;
    return routes;
  }

  void load_weights(const TensorMap& map, const Job& job, int step) {
    shared.empty[cursor.stage].wait(cursor.phase ^ 1);
    if (warp == 0 && cute::elect_one_sync()) {
      Barrier& full = shared.full[cursor.stage];
      full.arrive_and_expect_tx(SPAN * WEIGHT_BYTES);
#pragma unroll
      for (int consumer = 0; consumer < CONSUMERS; ++consumer) {
        cute::SM90_TMA_LOAD_4D::copy(
            &map, reinterpret_cast<uint64_t*>(&full), uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL),
            shared.weights[cursor.stage][consumer], step * WEIGHT_BYTES, job.first + consumer * (SHARE / PARTS), 0,
            job.expert);
      }
    }
    __syncwarp();
  }

  // BYTES of each row of ROW_BYTES. Those past its end are cleared.
  template <int ROW_BYTES, int BYTES, bool SCATTERED>
  void load_rows(const uint8_t* source, const Job& job, const Sources& sources, int step) {
    const int chunk = lane() % 8, own = warp * 4 + lane() / 8, offset = step * BYTES + chunk * 16;
    const uint8_t* origin = source + offset + (SCATTERED ? 0 : int64_t(job.start + own) * ROW_BYTES);
    uint32_t place = shared_address(shared.rows[cursor.stage]) + own * LINE + (chunk ^ own) * 16;
    int remaining = BYTES >= LINE || chunk * 16 < BYTES ? job.rows - own : 0;
    asm volatile("" : "+l"(origin), "+r"(place), "+r"(remaining));  // or each row's are kept between steps, and spill
#pragma unroll
    for (int sweep = 0; sweep < ROWS / SWEEP; ++sweep) {
      const int row = sweep * SWEEP;
      if (row % 32 == 0 && row > 0 && row >= job.rows) break;
      const uint32_t from = SCATTERED ? __shfl_sync(~0u, sources.rows[sweep / 8], sweep % 8 * 4 + lane() / 8) : row;
      const uint8_t* first = origin + uint64_t(from) * ROW_BYTES;
#pragma unroll
      for (int line = 0; line < ceil_div(BYTES, LINE); ++line) {
        const bool exists = ROW_BYTES % BYTES == 0 || offset + line * LINE < ROW_BYTES;
        const uint32_t to = (place ^ row % 8 * 16) + (line * ROWS + row) * LINE;
        if (row < remaining) copy_chunk(to, exists ? first + line * LINE : source, exists);
      }
    }
  }

  void load_tables(const Job& job, const Sources& sources, int step) {
    uint32_t* words = shared.tables[cursor.stage];
    const int thread = warp * 32 + lane();
    if constexpr (PRODUCT == Product::unpacked) {
      Scales::load(words, a.scales, job, thread, step);
      if (HAS_ZEROS) Zeros::load(words, a.zeros, job, thread, step);
    }
    constexpr bool BY_STEP = PRODUCT == Product::blocks;
    if (SCALES_ROWS && (BY_STEP || step == STEPS - 1)) {
#pragma unroll
      for (int i = 0; i < HELD; ++i) {
        const int64_t from = GATHERS ? sources.rows[i] : job.start + held_row(i);
        if (held_row(i) < job.rows) copy_word(words + held_row(i), a.source_scales + (BY_STEP ? from * STEPS + step : from));
      }
    }
    if (BY_STEP && thread < 2 * CONSUMERS) {
      const Channel channel = job.channel(thread * 64);
      const int block = (job.expert * PARTS + channel.part) * ceil_div(WIDTH, 128) + min(channel.column, WIDTH - 1) / 128;
      copy_word(words + HALF_SCALES + thread, a.scales + (int64_t(block) * STEPS + step) * sizeof(float));
    }
  }

  void hand_over() {
    cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t*>(&shared.full[cursor.stage]));
    cursor.advance();
  }

 public:
  Loader(const Arguments& a, Shared& shared, int warp) : a(a), shared(shared), warp(warp) {}

  INLINE void run(const TensorMap& weights, const TensorMap& factors) {
    const bool dispatches = warp == 0 && lane() == 0;
    Dispatcher dispatcher;
    if (dispatches) dispatcher.start(a, shared);
    __syncwarp();
    Jobs jobs;
    Job next = jobs.next(shared);
    Sources routes = fetch_routes(next);
    while (next.rows) {
      const Job job = next;
      Sources sources;
#pragma unroll
      for (int i = 0; i < HELD; ++i) sources.rows[i] = uint32_t(routes.rows[i]) / TOP_K;
#pragma unroll 1
      for (int step = 0; step < STEPS; ++step) {
        load_weights(weights, job, step);
        load_rows<DEPTH * sizeof(Operand), LINES * LINE, GATHERS>(a.source, job, sources, step);
        load_tables(job, sources, step);
        hand_over();
        if (dispatches) dispatcher.after(step, a, shared);
        __syncwarp();
        if (step == Dispatcher::ANNOUNCING_STEP) {
          next = jobs.next(shared);
          routes = fetch_routes(next);
        }
      }
      if constexpr (ADAPTER_STEPS > 0) {
#pragma unroll 1
        for (int step = 0; step < ADAPTER_STEPS; ++step) {
          load_weights(factors, job, step);
          load_rows<ADAPTER_COLUMNS * sizeof(Value), WEIGHT_BYTES, false>(a.shrunk, job, sources, step);
          hand_over();
        }
      }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
  }
};
