// The operands of wgmma instructions, and issuing CuTe's on plain arrays.
#pragma once

#include "warps.cuh"

#include <cute/arch/mma.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>

namespace gmma = cute::SM90::GMMA;

template <class Op, class Total, size_t... I, class... Operands>
INLINE void issue(Total* total, bool accumulates, cute::index_sequence<I...>, Operands... operands) {
  Op::fma(operands..., total[I]..., accumulates ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
}

// Keep the compiler from moving a use of these registers past this point.
template <class Total, int N>
INLINE void fence_registers(Total (&total)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) cute::warpgroup_fence_operand(total[i]);
}

// A shared memory operand in swizzled rows of BYTES. `at` returns its wgmma descriptor.
//
// If it is MN-major, the rows run along K. More than 64 columns then take several such blocks, BLOCK_BYTES apart.
template <int BYTES, int BLOCK_BYTES = 0>
struct Matrix {
  uint32_t start;  // in units of 16 bytes

  explicit Matrix(const void* first) : start(shared_address(first) >> 4) {}

  uint64_t at(int row, int byte) const {
    constexpr uint64_t SWIZZLE = BYTES == 128 ? 1 : 2, EIGHT_ROWS = 8 * BYTES >> 4;
    return SWIZZLE << 62 | EIGHT_ROWS << 32 | uint64_t(start + (BLOCK_BYTES >> 4 << 16) + ((row * BYTES + byte) >> 4));
  }
};
