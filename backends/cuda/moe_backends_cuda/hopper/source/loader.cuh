// The warps that fill the stages: by TMA, but for tokens, which may be anywhere and need asynchronous copies.
//
// A stage may hold anything past a job's rows. That reaches no result but those rows' own, which are not stored.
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
  static constexpr int SWEEPS = ROWS / SWEEP, HELD = ceil_div(SWEEPS, 8);
  static constexpr int ROW_BYTES = DEPTH * sizeof(Operand), STEP_BYTES = LINES * LINE;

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
    for (int i = 0; i < HELD; ++i)
      routes.rows[i] = GATHERS && held_row(i) < job.rows ? a.order[job.start + held_row(i)] : 0;
    return routes;
  }

  // The weights, and of rows that are in order COUNT lines from byte `offset` on.
  template <int COUNT>
  void load_boxes(const Maps& maps, const Job& job, int step, int offset) {
    shared.empty[cursor.stage].wait(cursor.phase ^ 1);
    if (warp == 0 && cute::elect_one_sync()) {
      using Hint = cute::TMA::CacheHintSm90;
      const Hint hint = job.is_alone ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL;
      Barrier& full = shared.full[cursor.stage];
      uint64_t* signal = reinterpret_cast<uint64_t*>(&full);
      full.arrive_and_expect_tx(SPAN * WEIGHT_BYTES + ceil_div(job.rows, BOX_ROWS) * BOX_ROWS * COUNT * LINE);
#pragma unroll
      for (int consumer = 0; consumer < CONSUMERS; ++consumer) {
        cute::SM90_TMA_LOAD_4D::copy(&maps.weights, signal, uint64_t(hint), shared.weights[cursor.stage][consumer],
                                     step * WEIGHT_BYTES, job.first + consumer * (SHARE / PARTS), 0, job.expert);
      }
#pragma unroll
      for (int row = 0; row < ROWS; row += BOX_ROWS) {
        if (row >= job.rows) break;
#pragma unroll
        for (int line = 0; line < COUNT; ++line) {
          cute::SM90_TMA_LOAD_2D::copy(&maps.rows, signal, uint64_t(Hint::EVICT_NORMAL),
                                       shared.rows[cursor.stage][line] + row * LINE, offset + line * LINE,
                                       job.start + row);
        }
      }
    }
    __syncwarp();
  }

  // A copy holds its address's registers until it has passed the queue to shared memory, which the products keep full.
  // ptxas would use one pair for all, so each address of a batch is given a later use that never runs.
  void gather(const uint32_t (&tokens)[SWEEPS], const Job& job, int step) {
    constexpr int BATCH = SWEEPS < 4 ? SWEEPS : 4;
    const int chunk = lane() % 8, own = warp * 4 + lane() / 8, offset = step * STEP_BYTES + chunk * 16;
    const uint8_t* origin = a.source + offset;
    uint32_t place = shared_address(shared.rows[cursor.stage]) + own * LINE + (chunk ^ own) * 16;
    int remaining = job.rows - own;
    asm volatile("" : "+l"(origin), "+r"(place), "+r"(remaining));  // or each row's are kept between steps, and spill
#pragma unroll
    for (int first = 0; first < SWEEPS; first += BATCH) {
      if (first > 0 && first * SWEEP >= job.rows) break;
      const uint8_t* rows[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const int row = (first + i) * SWEEP;
        asm volatile("mad.wide.u32 %0, %1, %2, %3;"
                     : "=l"(rows[i])
                     : "r"(tokens[first + i]), "n"(ROW_BYTES), "l"(origin));
#pragma unroll
        for (int line = 0; line < LINES; ++line) {
          const bool exists = ROW_BYTES % STEP_BYTES == 0 || offset + line * LINE < ROW_BYTES;
          const uint32_t to = (place ^ row % 8 * 16) + (line * ROWS + row) * LINE;
          copy_chunk(to, exists ? rows[i] + line * LINE : a.source, exists && row < remaining);
        }
      }
      if (a.most_tiles < 0) {
#pragma unroll
        for (int i = 0; i < BATCH; ++i) copy_chunk(place, rows[i], true);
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
        if (held_row(i) < job.rows)
          copy_word(words + held_row(i), a.source_scales + (BY_STEP ? from * STEPS + step : from));
      }
    }
    if (BY_STEP && thread < 2 * CONSUMERS) {
      const Channel channel = job.channel(thread * 64);
      const int block =
          (job.expert * PARTS + channel.part) * ceil_div(WIDTH, 128) + min(channel.column, WIDTH - 1) / 128;
      copy_word(words + HALF_SCALES + thread, a.scales + (int64_t(block) * STEPS + step) * sizeof(float));
    }
  }

  void hand_over() {
    cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t*>(&shared.full[cursor.stage]));
    cursor.advance();
  }

 public:
  Loader(const Arguments& a, Shared& shared, int warp) : a(a), shared(shared), warp(warp) {}

  INLINE void run(const Maps& product, const Maps& update) {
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
      uint32_t tokens[SWEEPS];
#pragma unroll
      for (int sweep = 0; sweep < SWEEPS * GATHERS; ++sweep) {
        tokens[sweep] = __shfl_sync(~0u, sources.rows[sweep / 8], sweep % 8 * 4 + lane() / 8);
      }
#pragma unroll 1
      for (int step = 0; step < STEPS; ++step) {
        load_boxes<GATHERS ? 0 : LINES>(product, job, step, step * STEP_BYTES);
        if constexpr (GATHERS) gather(tokens, job, step);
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
          load_boxes<1>(update, job, step, step * WEIGHT_BYTES);
          hand_over();
        }
      }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
  }
};
