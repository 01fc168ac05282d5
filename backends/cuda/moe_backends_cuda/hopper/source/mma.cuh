// The GEMM's wgmma instructions, and the state of a consumer warpgroup.
#pragma once

#include "jobs.cuh"
#include "wgmma.cuh"

template <class Input>
using Sum = cute::conditional_t<cute::is_same_v<Input, int8_t>, int32_t, float>;

template <class Input>
using Register = cute::conditional_t<cute::is_same_v<Input, int8_t>, uint32_t, float>;

// CuTe's own selector would bring in every size and the sparse forms, which take ten seconds to parse.
template <class Input, int N>
struct Instruction;

#define INSTRUCTIONS(N)                                                              \
  template <>                                                                        \
  struct Instruction<cutlass::bfloat16_t, N> {                                       \
    template <gmma::Major LEFT>                                                      \
    using SS = gmma::MMA_64x##N##x16_F32BF16BF16_SS<LEFT, gmma::Major::K>;           \
    using RS = gmma::MMA_64x##N##x16_F32BF16BF16_RS<gmma::Major::K, gmma::Major::K>; \
  };                                                                                 \
  template <>                                                                        \
  struct Instruction<cutlass::half_t, N> {                                           \
    template <gmma::Major LEFT>                                                      \
    using SS = gmma::MMA_64x##N##x16_F32F16F16_SS<LEFT, gmma::Major::K>;             \
    using RS = gmma::MMA_64x##N##x16_F32F16F16_RS<gmma::Major::K, gmma::Major::K>;   \
  };                                                                                 \
  template <>                                                                        \
  struct Instruction<cutlass::float_e4m3_t, N> {                                     \
    template <gmma::Major>                                                           \
    using SS = gmma::MMA_64x##N##x32_F32E4M3E4M3_SS_TN<>;                            \
  };                                                                                 \
  template <>                                                                        \
  struct Instruction<int8_t, N> {                                                    \
    template <gmma::Major>                                                           \
    using SS = gmma::MMA_64x##N##x32_S32S8S8_SS_TN;                                  \
  };
INSTRUCTIONS(16)
INSTRUCTIONS(32)
INSTRUCTIONS(64)
INSTRUCTIONS(96)
INSTRUCTIONS(128)
#undef INSTRUCTIONS

constexpr int widest_instruction(int n) { return n >= 32 ? n / 32 * 32 : 16; }

// Multiply [64, 32 bytes] by [N, 32 bytes], into N / 2 registers of each thread. The left operand is a descriptor or
// four registers. The right operand is a descriptor of rows of LINE bytes.
template <class Input, int N, gmma::Major LEFT = gmma::Major::K, class... Left>
INLINE void multiply(Register<Input>* total, bool accumulates, uint64_t right, Left... left) {
  constexpr int FIRST = widest_instruction(N);
  if constexpr (sizeof...(Left) == 1) {
    using Op = typename Instruction<Input, FIRST>::template SS<LEFT>;
    issue<Op>(total, accumulates, cute::make_index_sequence<FIRST / 2>(), left..., right);
  } else {
    issue<typename Instruction<Input, FIRST>::RS>(total, accumulates, cute::make_index_sequence<FIRST / 2>(), left...,
                                                  right);
  }
  if constexpr (FIRST < N)
    multiply<Input, N - FIRST, LEFT>(total + FIRST / 2, accumulates, right + (FIRST * LINE >> 4), left...);
}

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
