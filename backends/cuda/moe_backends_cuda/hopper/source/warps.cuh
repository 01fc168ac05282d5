// What all kernels use: barriers, TMA descriptors, asynchronous copies and a thread's place in its warp.
#pragma once

#include <cute/util/type_traits.hpp>
#undef CUTE_STL_NAMESPACE_IS_CUDA_STD  // or CuTe declares a std::tuple_size that CCCL 3.3 contradicts

#include <cutlass/arch/barrier.h>
#include <cutlass/numeric_types.h>

// A real call would put the accumulators on the stack, and serialize the wgmmas.
#define INLINE __forceinline__

constexpr int LINE = 128;  // the bytes in one swizzled line of shared memory

constexpr int ceil_div(int total, int step) { return (total + step - 1) / step; }

using Barrier = cutlass::arch::ClusterTransactionBarrier;

struct alignas(64) TensorMap {
  uint8_t opaque[128];
};

// A position in a ring of stages.
template <int STAGES>
struct RingPosition {
  int stage = 0;
  uint32_t phase = 0;

  void advance(int steps = 1) {
    if ((stage += steps) >= STAGES) {
      stage -= STAGES;
      phase ^= 1;
    }
  }
};

INLINE int lane() { return threadIdx.x % 32; }

// The shuffle tells the compiler that a whole warp has the same value.
INLINE int uniform(int value) { return __shfl_sync(~0u, value, 0); }

INLINE uint32_t shared_address(const void* pointer) { return uint32_t(__cvta_generic_to_shared(pointer)); }

// Wait for the previous kernel (PDL). CUTLASS's wrapper for this is empty unless particular macros are defined.
INLINE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Let the next kernel start, once every thread block has called this. That kernel must still wait before it touches
// anything that this one does.
INLINE void start_next_kernel() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

// One lane arrives for its warp. compute-sanitizer's racecheck does not see that __syncwarp orders the other lanes'
// reads before that arrival, so its test compiles with 32.
#ifndef ARRIVING_LANES
#define ARRIVING_LANES 1
#endif

// Arrive for the whole warp, if `condition` holds. It has no branch, which would serialize the wgmmas around it.
INLINE void arrive_as_warp(Barrier& barrier, bool condition) {
  __syncwarp();
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
                   shared_address(&barrier)),
               "r"(int(condition && (ARRIVING_LANES == 32 || lane() == 0)))
               : "memory");
}

// Copy 16 bytes, or write zeros if they do not exist.
INLINE void copy_chunk(uint32_t to, const void* from, bool exists) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(exists ? 16 : 0));
}

template <class Value>
INLINE uint32_t round_pair(float low, float high) {
  uint32_t pair;
  if constexpr (cute::is_same_v<Value, cutlass::bfloat16_t>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Add [16, 16] times [16, 8] to four sums of each thread of a warp.
template <class Input>
INLINE void mma_sync(float* sums, const uint32_t (&left)[4], uint2 right) {
#define MMA(TYPE)                                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right.x), "r"(right.y))
  if constexpr (cute::is_same_v<Input, cutlass::bfloat16_t>) {
    MMA("bf16");
  } else {
    MMA("f16");
  }
#undef MMA
}
