// A grouped GEMM for sm_90a. Each block stays for many tiles, and its warps have three roles:
//
//   loaders -> a ring of stages -> consumers -> one tile of results -> storers
//
// So a tile's loads start while the one before is summed, and its stores run while the one after is.
#include <cute/util/type_traits.hpp>
#undef CUTE_STL_NAMESPACE_IS_CUDA_STD  // or CuTe declares a std::tuple_size that CCCL 3.3 contradicts

#include <cutlass/arch/reg_reconfig.h>

#include "blocks.cuh"
#include "epilogue.cuh"
#include "loader.cuh"
#include "storer.cuh"
#include "unpacked.cuh"
#include "whole.cuh"

// Use the smallest instruction that holds the job's rows.
template <int N>
INLINE void consume(Consumer& c, const Job& job) {
  if constexpr (N > GRAIN) {
    if (job.rows <= N - GRAIN) return consume<N - GRAIN>(c, job);
  }
  float sums[N] = {};
  if constexpr (PRODUCT == Product::whole) sum_whole(c, job, sums);
  if constexpr (PRODUCT == Product::blocks) sum_blocks<Operand, STEPS>(c, sums);
  if constexpr (PRODUCT == Product::unpacked) sum_unpacked(c, job, sums);
  if constexpr (ADAPTER_STEPS > 0 && !SWAPPED) sum_blocks<Value, ADAPTER_STEPS>(c, sums);
  if constexpr (ADAPTER_STEPS > 0 && SWAPPED) c.release(sum_stages<Value, N, ADAPTER_STEPS>(c, sums));
  finish(c, job, sums);
}

extern "C" __global__ void __launch_bounds__(128 * CONSUMERS + 32 * (LOADERS + STORERS), RESIDENT)
    grouped_gemm(const __grid_constant__ Maps product, const __grid_constant__ Maps update,
                 const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) uint8_t memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(&product.weights));
    if (!GATHERS) cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(&product.rows));
    for (int stage = 0; stage < STAGES; ++stage) {
      shared.full[stage].init(1 + 32 * LOADERS);
      shared.empty[stage].init(4 * CONSUMERS);
    }
    for (int slot = 0; slot < QUEUE; ++slot) shared.announced[slot].init(1);
    shared.finished.init(128 * CONSUMERS);
    shared.drained.init(32 * STORERS);
    cutlass::arch::fence_view_async_shared();
  }
  __syncthreads();
  // The launch overlaps the kernel before. CUTLASS's wrapper for this wait is empty unless its macros are set just so.
  asm volatile("griddepcontrol.wait;" ::: "memory");

  const int warp = uniform(threadIdx.x / 32), helper = warp - 4 * CONSUMERS;
  if (helper < 0) {
    if constexpr (CONSUMER_REGISTERS > 0) cutlass::arch::warpgroup_reg_alloc<CONSUMER_REGISTERS>();
    Consumer consumer{a, shared, warp / 4, warp % 4};
    Jobs jobs;
    while (true) {
      Job job = jobs.next(shared);
      job.rows = uniform(job.rows);
      if (job.rows == 0) break;
      consume<ROWS>(consumer, job);
    }
  } else {
    if constexpr (CONSUMER_REGISTERS > 0) cutlass::arch::warpgroup_reg_dealloc<HELPER_REGISTERS>();
    if (helper < LOADERS) {
      Loader(a, shared, helper).run(product, update);
    } else {
      Storer(a, shared, helper - LOADERS).run();
    }
  }
}
