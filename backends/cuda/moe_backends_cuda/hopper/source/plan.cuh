// The types and constants for which a kernel is compiled.
#pragma once

#include "warps.cuh"

enum class Element { plain, int4, int8, e2m1, e4m3 };
enum class Activation { none, relu2, silu, swiglu_clamp_input, swiglu_clamp_output, swiglu_oai, gelu, gelu_tanh };

// For the GEMM.
enum class Mainloop { direct, blockwise, mixed_input, int4_int8 };
enum class Stored { plain, permuted, e4m3, with_preactivation, gradients };

// For the GEMV.
enum class Role { gate_up, down, gate_up_shrink, down_shrink };
enum class Scoring { softmax, sigmoid, sqrt_softplus };

#include "plan.h"  // `Plan.header` or `GemvPlan.header`
