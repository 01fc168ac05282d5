// The library's entry points and their arguments. `interface.py` mirrors this file.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

enum { NONE, F32, BF16, F16, INT8, E4M3, INT4, E2M1, E8M0, INT32, INT64 };
enum { SILU, GELU, GELU_TANH, RELU2, SWIGLU_CLAMP_INPUT, SWIGLU_CLAMP_OUTPUT, SWIGLU_OAI, SITU };
enum { SOFTMAX, SIGMOID, SQRT_SOFTPLUS };
enum { SKIP = -1, STRAY = -2 };

// Contiguous values of one type. `data` is null if the tensor is absent.
typedef struct {
  void* data;
  int64_t type;
} Array;

// A tensor that is indexed by slot, part and row. Its strides are in bytes, and a row is contiguous.
typedef struct {
  const uint8_t* data;
  int64_t type, slot_stride, part_stride, row_stride;
} Rows;

// One weight matrix of every slot, in the canonical packing. A dense one has only `values` and `bias`.
typedef struct {
  int64_t parts, width, depth;
  Rows values, scales, zeros, globals, group_index, input_scale, bias;
  int64_t group_size, group_rows;
  int64_t input_type, input_group_size, input_scale_type;  // how activations are quantized, if `input_type` is set
} Matrix;

// A projection and its LoRA adapters, which are absent if `owners` is null.
typedef struct {
  Matrix base, lora_a, lora_b;
  const int32_t* owners;
  const float* lora_scales;
} Linear;

typedef struct {
  int64_t kind;
  double limit, alpha;
} Activation;

typedef struct {
  int64_t slots, top_k, weight_on_input;
  Activation activation;
  Linear gate_up, down;
} Experts;

typedef struct {
  int64_t columns, logical_experts, top_k, scoring, num_groups, top_groups;
  int64_t group_top2, chooses_on_logits, score_after_top_k, renormalize, force_balanced;
  double scale;
} Router;

// The tensors of one call. With a `router`, `ids` and `weights` are outputs, and `run_experts` keeps them to itself.
// With an `expert_map`, which has an entry for each of `columns` logical ids, the ids are logical and add to `load`.
typedef struct {
  int64_t tokens;
  Array x, y, addend, ids;
  float* weights;
  const int32_t* adapters;
  void* saved;  // receives the pre-activation, in the type of x
  const Router* router;
  Array logits;
  const float* selection_bias;
  const int32_t* expert_map;
  int64_t* load;
  int64_t columns;
} Call;

typedef void (*Range)(int64_t begin, int64_t end, void* context);

// What the caller lends: `torch_parallel_for`, and scratch memory that starts on a cache line.
typedef struct {
  int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain, Range range, void* context);
  int64_t threads;
  uint8_t* workspace;
  int64_t workspace_bytes;
} Resources;

// Each returns 0 when it is done. If the workspace is too small, it does nothing and returns the bytes that it needs.
EXPORT int64_t run_experts(const Experts* experts, const Call* call, const Resources* resources);
EXPORT int64_t run_linear(const Matrix* matrix, const Call* call, const Resources* resources);
EXPORT int64_t run_router(const Router* router, const Call* call, const Resources* resources);

enum { CANCELLED = 1, OUT_OF_MEMORY };

// A call of `run_experts` that another library makes, from a thread that torch does not know.
typedef struct {
  const Experts* experts;
  Call call;
  int64_t threads, is_cancelled;
  _Atomic int64_t error;
} Job;

// If it fails, it sets `error` and fills the output with NaN.
EXPORT void run_job(Job* job);

// Once this has returned, the job reads no weights.
EXPORT void cancel_job(Job* job);
