// A persistent, warp-specialized kernel for the gradients of the experts' weights on sm_90a.
//
// For each expert it multiplies gathered tokens [rows, SIZE_M], transposed, by sorted rows [rows, SIZE_N]. Both operands
// are MN-major, since the sum runs over the rows. A job is one expert's 128 x 256 tile, and each of two consumer
// warpgroups takes 64 x 256 of it. Every block sees nearly every expert, so a static round robin balances the load.
// Multicasting the sorted operand to a cluster of two blocks was no faster on an H100.
#include "wgmma.cuh"

#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "plan.h"  // the types and constants of `wgrad.WgradPlan.header`

constexpr int BLOCK_M = 128, BLOCK_N = 256, BLOCK_K = 32, CONSUMERS = 2, LOADER_WARPS = 4;
constexpr int GRID_M = ceil_div(SIZE_M, BLOCK_M), GRID_N = ceil_div(SIZE_N, BLOCK_N), JOBS = EXPERTS * GRID_M * GRID_N;
constexpr int BOXES = BLOCK_N / 64, ROW_LIMIT = 1 << 30;

using Position = RingPosition<NUM_STAGES>;
static_assert(LOADER_WARPS <= NUM_STAGES && SIZE_M % 8 == 0);

// `HopperWgrad.__call__` packs the fields in this order.
struct Arguments {
  const uint8_t* tokens;
  const int* sorted_token_ids;
  const int* offsets;
  int routes;
};

struct Shared {
  uint8_t gathered[NUM_STAGES][CONSUMERS][BLOCK_K * LINE];
  uint8_t sorted[NUM_STAGES][BOXES][BLOCK_K * LINE];
  uint8_t results[CONSUMERS][BLOCK_N * LINE];
  Barrier full[NUM_STAGES], empty[NUM_STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Adjacent jobs advance along the gathered operand, which has the fewer bytes and so stays in the cache.
struct Job {
  int index, start, end;

  Job(const Arguments& a, int index) : index(index) {
    start = index < JOBS ? a.offsets[expert()] : 0;
    end = index < JOBS ? a.offsets[expert() + 1] : 0;
  }

  int expert() const { return index / (GRID_M * GRID_N); }
  int m_start() const { return index % GRID_M * BLOCK_M; }
  int n_start() const { return index / GRID_M % GRID_N * BLOCK_N; }
  int steps() const { return ceil_div(end - start, BLOCK_K); }
};

// Fill one stage. Rows past the expert's last are zeros in both operands, since another expert's row may hold NaN.
// `HopperWgrad._sorted_map` explains how TMA stops there.
INLINE void load_stage(const Arguments& a, const TensorMap& map, Shared& shared, const Job& job, int step, Position at) {
  const int first = job.start + step * BLOCK_K, chunk = lane() % 16, column = job.m_start() + chunk * 8;
  const uint32_t token = first + lane() < job.end ? uint32_t(a.sorted_token_ids[first + lane()]) / TOP_K : 0;
  const bool has_column = SIZE_M % BLOCK_M == 0 || column < SIZE_M;
  const uint8_t* origin = a.tokens + (has_column ? column * sizeof(Value) : 0);
  const uint8_t* rows[BLOCK_K / 2];
#pragma unroll
  for (int i = 0; i < BLOCK_K / 2; ++i)
    rows[i] = origin + uint64_t(__shfl_sync(~0u, token, 2 * i + lane() / 16)) * (SIZE_M * sizeof(Value));

  shared.empty[at.stage].wait(at.phase ^ 1);
  uint64_t* signal = reinterpret_cast<uint64_t*>(&shared.full[at.stage]);
  if (cute::elect_one_sync()) {
    shared.full[at.stage].arrive_and_expect_tx(sizeof(shared.sorted[0]));
#pragma unroll
    for (int box = 0; box < BOXES; ++box) {
      cute::SM90_TMA_LOAD_4D::copy(&map, signal, uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL),
                                   shared.sorted[at.stage][box], (job.n_start() + box * 64) * sizeof(Value),
                                   ROW_LIMIT - (job.end - first), job.end, ROW_LIMIT);
    }
  }
  __syncwarp();
  const uint32_t place = shared_address(shared.gathered[at.stage][chunk / 8]);
#pragma unroll
  for (int i = 0; i < BLOCK_K / 2; ++i) {
    const int row = 2 * i + lane() / 16;
    copy_chunk(place + row * LINE + (chunk % 8 ^ row % 8) * 16, rows[i], has_column && first + row < job.end);
  }
  cutlass::arch::cpasync_barrier_arrive_noinc(signal);
  if (a.routes < 0) {  // never true; as in `Loader::gather`, it gives each copy its own address registers
#pragma unroll
    for (int i = 0; i < BLOCK_K / 2; ++i) copy_chunk(place, rows[i], true);
  }
}

// The loader warps take the stages in turn, so each has several steps' time in which to fetch its token ids.
INLINE void load(const Arguments& a, const TensorMap& map, Shared& shared, int warp) {
  Position at{warp};
  int step = warp;
  for (Job job(a, blockIdx.x); job.index < JOBS;) {
    const Job next(a, job.index + gridDim.x);
#pragma unroll 1
    for (; step < job.steps(); step += LOADER_WARPS, at.advance(LOADER_WARPS)) load_stage(a, map, shared, job, step, at);
    step -= job.steps();
    job = next;
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

INLINE void multiply(Shared& shared, int group, int steps, Position& at, float (&acc)[BLOCK_N / 2]) {
  constexpr auto MN = gmma::Major::MN;
  using Op = cute::conditional_t<cute::is_same_v<Value, cutlass::bfloat16_t>, gmma::MMA_64x256x16_F32BF16BF16_SS<MN, MN>,
                                 gmma::MMA_64x256x16_F32F16F16_SS<MN, MN>>;
  int held = 0;
  fence_registers(acc);
#pragma unroll 1
  for (int step = 0; step < steps; ++step, at.advance()) {
    shared.full[at.stage].wait(at.phase);
    const Matrix<LINE> left(shared.gathered[at.stage][group]);
    const Matrix<LINE, BLOCK_K * LINE> right(shared.sorted[at.stage]);
    cute::warpgroup_arrive();
#pragma unroll
    for (int row = 0; row < BLOCK_K; row += 16)
      issue<Op>(acc, true, cute::make_index_sequence<BLOCK_N / 2>(), left.at(row, 0), right.at(row, 0));
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<1>();
    arrive_as_warp(shared.empty[held], step > 0);
    held = at.stage;
  }
  cute::warpgroup_wait<0>();
  fence_registers(acc);
  arrive_as_warp(shared.empty[held], steps > 0);
}

// Round a consumer's accumulators into shared memory, from where TMA stores them during the next job.
INLINE void store(const TensorMap& map, Shared& shared, int group, const Job& job, const float (&acc)[BLOCK_N / 2]) {
  const bool issues = threadIdx.x % 128 == 0;
  const int warp = threadIdx.x / 32 % 4, m_half = lane() / 8 % 2, n_half = lane() / 16;
  uint8_t* results = shared.results[group];
  if (issues) cute::tma_store_wait<0>();
  cutlass::arch::NamedBarrier::sync(128, group);
#pragma unroll
  for (int fragment = 0; fragment < BLOCK_N / 16; ++fragment) {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = round_pair<Value>(acc[fragment * 8 + 2 * i], acc[fragment * 8 + 2 * i + 1]);
    // The results are 256 lines of 64 values: a line for each n if TRANSPOSED, and else 4 boxes with a line for each m.
    const int line = (TRANSPOSED ? fragment * 16 + n_half * 8 : fragment / 4 * 64 + warp * 16 + m_half * 8) + lane() % 8;
    const int chunk = TRANSPOSED ? warp * 2 + m_half : fragment % 4 * 2 + n_half;
    auto& place = *reinterpret_cast<cute::uint128_t*>(results + line * LINE + (chunk ^ lane() % 8) * 16);
    using Store = cute::conditional_t<TRANSPOSED, cute::SM90_U16x8_STSM_T, cute::SM90_U32x4_STSM_N>;
    Store::copy(pairs[0], pairs[1], pairs[2], pairs[3], place);
  }
  cute::tma_store_fence();
  cutlass::arch::NamedBarrier::sync(128, group);
  if (issues) {
#pragma unroll
    for (int box = 0; box < BOXES; ++box) {
      const int m = job.m_start() + group * 64, n = job.n_start() + box * 64;
      cute::SM90_TMA_STORE_3D::copy(&map, results + box * 64 * LINE, (TRANSPOSED ? m : n) * sizeof(Value),
                                    TRANSPOSED ? n : m, job.expert());
    }
    cute::tma_store_arrive();
  }
}

extern "C" __global__ void __launch_bounds__(128 * CONSUMERS + 32 * LOADER_WARPS, 1)
    grouped_wgrad(const __grid_constant__ TensorMap sorted_map, const __grid_constant__ TensorMap out_map,
                  const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) uint8_t memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(&sorted_map));
    cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(&out_map));
    for (int stage = 0; stage < NUM_STAGES; ++stage) {
      shared.full[stage].init(1 + 32);
      shared.empty[stage].init(4 * CONSUMERS * ARRIVING_LANES);
    }
    cutlass::arch::fence_view_async_shared();
  }
  __syncthreads();
  wait_for_previous_kernel();

  const int warp = uniform(threadIdx.x / 32);
  if (warp >= 4 * CONSUMERS) return load(a, sorted_map, shared, warp - 4 * CONSUMERS);
  Position at;
  for (Job job(a, blockIdx.x); job.index < JOBS;) {
    const Job next(a, job.index + gridDim.x);
    float acc[BLOCK_N / 2] = {};
    multiply(shared, warp / 4, uniform(job.steps()), at, acc);
    store(out_map, shared, warp / 4, job, acc);
    job = next;
  }
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}
