// The tiles that a block takes, one after another.
#pragma once

#include "layout.cuh"

// A row of a weight matrix.
struct Channel {
  int part, column;

  bool exists() const { return WIDTH % OUTPUTS == 0 || column < WIDTH; }
  int row() const { return INTERLEAVED ? column * PARTS + part : part * WIDTH + column; }
  int64_t row(int expert) const { return int64_t(expert) * (PARTS * WIDTH) + row(); }
};

struct Job {
  int expert;
  int start, rows;  // in sorted order. There are no rows after the block's last job.
  int first;        // output
  bool is_alone;    // no other job reads its weights

  // Row `index` of the block's weights. A consumer's halves are gate and up, or else neighbours.
  Channel channel(int index) const {
    if (PARTS == 1) return {0, first + index};
    return {index / 64 % 2, first + index / SHARE * 64 + index % 64};
  }
};

// A thread's place in its block's queue.
struct Jobs {
  uint32_t count = 0;

  Job next(Shared& shared) {
    shared.announced[count % QUEUE].wait(count / QUEUE % 2);
    const int4 job = shared.jobs[count++ % QUEUE];
    return {job.x, job.y, job.z, job.w >> 1, bool(job.w & 1)};
  }
};
