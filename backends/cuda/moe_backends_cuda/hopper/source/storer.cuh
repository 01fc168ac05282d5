// The warps that take a tile's results to global memory, as the next kernel reads them, while the next tile is summed.
#pragma once

#include "jobs.cuh"

INLINE float2 widen_pair(uint32_t pair) {
  return {float(Value::bitcast(uint16_t(pair))), float(Value::bitcast(uint16_t(pair >> 16)))};
}

// As `rounding.divide`: the nearest float32 to each quotient.
struct Divisor {
  float scale, reciprocal;

  explicit Divisor(float scale) : scale(scale) { asm("rcp.approx.f32 %0, %1;" : "=f"(reciprocal) : "f"(scale)); }

  float operator()(float value) const {
    const float quotient = value * reciprocal;
    return fmaf(fmaf(quotient, -scale, value), reciprocal, quotient);
  }
};

class Storer {
  const Arguments& a;
  Shared& shared;
  const int warp;

  // 32 neighbouring results of a row.
  union Run {
    uint4 chunks[4];
    uint32_t pairs[16];
  };

  void store_plain(const Job& job, uint32_t phase) {
    constexpr int CHUNKS = OUTPUTS / 8, AT_ONCE = 32 / CHUNKS, HELD = ceil_div(ROWS, 32), BATCH = 4;
    int targets[HELD];
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      const int position = job.start + min(i * 32 + lane(), job.rows - 1);
      targets[i] = IS_FIRST ? position : a.order[position];
    }
    const int chunk = lane() % CHUNKS;
    const bool exists = WIDTH % OUTPUTS == 0 || job.first + chunk * 8 < WIDTH;
    uint4* out = reinterpret_cast<uint4*>(a.out) + job.first / 8 + chunk;
    shared.finished.wait(phase);
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      const int rows = min(32, job.rows - i * 32);
#pragma unroll 1
      for (int first = warp * BATCH * AT_ONCE; first < rows; first += STORERS * BATCH * AT_ONCE) {
        uint4 values[BATCH];
        const int row = first + lane() / CHUNKS;
#pragma unroll
        for (int j = 0; j < BATCH; ++j) values[j] = *shared.result(i * 32 + row + j * AT_ONCE, chunk);
#pragma unroll
        for (int j = 0; j < BATCH; ++j) {
          const uint32_t target = __shfl_sync(~0u, targets[i], row + j * AT_ONCE);
          if (exists && row + j * AT_ONCE < rows) out[uint64_t(target) * (WIDTH / 8)] = values[j];
        }
      }
    }
  }

  // As `words.reorder`: chunk r gets values r and r + 4 of each chunk.
  void store_reordered(const Run& run, int64_t position, int column) const {
    uint4* out = reinterpret_cast<uint4*>(a.out) + position * (WIDTH / 8) + column / 8;
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      uint32_t pairs[4];
#pragma unroll
      for (int t = 0; t < 4; ++t) {
        pairs[t] = __byte_perm(run.pairs[t * 4 + r / 2], run.pairs[t * 4 + 2 + r / 2], r % 2 ? 0x7632 : 0x5410);
      }
      out[r] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
  }

  // As `rounding.scale_for`, over the runs of four neighbouring threads. As integers, NaN is the largest size.
  static float group_scale(const Run& run) {
    uint32_t sizes = 0;
#pragma unroll
    for (int i = 0; i < 16; ++i) sizes = __vmaxu2(sizes, run.pairs[i] & 0x7FFF7FFF);
    uint32_t largest = max(sizes & 0xFFFF, sizes >> 16);
    largest = max(largest, __shfl_xor_sync(~0u, largest, 1));
    largest = max(largest, __shfl_xor_sync(~0u, largest, 2));
    const float scale = Divisor(448)(widen_pair(largest).x);
    return scale < 0x1p-126f ? 0x1p-126f : scale;
  }

  void store_e4m3(const Run& run, float scale, int64_t position, int column) const {
    const Divisor divide(scale);
    if (column % 128 == 0) a.out_scales[position * ceil_div(WIDTH, 128) + column / 128] = scale;
    uint4* out = reinterpret_cast<uint4*>(a.out + position * WIDTH + column);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 low = widen_pair(run.pairs[half * 8 + i * 2]), high = widen_pair(run.pairs[half * 8 + i * 2 + 1]);
        asm("{ .reg .b16 low, high;\n"
            "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
            "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
            "mov.b32 %0, {low, high}; }"
            : "=r"(words[i])
            : "f"(divide(low.x)), "f"(divide(low.y)), "f"(divide(high.x)), "f"(divide(high.y)));
      }
      out[half] = {words[0], words[1], words[2], words[3]};
    }
  }

  void store_runs(const Job& job, uint32_t phase) {
    constexpr int RUNS = OUTPUTS / 32, AT_ONCE = 32 / RUNS;
    const int column = job.first + lane() % RUNS * 32;
    shared.finished.wait(phase);
#pragma unroll 1
    for (int first = warp * AT_ONCE; first < job.rows; first += STORERS * AT_ONCE) {
      const int row = first + lane() / RUNS;
      const bool exists = row < job.rows && column < WIDTH;
      Run run;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        run.chunks[i] = exists ? *shared.result(row, lane() % RUNS * 4 + i) : uint4{0, 0, 0, 0};
      if constexpr (STORED == Stored::e4m3) {
        const float scale = group_scale(run);
        if (exists) store_e4m3(run, scale, job.start + row, column);
      } else {
        if (exists) store_reordered(run, job.start + row, column);
      }
    }
  }

 public:
  Storer(const Arguments& a, Shared& shared, int warp) : a(a), shared(shared), warp(warp) {}

  INLINE void run() {
    Jobs jobs;
    uint32_t phase = 0;
    for (Job job = jobs.next(shared); job.rows; job = jobs.next(shared), phase ^= 1) {
      STORED == Stored::plain ? store_plain(job, phase) : store_runs(job, phase);
      shared.drained.arrive();
    }
  }
};
