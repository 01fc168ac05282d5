// A job is one output tile. Each thread block works through a queue of them.
#pragma once

#include "layout.cuh"

// A row of a weight matrix.
struct Channel {
  int part, column;

  bool exists() const { return SIZE_N % OUTPUTS == 0 || column < SIZE_N; }
  int row() const { return INTERLEAVED ? column * PARTS + part : part * SIZE_N + column; }
  int64_t row(int expert) const { return int64_t(expert) * (PARTS * SIZE_N) + row(); }
};

struct Job {
  int expert;
  int start, rows;      // a range of sorted rows; `rows` is 0 after the block's last job
  int n_start;          // the first output column
  bool is_only_reader;  // no other job reads its weights

  // Return row `index` of the tile's weights. A consumer's two halves are gate and up, or else adjacent columns.
  Channel channel(int index) const {
    if (PARTS == 1) return {0, n_start + index};
    return {index / 64 % 2, n_start + index / CONSUMER_N * 64 + index % 64};
  }
};

// A thread's read position in its block's job queue.
struct Jobs {
  uint32_t count = 0;

  Job next(Shared& shared) {
    shared.published[count % QUEUE].wait(count / QUEUE % 2);
    const int4 job = shared.jobs[count++ % QUEUE];
    return {job.x, job.y, job.z, job.w >> 1, bool(job.w & 1)};
  }
};
