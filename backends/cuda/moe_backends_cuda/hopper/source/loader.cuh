// The producer warps, which fill the stages. They use TMA for everything contiguous, and cp.async to gather tokens.
//
// A stage may hold garbage past a job's last row. It affects only those rows' own results, which are not stored.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "scheduler.cuh"
#include "tables.cuh"

class Loader {
  static constexpr int SWEEP = 4 * LOADER_WARPS;  // the rows that the loader warps cover with one cp.async each
  static constexpr int SWEEPS = BLOCK_M / SWEEP, HELD = ceil_div(SWEEPS, 8);
  static constexpr int ROW_BYTES = SIZE_K * sizeof(Operand), STEP_BYTES = LINES * LINE;

  // The source indices of a job's rows. Each thread holds a few, and the rest of its warp reads them by shuffle.
  struct Sources {
    int rows[HELD];
  };

  const Arguments& a;
  Shared& shared;
  const int warp;
  PipelineState state;

  int held_row(int index) const { return (index * 8 + lane() / 4) * SWEEP + warp * 4 + lane() % 4; }

  Sources fetch_routes(const Job& job) const {
    Sources routes;
#pragma unroll
    for (int i = 0; i < HELD; ++i)
      routes.rows[i] = GATHERS && held_row(i) < job.rows ? a.sorted_token_ids[job.start + held_row(i)] : 0;
    return routes;
  }

  // Load the weights by TMA, and COUNT lines of each sorted activation row from byte `offset` on.
  template <int COUNT, bool IS_N_MAJOR = false>
  void load_boxes(const Maps& maps, const Job& job, int step, int offset) {
    shared.empty[state.stage].wait(state.phase ^ 1);
    if (warp == 0 && cute::elect_one_sync()) {
      using Hint = cute::TMA::CacheHintSm90;
      const Hint hint = job.is_only_reader && a.evicts_first ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL;
      Barrier& full = shared.full[state.stage];
      uint64_t* signal = reinterpret_cast<uint64_t*>(&full);
      full.arrive_and_expect_tx(BLOCK_N * WEIGHT_BYTES + ceil_div(job.rows, BOX_ROWS) * BOX_ROWS * COUNT * LINE);
#pragma unroll
      for (int half = 0; half < 2 * CONSUMERS * IS_N_MAJOR; ++half) {
        cute::SM90_TMA_LOAD_3D::copy(&maps.weights, signal, uint64_t(hint),
                                     shared.weights[state.stage][half / 2] + half % 2 * 64 * LINE,
                                     (job.n_start + half * 64) * sizeof(Value), step * BLOCK_K, job.expert);
      }
#pragma unroll
      for (int consumer = 0; consumer < CONSUMERS * !IS_N_MAJOR; ++consumer) {
        cute::SM90_TMA_LOAD_4D::copy(&maps.weights, signal, uint64_t(hint), shared.weights[state.stage][consumer],
                                     step * WEIGHT_BYTES, job.n_start + consumer * (CONSUMER_N / PARTS), 0, job.expert);
      }
#pragma unroll
      for (int row = 0; row < BLOCK_M; row += BOX_ROWS) {
        if (row >= job.rows) break;
#pragma unroll
        for (int line = 0; line < COUNT; ++line) {
          cute::SM90_TMA_LOAD_2D::copy(&maps.rows, signal, uint64_t(Hint::EVICT_NORMAL),
                                       shared.rows[state.stage][line] + row * LINE, offset + line * LINE,
                                       job.start + row);
        }
      }
    }
    __syncwarp();
  }

  // A cp.async holds its address registers until it leaves the shared memory queue, which the wgmmas keep full. ptxas
  // would reuse one register pair for every copy, so each address in a batch gets a later use that never runs.
  void gather(const uint32_t (&tokens)[SWEEPS], const Job& job, int step) {
    constexpr int BATCH = SWEEPS < 4 ? SWEEPS : 4;
    const int chunk = lane() % 8, own = warp * 4 + lane() / 8, offset = step * STEP_BYTES + chunk * 16;
    const uint8_t* origin = a.source + offset;
    uint32_t place = shared_address(shared.rows[state.stage]) + own * LINE + (chunk ^ own) * 16;
    int remaining = job.rows - own;
    // Keeps the compiler from hoisting per-row values out of the K loop, where they would spill.
    asm volatile("" : "+l"(origin), "+r"(place), "+r"(remaining));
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
          const uint32_t to = (place ^ row % 8 * 16) + (line * BLOCK_M + row) * LINE;
          copy_chunk(to, exists ? rows[i] + line * LINE : a.source, exists && row < remaining);
        }
      }
      if (a.max_tiles < 0) {
#pragma unroll
        for (int i = 0; i < BATCH; ++i) copy_chunk(place, rows[i], true);
      }
    }
  }

  void load_tables(const Job& job, const Sources& sources, int step) {
    uint32_t* words = shared.tables[state.stage];
    const int thread = warp * 32 + lane();
    if constexpr (HAS_GROUP_TABLES) {
      Scales::load(words, a.scales, job, thread, step);
      if (HAS_ZEROS) Zeros::load(words, a.zeros, job, thread, step);
    }
    if (SCALES_ROWS && (HAS_BLOCK_SCALES || step == K_STEPS - 1)) {
#pragma unroll
      for (int i = 0; i < HELD; ++i) {
        const int64_t from = GATHERS ? sources.rows[i] : job.start + held_row(i);
        if (held_row(i) < job.rows) {
          copy_word(words + ROW_SCALES + held_row(i),
                    a.source_scales + (HAS_BLOCK_SCALES ? from * K_STEPS + step : from));
        }
      }
    }
    if (HAS_BLOCK_SCALES && thread < 2 * CONSUMERS) {
      const Channel channel = job.channel(thread * 64);
      const int block =
          (job.expert * PARTS + channel.part) * ceil_div(SIZE_N, 128) + min(channel.column, SIZE_N - 1) / 128;
      copy_word(words + HALF_SCALES + thread, a.scales + (int64_t(block) * K_STEPS + step) * sizeof(float));
    }
  }

  void commit_stage() {
    cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t*>(&shared.full[state.stage]));
    state.advance();
  }

 public:
  Loader(const Arguments& a, Shared& shared, int warp) : a(a), shared(shared), warp(warp) {}

  INLINE void run(const Maps& gemm_maps, const Maps& lora_maps) {
    const bool runs_scheduler = warp == 0 && lane() == 0;
    TileScheduler scheduler;
    if (runs_scheduler) scheduler.start(a, shared);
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
      for (int step = 0; step < K_STEPS; ++step) {
        load_boxes<GATHERS ? 0 : LINES, N_MAJOR>(gemm_maps, job, step, step * STEP_BYTES);
        if constexpr (GATHERS) gather(tokens, job, step);
        load_tables(job, sources, step);
        commit_stage();
        if (runs_scheduler) scheduler.after(step, a, shared);
        __syncwarp();
        if (step == TileScheduler::PUBLISH_STEP) {
          next = jobs.next(shared);
          routes = fetch_routes(next);
        }
      }
      if constexpr (ADAPTER_STEPS > 0) {
#pragma unroll 1
        for (int step = 0; step < ADAPTER_STEPS; ++step) {
          load_boxes<1>(lora_maps, job, step, step * WEIGHT_BYTES);
          commit_stage();
        }
      }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
  }
};
