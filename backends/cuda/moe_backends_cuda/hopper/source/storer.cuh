// The warps that write a tile's results to global memory in the next kernel's input format, during the next mainloop.
#pragma once

#include "jobs.cuh"
#include "scales.cuh"

class Storer {
  const Arguments& a;
  Shared& shared;
  const int warp;

  // 32 adjacent results of a row.
  union Segment {
    uint4 chunks[4];
    uint32_t pairs[16];
  };

  void store_plain(const Job& job, uint32_t phase) {
    constexpr int CHUNKS = OUTPUTS / 8, ROWS_PER_PASS = 32 / CHUNKS, HELD = ceil_div(BLOCK_M, 32), BATCH = 4;
    int targets[HELD];
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      const int position = job.start + min(i * 32 + lane(), job.rows - 1);
      targets[i] = IS_GATE_UP ? position : a.sorted_token_ids[position];
    }
    const int chunk = lane() % CHUNKS;
    const bool exists = SIZE_N % OUTPUTS == 0 || job.n_start + chunk * 8 < SIZE_N;
    uint4* out = reinterpret_cast<uint4*>(a.out) + job.n_start / 8 + chunk;
    shared.finished.wait(phase);
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      const int rows = min(32, job.rows - i * 32);
#pragma unroll 1
      for (int first = warp * BATCH * ROWS_PER_PASS; first < rows; first += STORER_WARPS * BATCH * ROWS_PER_PASS) {
        uint4 values[BATCH];
        const int row = first + lane() / CHUNKS;
#pragma unroll
        for (int j = 0; j < BATCH; ++j) values[j] = *shared.result(i * 32 + row + j * ROWS_PER_PASS, chunk);
#pragma unroll
        for (int j = 0; j < BATCH; ++j) {
          const uint32_t target = __shfl_sync(~0u, targets[i], row + j * ROWS_PER_PASS);
          if (exists && row + j * ROWS_PER_PASS < rows) out[uint64_t(target) * (SIZE_N / 8)] = values[j];
        }
      }
    }
  }

  // This must match `unpack.permute_k`. Of REGISTERS chunks, number r gets register r of each of four threads' words.
  void store_permuted(const Segment& segment, int64_t position, int column) const {
    constexpr int REGISTERS = 16 / PACKED_BITS;
    uint4* out = reinterpret_cast<uint4*>(a.out) + position * (SIZE_N / 8) + column / 8;
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      uint32_t pairs[4];
#pragma unroll
      for (int t = 0; t < 4; ++t) {
        const uint32_t* low = segment.pairs + (r / REGISTERS * 4 + t) * REGISTERS + r % REGISTERS / 2;
        pairs[t] = __byte_perm(low[0], low[REGISTERS / 2], r % 2 ? 0x7632 : 0x5410);
      }
      out[r] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
  }

  // Return the scale of four adjacent threads' segments.
  static float group_scale(const Segment& segment) {
    uint32_t amax = max_magnitude(segment.pairs);
    amax = max(amax, __shfl_xor_sync(~0u, amax, 1));
    amax = max(amax, __shfl_xor_sync(~0u, amax, 2));
    return scale_for(amax, 448);
  }

  void store_e4m3(const Segment& segment, float scale, int64_t position, int column) const {
    const Divisor divide(scale);
    if (column % 128 == 0) a.out_scales[position * ceil_div(SIZE_N, 128) + column / 128] = scale;
    uint4* out = reinterpret_cast<uint4*>(a.out + position * SIZE_N + column);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 low = widen_pair(segment.pairs[half * 8 + i * 2]),
                     high = widen_pair(segment.pairs[half * 8 + i * 2 + 1]);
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

  void store_segments(const Job& job, uint32_t phase) {
    constexpr int SEGMENTS = OUTPUTS / 32, ROWS_PER_PASS = 32 / SEGMENTS;
    const int column = job.n_start + lane() % SEGMENTS * 32;
    shared.finished.wait(phase);
#pragma unroll 1
    for (int first = warp * ROWS_PER_PASS; first < job.rows; first += STORER_WARPS * ROWS_PER_PASS) {
      const int row = first + lane() / SEGMENTS;
      const bool exists = row < job.rows && column < SIZE_N;
      Segment segment;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        segment.chunks[i] = exists ? *shared.result(row, lane() % SEGMENTS * 4 + i) : uint4{0, 0, 0, 0};
#pragma unroll
      for (int i = 0; i < 4 * (ADAPTER_COLUMNS > 0); ++i) {
        if (exists) a.unprepared[int64_t(job.start + row) * (SIZE_N / 8) + column / 8 + i] = segment.chunks[i];
      }
      if constexpr (STORED == Stored::e4m3) {
        const float scale = group_scale(segment);
        if (exists) store_e4m3(segment, scale, job.start + row, column);
      } else {
        if (exists) store_permuted(segment, job.start + row, column);
      }
    }
  }

 public:
  Storer(const Arguments& a, Shared& shared, int warp) : a(a), shared(shared), warp(warp) {}

  INLINE void run() {
    Jobs jobs;
    uint32_t phase = 0;
    for (Job job = jobs.next(shared); job.rows; job = jobs.next(shared), phase ^= 1) {
      STORED == Stored::plain ? store_plain(job, phase) : store_segments(job, phase);
      shared.drained.arrive();
    }
  }
};
