// The GEMV of the decode pipeline, for sm_90a. A thread block computes 16 rows of a matrix, for one route or, in the
// down projection, summed over a token's routes. A call has these launches, or only gate_up and down without adapters:
//
//   gate_up_shrink -> gate_up -> down_shrink -> down
//
// Each launch starts while the one before it runs. It routes the token by itself and starts to load its weights, and
// only then waits for that launch's result, so that memory stays busy in between.
#include "warps.cuh"

#include "activation.cuh"
#include "gemv_inputs.cuh"
#include "gemv_lora.cuh"
#include "gemv_mainloop.cuh"
#include "gemv_router.cuh"

constexpr bool IS_FIRST = ROLE == Role::gate_up_shrink || (ROLE == Role::gate_up && ADAPTER_COLUMNS == 0);
// The launch bound caps a thread's registers. A wider router needs more, and so do the narrowest groups with zero
// points. With no bound, ptxas may spill.
constexpr int THREADS_PER_SM = COLUMNS > 512 ? 512 : COLUMNS > 256 || (HAS_ZEROS && GROUP_SIZE == 32) ? 896 : 1024;

INLINE float not_a_number() { return __int_as_float(0x7FC00000); }

// Return what is added to row `index` of the product: the bias, or NaN if a route has an invalid id.
INLINE float constant_term(const Arguments& a, const Job& job, const Shared& shared, int index) {
  float total = 0;
#pragma unroll
  for (int vector = 0; vector < VECTORS; ++vector) {
    const int slot = shared.slots[vector];
    const float bias = HAS_BIAS && is_local(slot) ? float(a.bias[job.row(slot, index)]) : 0;
    if (HAS_BIAS && is_local(slot)) total += ROLE == Role::down ? bias * shared.route_weights[vector] : bias;
    if (!is_local(slot) && slot != -1) total = not_a_number();
  }
  return total;
}

// The first ROWS threads run this, each with its own row.
INLINE void store(const Arguments& a, const Job& job, float sum) {
  const int index = threadIdx.x;
  if constexpr (SHRINKS) {
    static_cast<float*>(a.out)[job.route * SIZE_N + job.n_start + index] = sum;
  } else {
    const float other = __shfl_xor_sync(0xFFFF, sum, INTERLEAVED ? 1 : 8);
    Value* out = static_cast<Value*>(a.out) + job.route / VECTORS * SIZE_N + job.n_start;
    const uint16_t rounded = round_pair<Value>(PARTS == 2 ? activate(sum, other) : activate(sum), 0);
    if (PARTS == 1 || (INTERLEAVED ? index % 2 == 0 : index < 8))
      out[INTERLEAVED ? index / 2 : index] = Value::bitcast(rounded);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, THREADS_PER_SM / THREADS)
    decode_gemv(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(128) uint8_t memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Job job;
  const int warp = uniform(threadIdx.x / 32), row = threadIdx.x % ROWS;
  const Inputs inputs(a, job, shared);
  const Multiplier multiplier(a, job, shared, warp);

  if (IS_FIRST) wait_for_previous_kernel();
  if (ROLE != Role::down) start_next_kernel();
  if (READS_TOKENS) inputs.start_loading();
  const bool is_owned = SHRINKS && __ldcg(a.owners + job.n_start + row) == __ldcg(a.adapters + job.token);
  constexpr bool IS_RARELY_OWNED = SHRINKS && SIZE_N > 128;  // otherwise routing need not wait for that load
  if (warp == 0 && (!IS_RARELY_OWNED || __any_sync(~0u, is_owned))) find_routes(a, job, shared);
  const bool is_needed = SHRINKS ? __syncthreads_or(is_owned) : (__syncthreads(), true);
  if (ROLE != Role::down && !(is_needed && is_local(shared.slots[0]))) {
    wait_for_copies<0>();
    wait_for_previous_kernel();  // or a later launch could finish before an earlier one
    if (SHRINKS && threadIdx.x < ROWS) store(a, job, 0);
    return;
  }

  multiplier.start_loading();
  if (threadIdx.x < 2 * VECTORS) {
    const int vector = threadIdx.x / 2, run = threadIdx.x % 2, slot = shared.slots[vector];
    const float global_scale = HAS_GLOBAL_SCALES && is_local(slot) ? a.global_scales[slot * PARTS + run % PARTS] : 1;
    shared.factors[vector][run] = shared.route_weights[vector] * global_scale;
  }
  const LoraExpand lora(a, job, shared);
  float total = threadIdx.x < ROWS ? constant_term(a, job, shared, row) : 0, addend = 0, update = 0;
  const float lora_scale = SHRINKS ? a.lora_scales[job.n_start + row] : 1;

  if constexpr (READS_TOKENS) {
    wait_for_copies<NUM_STAGES + 1>();
  } else {
    wait_for_previous_kernel();
    if (!SHRINKS && a.addend && threadIdx.x < ROWS)
      addend = load_float(a.addend, a.addend_type, job.token * SIZE_N + job.n_start + row);
    inputs.load();
    if (ADAPTER_COLUMNS > 0) update = lora.update();
  }
  inputs.convert();
  wait_for_copies<NUM_STAGES>();
  __syncthreads();
  float2 sums = multiplier.run();

  if constexpr (READS_TOKENS && !IS_FIRST) {
    wait_for_previous_kernel();
    update = lora.update();
  }
  if constexpr (ADAPTER_COLUMNS > 0) {
    sums.x += __shfl_sync(~0u, update, lane() / 4);
    sums.y += __shfl_sync(~0u, update, lane() / 4 + 8);
  }
  if (lane() % 4 < 2) shared.sums[warp][lane() % 4 * 8 + lane() / 4] = lane() % 4 ? sums.y : sums.x;
  // An unknown adapter id gives NaN, so that it is not mistaken for -1.
  if (!__syncthreads_or(ROLE == Role::down || lora.knows_adapter())) total = not_a_number();
  if (threadIdx.x < ROWS) {
#pragma unroll
    for (int other = 0; other < WARPS; ++other) total += shared.sums[other][row];
    store(a, job, !SHRINKS ? total + addend : is_owned ? total * lora_scale : 0);
  }
}
