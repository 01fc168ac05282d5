// The tile scheduler: one loader thread turns `Schedule.tiles` into its thread block's jobs.
//
// Jobs with adjacent indices share weights or activations, which stay in L2 only if those jobs run at the same time. A
// block that has an SM to itself therefore claims each index from an atomic counter, as late as possible; with a static
// schedule the blocks would drift apart. Blocks that share an SM do use a static round-robin schedule, which spreads a
// short last wave over all SMs.
#pragma once

#include "jobs.cuh"

class TileScheduler {
  static constexpr bool IS_DYNAMIC = BLOCKS_PER_SM == 1;
  // Each global read on the way to the next job has two K steps to arrive. If jobs are too short for that, the index is
  // claimed one job earlier. If they have a single step, the entry is also fetched one job earlier.
  static constexpr int CLAIM_STEP = K_STEPS - 7, FETCH_STEP = K_STEPS > 5 ? K_STEPS - 5 : K_STEPS > 1 ? 0 : -1;

  uint32_t claimed, fetched, count = 0;  // `fetched` is the index of the job that `entry` belongs to
  int4 entry;

  uint32_t job_index() const { return claimed + gridDim.x; }

  // Without a limit, ptxas would turn this into a warp-aggregated add and wait for it immediately.
  void claim(const Arguments& a) { claimed = IS_DYNAMIC ? atomicInc(a.counters + !IS_GATE_UP, 1u << 31) : job_index(); }

  void fetch(const Arguments& a) {
    fetched = job_index();
    entry = fetched / GRID_N < uint32_t(a.max_tiles) ? a.tiles[fetched / GRID_N] : int4{0, 0, 0, 0};
  }

  // A band's rows are split evenly among its tiles, in units of M_GRANULARITY.
  Job decode() const {
    const int expert = entry.x, first_tile = entry.y, start = entry.z, end = entry.w;
    const uint32_t rows = end - start, tiles = (rows + BLOCK_M - 1) / BLOCK_M,
                   units = (rows + M_GRANULARITY - 1) / M_GRANULARITY;
    const uint32_t in_band = fetched - first_tile * GRID_N, tile = in_band % tiles;
    const uint32_t from = tile * units / tiles * M_GRANULARITY,
                   to = min((tile + 1) * units / tiles * M_GRANULARITY, rows);
    return {expert, int(start + from), int(to - from), int(in_band / tiles * OUTPUTS), tiles == 1};
  }

  void publish(const Arguments& a, Shared& shared) {
    const Job job = entry.w ? decode() : Job{};
    shared.jobs[count % QUEUE] = {job.expert, job.start, job.rows, job.n_start << 1 | job.is_only_reader};
    shared.published[count++ % QUEUE].arrive();
    if (FETCH_STEP < 0 && count == 1) claim(a);
    if (FETCH_STEP < 0) fetch(a);
    if (CLAIM_STEP < 0) claim(a);
  }

 public:
  static constexpr int PUBLISH_STEP = K_STEPS > 3 ? K_STEPS - 3 : K_STEPS - 1;

  INLINE void start(const Arguments& a, Shared& shared) {
    claimed = blockIdx.x - gridDim.x;
    fetch(a);
    publish(a, shared);
  }

  INLINE void after(int step, const Arguments& a, Shared& shared) {
    if (step == CLAIM_STEP) claim(a);
    if (step == FETCH_STEP) fetch(a);
    if (step == PUBLISH_STEP) publish(a, shared);
  }
};
