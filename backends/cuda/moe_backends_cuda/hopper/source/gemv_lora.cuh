// Multiplying a shrink launch's result by LoRA's B. Only the span of the token's adapter's columns is read.
#pragma once

#include "gemv_layout.cuh"
#include "scales.cuh"

// A thread has one row. It takes turns with the others in that row over each chunk of 8 columns, for each route.
class LoraExpand {
  static constexpr int CHUNKS = ADAPTER_COLUMNS ? ADAPTER_COLUMNS / 8 : 1,
                       TURNS = ceil_div(VECTORS * CHUNKS * ROWS, THREADS);

  const Arguments& a;
  const Job& job;
  Shared& shared;
  int adapter;
  int first = TURNS, end = 0;  // the turns that span this thread's owned chunks
  uint4 held;                  // B's chunk of turn `first`, which is loaded early

  static uint32_t item(int turn) { return (turn * THREADS + threadIdx.x) / ROWS; }
  static uint32_t chunk(int turn) { return item(turn) / VECTORS; }
  static uint32_t vector(int turn) { return item(turn) % VECTORS; }

  bool owns(int turn) const {
    if (chunk(turn) >= CHUNKS || !is_local(shared.slots[vector(turn)])) return false;
    const int4* owners = reinterpret_cast<const int4*>(a.owners) + chunk(turn) * 2;
    const int4 low = __ldcg(owners), high = __ldcg(owners + 1);
    return low.x == adapter | low.y == adapter | low.z == adapter | low.w == adapter | high.x == adapter |
           high.y == adapter | high.z == adapter | high.w == adapter;
  }

  uint4 load_b(int turn) const {
    return __ldcg(a.lora_b + job.row(shared.slots[vector(turn)], threadIdx.x % ROWS) * CHUNKS + chunk(turn));
  }

 public:
  INLINE LoraExpand(const Arguments& a, const Job& job, Shared& shared) : a(a), job(job), shared(shared) {
    if constexpr (ADAPTER_COLUMNS > 0) {
      adapter = __ldcg(a.adapters + job.token);
#pragma unroll 4
      for (int turn = 0; turn < TURNS; ++turn) {
        if (owns(turn)) first = min(first, turn), end = turn + 1;
      }
      if (first < end) held = load_b(first);
    }
  }

  // Return whether this thread has found that the token's adapter id is valid.
  bool knows_adapter() const { return ADAPTER_COLUMNS == 0 || adapter == -1 || first < end; }

  // Return the warp's update for row lane % ROWS. The shrink launch has zeroed other adapters' columns.
  INLINE float update() const {
    float total = 0;
    for (int turn = first; turn < end; ++turn) {
      if (!is_local(shared.slots[vector(turn)])) continue;
      const float4* shrunk =
          reinterpret_cast<const float4*>(a.shrunk) + ((job.route + vector(turn)) * CHUNKS + chunk(turn)) * 2;
      const float4 low = __ldcg(shrunk), high = __ldcg(shrunk + 1);
      const uint4 b = turn == first ? held : load_b(turn);
      const float2 pairs[4] = {widen_pair(b.x), widen_pair(b.y), widen_pair(b.z), widen_pair(b.w)};
      const float sum = pairs[0].x * low.x + pairs[0].y * low.y + pairs[1].x * low.z + pairs[1].y * low.w +
                        pairs[2].x * high.x + pairs[2].y * high.y + pairs[3].x * high.z + pairs[3].y * high.w;
      total += sum * shared.route_weights[vector(turn)];
    }
    return total + __shfl_xor_sync(~0u, total, ROWS);
  }
};
