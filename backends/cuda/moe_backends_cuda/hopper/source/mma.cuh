// The state of a consumer warpgroup, and the layout of its accumulators.
#pragma once

#include "jobs.cuh"
#include "wgmma.cuh"
#include "wgmma_widths.cuh"

template <class Input>
using Sum = cute::conditional_t<cute::is_same_v<Input, int8_t>, int32_t, float>;

template <class Input>
using Register = cute::conditional_t<cute::is_same_v<Input, int8_t>, uint32_t, float>;

struct Consumer {
  const Arguments& a;
  Shared& shared;
  const int group, warp;  // the warpgroup, and the warp within it
  PipelineState state;
  uint32_t results_phase = 0;

  // Wait for the next stage.
  int acquire() {
    const int stage = state.stage;
    shared.full[stage].wait(state.phase);
    state.advance();
    return stage;
  }

  void release(int stage, bool is_held = true) { arrive_as_warp(shared.empty[stage], is_held); }

  Matrix<WEIGHT_BYTES> weights(int stage) const { return Matrix<WEIGHT_BYTES>(shared.weights[stage][group]); }
  Matrix<LINE> rows(int stage) const { return Matrix<LINE>(shared.rows[stage]); }
};

// The accumulator layout. For a tile of N rows each thread has N values, which form 16 x 16 fragments of each half.
template <int N>
struct Fragments {
  static constexpr int COUNT = N / 16;

  static constexpr int index(int half, int fragment, int entry) {
    return (SWAP_AB ? half * (N / 2) + fragment * 8 : fragment / 4 * 64 + half * 32 + fragment % 4 * 8) + entry;
  }

  static int first_row(int warp, int fragment) { return SWAP_AB ? fragment * 16 : fragment / 4 * 64 + warp * 16; }
  static int first_column(int warp, int fragment) { return SWAP_AB ? warp * 16 : fragment % 4 * 16; }

  static int left(int entry) { return lane() / 4 + entry / 2 % 2 * 8; }
  static int right(int entry) { return entry / 4 * 8 + lane() % 4 * 2 + entry % 2; }

  static int row(int warp, int fragment, int entry) {
    return first_row(warp, fragment) + (SWAP_AB ? right(entry) : left(entry));
  }
  static int column(int warp, int fragment, int entry) {
    return first_column(warp, fragment) + (SWAP_AB ? left(entry) : right(entry));
  }
};
