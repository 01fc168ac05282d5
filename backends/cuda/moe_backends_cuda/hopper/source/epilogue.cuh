// The epilogue applies the route weight, bias and activation to the accumulators, and writes them to shared memory in
// the layer's dtype.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "activation.cuh"
#include "mma.cuh"

INLINE void store_fragment(Shared& shared, const float (&values)[8], int first_row, int first_column) {
  uint32_t pairs[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) pairs[i] = round_pair<Value>(values[2 * i], values[2 * i + 1]);
  const int left = lane() / 8 % 2, right = lane() / 16;
  const int row = first_row + (SWAP_AB ? right : left) * 8 + lane() % 8;
  auto& place = *reinterpret_cast<cute::uint128_t*>(shared.result(row, first_column / 8 + (SWAP_AB ? left : right)));
  using Store = cute::conditional_t<SWAP_AB, cute::SM90_U16x8_STSM_T, cute::SM90_U32x4_STSM_N>;
  Store::copy(pairs[0], pairs[1], pairs[2], pairs[3], place);
}

// This is separate from the stores, so that the compiler can merge repeated loads of one value.
template <int N>
INLINE void apply_route_weight_and_bias(Consumer& c, const Job& job, float (&acc)[N]) {
  using F = Fragments<N>;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const int fragment = i / 16, half = i / 8 % 2, entry = i % 8;
    float& sum = acc[F::index(half, fragment, entry)];
    if (WEIGHT_ON_INPUT) {
      sum *= c.a.route_weights[c.a.sorted_token_ids[job.start + min(F::row(c.warp, fragment, entry), job.rows - 1)]];
    }
    if (HAS_BIAS) {
      Channel channel = job.channel(c.group * CONSUMER_N + half * 64);
      channel.column += F::first_column(c.warp, fragment);
      if (!channel.exists()) channel.column = 0;  // a fragment is whole or missing, and a missing one is not stored
      channel.column += F::column(c.warp, fragment, entry) - F::first_column(c.warp, fragment);
      sum += float(c.a.bias[channel.row(job.expert)]);
    }
  }
}

template <int N>
INLINE void epilogue(Consumer& c, const Job& job, float (&acc)[N]) {
  using F = Fragments<N>;
  apply_route_weight_and_bias(c, job, acc);
  c.shared.drained.wait(c.results_phase ^= 1);
#pragma unroll
  for (int fragment = 0; fragment < F::COUNT; ++fragment) {
#pragma unroll
    for (int half = 0; half < RESULT_COLUMNS / (64 * CONSUMERS); ++half) {
      float results[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float first = acc[F::index(half, fragment, i)];
        results[i] = STORERS_ACTIVATE ? first : PARTS == 2 ? activate(first, acc[F::index(1, fragment, i)]) : activate(first);
      }
      const int first_column =  // if both gate and up are stored, up's columns follow all of the gate's
          c.group * (CONSUMER_N / PARTS) + half * (PARTS == 2 ? OUTPUTS : 64) + F::first_column(c.warp, fragment);
      store_fragment(c.shared, results, F::first_row(c.warp, fragment), first_column);
    }
  }
  c.shared.finished.arrive();
}
