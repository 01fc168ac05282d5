// A persistent, warp-specialized grouped GEMM for sm_90a. A thread block's warps have three roles:
//
//   loaders -> a ring of stages -> consumers -> one tile of results -> storers
//
// A tile's loads therefore overlap the previous tile's mainloop, and its stores overlap the next tile's.
#include "warps.cuh"

#include <cutlass/arch/reg_reconfig.h>

#include "epilogue.cuh"
#include "loader.cuh"
#include "mainloop_blockwise.cuh"
#include "mainloop_direct.cuh"
#include "mainloop_int4_int8.cuh"
#include "mainloop_mixed_input.cuh"
#include "storer.cuh"
#include "training_storer.cuh"

// Compute one job with the smallest wgmma that covers its rows.
template <int N>
INLINE void consume(Consumer& c, const Job& job) {
  if constexpr (N > M_GRANULARITY) {
    if (job.rows <= N - M_GRANULARITY) return consume<N - M_GRANULARITY>(c, job);
  }
  float acc[N] = {};
  if constexpr (MAINLOOP == Mainloop::direct) mainloop_direct(c, job, acc);
  if constexpr (MAINLOOP == Mainloop::blockwise) mainloop_blockwise(c, job, acc);
  if constexpr (MAINLOOP == Mainloop::mixed_input) mainloop_mixed_input(c, job, acc);
  if constexpr (MAINLOOP == Mainloop::int4_int8) mainloop_int4_int8(c, job, acc);
  if constexpr (ADAPTER_STEPS > 0 && !SWAP_AB) accumulate_blocks<Value, ADAPTER_STEPS>(c, acc);
  if constexpr (ADAPTER_STEPS > 0 && SWAP_AB) c.release(accumulate_stages<Value, N, ADAPTER_STEPS>(c, acc));
  epilogue(c, job, acc);
}

extern "C" __global__ void __launch_bounds__(128 * CONSUMERS + 32 * (LOADER_WARPS + STORER_WARPS), BLOCKS_PER_SM)
    grouped_gemm(const __grid_constant__ Maps gemm_maps, const __grid_constant__ Maps lora_maps,
                 const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) uint8_t memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(&gemm_maps.weights));
    if (!GATHERS) cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(&gemm_maps.rows));
    for (int stage = 0; stage < NUM_STAGES; ++stage) {
      shared.full[stage].init(1 + 32 * LOADER_WARPS);
      shared.empty[stage].init(4 * CONSUMERS * ARRIVING_LANES);
    }
    for (int slot = 0; slot < QUEUE; ++slot) shared.published[slot].init(1);
    shared.finished.init(128 * CONSUMERS);
    shared.drained.init(32 * STORER_WARPS);
    cutlass::arch::fence_view_async_shared();
  }
  __syncthreads();
  wait_for_previous_kernel();

  const int warp = uniform(threadIdx.x / 32), helper = warp - 4 * CONSUMERS;
  if (helper < 0) {
    if constexpr (CONSUMER_REGISTERS > 0) cutlass::arch::warpgroup_reg_alloc<CONSUMER_REGISTERS>();
    Consumer consumer{a, shared, warp / 4, warp % 4};
    Jobs jobs;
    while (true) {
      Job job = jobs.next(shared);
      job.rows = uniform(job.rows);
      if (job.rows == 0) break;
      consume<BLOCK_M>(consumer, job);
    }
  } else {
    if constexpr (CONSUMER_REGISTERS > 0) cutlass::arch::warpgroup_reg_dealloc<HELPER_REGISTERS>();
    if (helper < LOADER_WARPS) {
      Loader(a, shared, helper).run(gemm_maps, lora_maps);
    } else {
      cute::conditional_t<STORERS_ACTIVATE, TrainingStorer, Storer>(a, shared, helper - LOADER_WARPS).run();
    }
  }
}
