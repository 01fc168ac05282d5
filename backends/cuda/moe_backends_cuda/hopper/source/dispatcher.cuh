// The loader's thread that turns `Schedule.tiles` into its block's jobs.
//
// Neighbouring tickets share weights or rows, which stay in L2 only if those jobs run together. So a block that has a
// multiprocessor to itself draws each ticket from a counter, and late. Fixed turns would drift apart. Blocks that share
// one do take turns, which spreads a last short round over all multiprocessors.
#pragma once

#include "jobs.cuh"

class Dispatcher {
  static constexpr bool DRAWS = RESIDENT == 1;
  // Each of the reads on the way to a job has two steps to arrive. After a short job, the draw is a job earlier.
  static constexpr int DRAWING_STEP = STEPS - 7, FETCHING_STEP = STEPS > 5 ? STEPS - 5 : 0;

  uint32_t drawn, count = 0;
  int4 entry;

  uint32_t ticket() const { return drawn + gridDim.x; }

  // With no limit ptxas would make this an addition for the whole warp, and wait for it at once.
  void draw(const Arguments& a) { drawn = DRAWS ? atomicInc(a.counters + !IS_FIRST, 1u << 31) : ticket(); }

  void fetch(const Arguments& a) {
    entry = ticket() / ACROSS < uint32_t(a.most_tiles) ? a.tiles[ticket() / ACROSS] : int4{0, 0, 0, 0};
  }

  // A band's rows are dealt evenly to its tiles, in units of GRAIN.
  Job decode() const {
    const int expert = entry.x, first_tile = entry.y, start = entry.z, end = entry.w;
    const uint32_t rows = end - start, tiles = (rows + ROWS - 1) / ROWS, units = (rows + GRAIN - 1) / GRAIN;
    const uint32_t in_band = ticket() - first_tile * ACROSS, tile = in_band % tiles;
    const uint32_t from = tile * units / tiles * GRAIN, to = min((tile + 1) * units / tiles * GRAIN, rows);
    return {expert, int(start + from), int(to - from), int(in_band / tiles * OUTPUTS), tiles == 1};
  }

  void announce(const Arguments& a, Shared& shared) {
    const Job job = entry.w ? decode() : Job{};
    shared.jobs[count % QUEUE] = {job.expert, job.start, job.rows, job.first << 1 | job.is_alone};
    shared.announced[count++ % QUEUE].arrive();
    if (DRAWING_STEP < 0) draw(a);
  }

 public:
  static constexpr int ANNOUNCING_STEP = STEPS > 3 ? STEPS - 3 : STEPS - 1;

  INLINE void start(const Arguments& a, Shared& shared) {
    drawn = blockIdx.x - gridDim.x;
    fetch(a);
    announce(a, shared);
  }

  INLINE void after(int step, const Arguments& a, Shared& shared) {
    if (step == DRAWING_STEP) draw(a);
    if (step == FETCHING_STEP) fetch(a);
    if (step == ANNOUNCING_STEP) announce(a, shared);
  }
};
