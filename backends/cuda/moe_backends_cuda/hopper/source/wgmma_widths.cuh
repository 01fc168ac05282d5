// The wgmma instructions for every width from 16 to 128 in steps of 16.
//
// CuTe has the widths 48, 80 and 112 only in a header that takes ten seconds to parse. Two narrower instructions in
// their place would each read the left operand.
#pragma once

#include "warps.cuh"

// `Wgmma<Input, N>::issue` multiplies [64, 32 bytes] by [N, 32 bytes], into N / 2 registers of each thread. The right
// operand is a descriptor. The left one is a descriptor or four registers.
template <class Input, int N>
struct Wgmma;

#define NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_32 NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_48 NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define NAMES_64 NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_80 NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NAMES_96 NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_112 NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define NAMES_128 NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"

#define EIGHT(C, d) C((d)[0]), C((d)[1]), C((d)[2]), C((d)[3]), C((d)[4]), C((d)[5]), C((d)[6]), C((d)[7])
#define SUMS_16(C) EIGHT(C, sums)
#define SUMS_32(C) SUMS_16(C), EIGHT(C, sums + 8)
#define SUMS_48(C) SUMS_32(C), EIGHT(C, sums + 16)
#define SUMS_64(C) SUMS_48(C), EIGHT(C, sums + 24)
#define SUMS_80(C) SUMS_64(C), EIGHT(C, sums + 32)
#define SUMS_96(C) SUMS_80(C), EIGHT(C, sums + 40)
#define SUMS_112(C) SUMS_96(C), EIGHT(C, sums + 48)
#define SUMS_128(C) SUMS_112(C), EIGHT(C, sums + 56)

// The first two inputs are always `accumulates` and `right`. A and B are their operand numbers.
#define ISSUE(N, KIND, C, A, B, LEFT, OPTIONS, ...)                                                                  \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #A ", 0; wgmma.mma_async.sync.aligned.m64n" #N KIND " {" NAMES_##N \
               "}, " LEFT ", %" #B ", p" OPTIONS "; }"                                                               \
               : SUMS_##N(C)                                                                                         \
               : "r"(int(accumulates)), "l"(right), __VA_ARGS__)

#define WGMMA_16_BIT(Input, KIND, N, A, B, C, D, E, F)                                                            \
  template <>                                                                                                     \
  struct Wgmma<Input, N> {                                                                                        \
    template <bool IS_MN_MAJOR = false>                                                                           \
    static INLINE void issue(float* sums, bool accumulates, uint64_t right, uint64_t left) {                      \
      ISSUE(N, KIND, "+f", A, B, "%" #C, ", 1, 1, %" #D ", 0", "l"(left), "n"(int(IS_MN_MAJOR)));                 \
    }                                                                                                             \
    static INLINE void issue(float* sums, bool accumulates, uint64_t right, const uint32_t (&left)[4]) {          \
      ISSUE(N, KIND, "+f", A, B, "{%" #C ", %" #D ", %" #E ", %" #F "}", ", 1, 1, 0", "r"(left[0]), "r"(left[1]), \
            "r"(left[2]), "r"(left[3]));                                                                          \
    }                                                                                                             \
  };

#define WGMMA_8_BIT(Input, KIND, Total, CONSTRAINT, OPTIONS, N, A, B, C, D, E, F)                                   \
  template <>                                                                                                       \
  struct Wgmma<Input, N> {                                                                                          \
    template <bool = false>                                                                                         \
    static INLINE void issue(Total* sums, bool accumulates, uint64_t right, uint64_t left) {                        \
      ISSUE(N, KIND, CONSTRAINT, A, B, "%" #C, OPTIONS, "l"(left));                                                 \
    }                                                                                                               \
    static INLINE void issue(Total* sums, bool accumulates, uint64_t right, const uint32_t (&left)[4]) {            \
      ISSUE(N, KIND, CONSTRAINT, A, B, "{%" #C ", %" #D ", %" #E ", %" #F "}", OPTIONS, "r"(left[0]), "r"(left[1]), \
            "r"(left[2]), "r"(left[3]));                                                                            \
    }                                                                                                               \
  };

// A to F are the numbers of the operands that follow the sums.
#define WIDTH(N, A, B, C, D, E, F)                                                                    \
  WGMMA_16_BIT(cutlass::bfloat16_t, "k16.f32.bf16.bf16", N, A, B, C, D, E, F)                         \
  WGMMA_16_BIT(cutlass::half_t, "k16.f32.f16.f16", N, A, B, C, D, E, F)                               \
  WGMMA_8_BIT(cutlass::float_e4m3_t, "k32.f32.e4m3.e4m3", float, "+f", ", 1, 1", N, A, B, C, D, E, F) \
  WGMMA_8_BIT(int8_t, "k32.s32.s8.s8", uint32_t, "+r", "", N, A, B, C, D, E, F)

WIDTH(16, 8, 9, 10, 11, 12, 13)
WIDTH(32, 16, 17, 18, 19, 20, 21)
WIDTH(48, 24, 25, 26, 27, 28, 29)
WIDTH(64, 32, 33, 34, 35, 36, 37)
WIDTH(80, 40, 41, 42, 43, 44, 45)
WIDTH(96, 48, 49, 50, 51, 52, 53)
WIDTH(112, 56, 57, 58, 59, 60, 61)
WIDTH(128, 64, 65, 66, 67, 68, 69)
