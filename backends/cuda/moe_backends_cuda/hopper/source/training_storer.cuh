// The storer warps of training. They do the elementwise work, so that it overlaps the next tile's mainloop.
//
// In the forward pass they store the pre-activation and its activation. In the backward pass they read the
// pre-activation again, and store `DownGradients`.
#pragma once

#include "activation.cuh"
#include "storer.cuh"

class TrainingStorer {
  static constexpr bool IS_GATED = ACTIVATION != Activation::relu2;
  static constexpr int CHUNKS = OUTPUTS / 8, ROW_CHUNKS = SIZE_N / 8;

  const Arguments& a;
  Shared& shared;
  const int warp;

  // Eight adjacent values of a row.
  union Chunk {
    uint4 whole;
    uint32_t pairs[4];
  };

  // Eight columns of a pre-activation or of its gradient. In global memory they are in the order of the weights' rows.
  struct Projected {
    Chunk gate, up;

    static int64_t first_chunk(int64_t position, int chunk) {
      return position * (ROW_CHUNKS << IS_GATED) + (chunk << INTERLEAVED);
    }

    void load(const uint4* from) {
      gate.whole = __ldcs(from);
      up.whole = IS_GATED ? __ldcs(from + (INTERLEAVED ? 1 : ROW_CHUNKS)) : gate.whole;
    }

    // Undo the interleaving of what `load` read.
    Projected separated() const {
      Projected result = *this;
#pragma unroll
      for (int i = 0; i < 4 * INTERLEAVED; ++i) {
        const uint32_t* source = (i < 2 ? gate : up).pairs + i % 2 * 2;
        result.gate.pairs[i] = __byte_perm(source[0], source[1], 0x5410);
        result.up.pairs[i] = __byte_perm(source[0], source[1], 0x7632);
      }
      return result;
    }

    void store(uint4* to) const {
      Chunk first = gate, second = up;
#pragma unroll
      for (int i = 0; i < 8 * INTERLEAVED; ++i)
        (i < 4 ? first : second).pairs[i % 4] = __byte_perm(gate.pairs[i / 2], up.pairs[i / 2], i % 2 ? 0x7632 : 0x5410);
      to[0] = first.whole;
      if (IS_GATED) to[INTERLEAVED ? 1 : ROW_CHUNKS] = second.whole;
    }
  };

  void store_forward(const Job& job, uint32_t phase) {
    constexpr int ROWS_PER_PASS = 32 / CHUNKS;
    const int own = lane() % CHUNKS, chunk = job.n_start / 8 + own;
    const int rows = SIZE_N % OUTPUTS == 0 || chunk < ROW_CHUNKS ? job.rows : 0;
    shared.finished.wait(phase);
#pragma unroll 2
    for (int row = warp * ROWS_PER_PASS + lane() / CHUNKS; row < rows; row += STORER_WARPS * ROWS_PER_PASS) {
      Projected projected;
      projected.gate.whole = *shared.result(row, own);
      projected.up.whole = *shared.result(row, own + IS_GATED * CHUNKS);
      Chunk activated;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 gate = widen_pair(projected.gate.pairs[i]), up = widen_pair(projected.up.pairs[i]);
        activated.pairs[i] = IS_GATED ? round_pair<Value>(activate(gate.x, up.x), activate(gate.y, up.y))
                                      : round_pair<Value>(activate(gate.x), activate(gate.y));
      }
      projected.store(a.preactivation + Projected::first_chunk(job.start + row, chunk));
      reinterpret_cast<uint4*>(a.out)[int64_t(job.start + row) * ROW_CHUNKS + chunk] = activated.whole;
    }
  }

  // Store the gradients of eight columns, and return their term of the dot product.
  float store_gradients(const Projected& projected, Chunk grads, float factor, int64_t position, int chunk) const {
    Projected result;
    Chunk activated;
    float dot = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 gate = widen_pair(projected.gate.pairs[i]), up = widen_pair(projected.up.pairs[i]);
      const float2 grad = widen_pair(grads.pairs[i]), weighted = {grad.x * factor, grad.y * factor};
      const Derivatives x = derivatives(gate.x, up.x), y = derivatives(gate.y, up.y);
      dot = fmaf(grad.x, x.value, fmaf(grad.y, y.value, dot));
      result.gate.pairs[i] = round_pair<Value>(x.by_gate * weighted.x, y.by_gate * weighted.y);
      result.up.pairs[i] = round_pair<Value>(x.by_up * weighted.x, y.by_up * weighted.y);
      activated.pairs[i] = round_pair<Value>(x.value * factor, y.value * factor);
    }
    result.store(a.grad_preactivation + Projected::first_chunk(position, chunk));
    reinterpret_cast<uint4*>(a.out)[position * ROW_CHUNKS + chunk] = activated.whole;
    return dot;
  }

  // A warp takes whole rows, and lane i holds the route of its row number i. The loads run AHEAD rows ahead.
  void store_backward(const Job& job, uint32_t phase) {
    static_assert(STORED != Stored::gradients || (CHUNKS == 32 && BLOCK_M <= 32 * STORER_WARPS));
    constexpr int AHEAD = 3;
    const int chunk = job.n_start / 8 + lane(), held_row = warp + lane() * STORER_WARPS;
    const bool exists = SIZE_N % OUTPUTS == 0 || chunk < ROW_CHUNKS;
    const int route = a.sorted_token_ids[job.start + min(held_row, job.rows - 1)];
    const float held_factor = a.route_weights ? a.route_weights[route] : 1;
    float held_dot = 0;
    Projected loaded[AHEAD] = {};
    const auto load = [&](Projected& to, int row) {
      if (exists && row < job.rows) to.load(a.preactivation + Projected::first_chunk(job.start + row, chunk));
    };
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) load(loaded[i], warp + i * STORER_WARPS);
    shared.finished.wait(phase);
#pragma unroll 1
    for (int first = 0; warp + first * STORER_WARPS < job.rows; first += AHEAD) {
#pragma unroll
      for (int i = 0; i < AHEAD; ++i) {
        const int row = warp + (first + i) * STORER_WARPS;
        const float factor = __shfl_sync(~0u, held_factor, first + i);
        float dot = 0;
        if (exists && row < job.rows)
          dot = store_gradients(loaded[i].separated(), {*shared.result(row, lane())}, factor, job.start + row, chunk);
        load(loaded[i], row + AHEAD * STORER_WARPS);
#pragma unroll
        for (int distance = 16; distance; distance /= 2) dot += __shfl_xor_sync(~0u, dot, distance);
        if (lane() == first + i) held_dot = dot;
      }
    }
    if (held_row < job.rows) a.out_scales[int64_t(route) * GRID_N + job.n_start / OUTPUTS] = held_dot;
  }

 public:
  TrainingStorer(const Arguments& a, Shared& shared, int warp) : a(a), shared(shared), warp(warp) {}

  INLINE void run() {
    Jobs jobs;
    uint32_t phase = 0;
    for (Job job = jobs.next(shared); job.rows; job = jobs.next(shared), phase ^= 1) {
      STORED == Stored::gradients ? store_backward(job, phase) : store_forward(job, phase);
      shared.drained.arrive();
    }
  }
};
