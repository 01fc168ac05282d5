// Top-k routing of one token in one warp. This must match `kernels/routing.py`.
//
// Each launch of a call routes by itself, so they must agree even on a near tie. The arithmetic therefore uses
// intrinsics that the compiler may not fuse.
#pragma once

#include "gemv_layout.cuh"

class Router {
  static constexpr int HELD = COLUMNS ? ceil_div(COLUMNS, 32) : 1;  // the columns of each lane
  static constexpr int EXCLUDED = -0x7FFFFFFF;                      // a key below that of -inf
  static constexpr int SLOT_BITS = 20;

  const Arguments& a;
  const int token;
  int keys[HELD];
  int tags[HELD];  // a column, which breaks ties, and below it its slot
  float row_max, row_sum;
  bool is_bad;

  static float infinity() { return __int_as_float(0x7F800000); }
  static int column(int index) { return index * 32 + lane(); }
  static bool is_real(int index) { return index * 32 + 32 <= COLUMNS || column(index) < COLUMNS; }

  static int key(float value) {
    const int bits = __float_as_int(value);
    return max(bits < 0 ? -(bits & 0x7FFFFFFF) : bits, EXCLUDED + 1);
  }

  static float value(int key) { return __int_as_float(key < 0 ? -key | 0x80000000 : key); }

  static float warp_sum(float term) {
#pragma unroll
    for (int distance = 16; distance; distance /= 2) term = __fadd_rn(term, __shfl_xor_sync(~0u, term, distance));
    return term;
  }

  // `sum` is that of a softmax whose largest logit is `largest`.
  static float score(float logit, float largest, float sum) {
    if (SCORING == Scoring::softmax) return __fdiv_rn(__expf(logit - largest), sum);
    if (SCORING == Scoring::sigmoid) return __frcp_rn(__fadd_rn(1, __expf(-logit)));
    return __fsqrt_rn(__fadd_rn(fmaxf(logit, 0), log1pf(__expf(-fabsf(logit)))));
  }

  template <Type TYPE>
  void load_row(float (&row)[HELD]) const {
#pragma unroll
    for (int i = 0; i < HELD; ++i)
      row[i] = is_real(i) ? load_float(a.logits, TYPE, token * COLUMNS + column(i)) : -infinity();
  }

  float group_score(int group) const {
    constexpr int SIZE = COLUMNS / ROUTER_GROUPS;
    int first = key(-infinity()), second = first;
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      if (i * 32 + 32 > group * SIZE && i * 32 < group * SIZE + SIZE && uint32_t(column(i) - group * SIZE) < SIZE) {
        second = max(second, min(first, keys[i]));
        first = max(first, keys[i]);
      }
    }
    const int best = __reduce_max_sync(~0u, first);
    if (!SUMS_TOP_TWO) return value(best);
    const bool has_best = lane() == __ffs(__ballot_sync(~0u, first == best)) - 1;
    return __fadd_rn(value(best), value(__reduce_max_sync(~0u, has_best ? second : first)));
  }

  void keep_top_groups() {
    int group_keys[ROUTER_GROUPS], own = EXCLUDED, rank = 0;  // a lane ranks the group with its own index
#pragma unroll
    for (int group = 0; group < ROUTER_GROUPS; ++group) {
      group_keys[group] = key(group_score(group));
      own = group == lane() ? group_keys[group] : own;
    }
#pragma unroll
    for (int group = 0; group < ROUTER_GROUPS; ++group)
      rank += group_keys[group] > own || (group_keys[group] == own && group < lane());
    const uint32_t kept = __ballot_sync(~0u, rank < TOP_GROUPS);
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      if (is_real(i) && !(kept >> column(i) * ROUTER_GROUPS / max(COLUMNS, 1) & 1)) keys[i] = EXCLUDED;
    }
  }

 public:
  // A row is bad if it contains NaN or its max is infinite. It is then read as zeros.
  INLINE Router(const Arguments& a, int token) : a(a), token(token) {
    float row[HELD], bias[HELD];
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      tags[i] = is_real(i) ? __ldcg(a.slots + column(i)) : 0;
      bias[i] = a.selection_bias && is_real(i) ? __ldcg(a.selection_bias + column(i)) : 0;
    }
    a.logits_type == Type::float32    ? load_row<Type::float32>(row)
    : a.logits_type == Type::bfloat16 ? load_row<Type::bfloat16>(row)
                                      : load_row<Type::float16>(row);
    float largest = -infinity(), sum = 0;
#pragma unroll
    for (int i = 0; i < HELD; ++i) largest = fmaxf(largest, row[i] == row[i] ? row[i] : infinity());
    row_max = value(__reduce_max_sync(~0u, key(largest)));
    is_bad = fabsf(row_max) == infinity();
    row_max = is_bad ? 0 : row_max;
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      row[i] = is_bad && is_real(i) ? 0 : row[i];
      sum = __fadd_rn(sum, __expf(row[i] - row_max));
    }
    constexpr bool NEEDS_SUM = !CHOOSES_ON_LOGITS || ROLE == Role::down || WEIGHT_ON_INPUT;
    row_sum = SCORING == Scoring::softmax && NEEDS_SUM ? warp_sum(sum) : 1;
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      const float selection = CHOOSES_ON_LOGITS ? row[i] : score(row[i], row_max, row_sum);
      keys[i] = is_real(i) ? key(__fadd_rn(selection, bias[i])) : EXCLUDED;
      tags[i] = (column(i) << SLOT_BITS) + tags[i] + 1;
    }
    if constexpr (ROUTER_GROUPS > 1) keep_top_groups();
  }

  // Make the first `count` picks. Lane n gets the tag of pick n.
  INLINE int pick(int count) {
    int own = 0;
#pragma unroll 1
    for (int n = 0; n < count; ++n) {
      int highest = EXCLUDED, lowest = 0x7FFFFFFF;
#pragma unroll
      for (int i = 0; i < HELD; ++i) highest = max(highest, keys[i]);
      highest = __reduce_max_sync(~0u, highest);
#pragma unroll
      for (int i = HELD - 1; i >= 0; --i) lowest = keys[i] == highest ? tags[i] : lowest;
      lowest = __reduce_min_sync(~0u, lowest);
#pragma unroll
      for (int i = 0; i < HELD; ++i) keys[i] = tags[i] == lowest ? EXCLUDED : keys[i];
      own = lane() == n ? lowest : own;
    }
    return own;
  }

  static int slot(int tag) { return (tag & (1 << SLOT_BITS) - 1) - 1; }

  // Return the weight of each lane's route, given the tags of all TOP_K picks.
  INLINE float weight(int tag) const {
    float logit = load_float(a.logits, a.logits_type, token * COLUMNS + (tag >> SLOT_BITS));
    logit = lane() >= TOP_K ? -infinity() : is_bad ? 0 : logit;
    const float largest = SCORES_AFTER_TOP_K ? value(__reduce_max_sync(~0u, key(logit))) : row_max;
    float weight = score(logit, largest, SCORES_AFTER_TOP_K ? warp_sum(__expf(logit - largest)) : row_sum);
    if (RENORMALIZES) weight /= warp_sum(weight) + 1e-20f;
    return is_bad ? __int_as_float(0x7FC00000) : weight * ROUTED_SCALE;
  }

  INLINE void record_load(int tag) const {
    if (lane() < TOP_K && !is_bad) atomicAdd(a.load + (tag >> SLOT_BITS), 1);
  }
};

// Find the slots of a block's routes, and their weights if it needs them. One warp runs this.
INLINE void find_routes(const Arguments& a, const Job& job, Shared& shared) {
  constexpr bool NEEDS_WEIGHTS = ROLE == (WEIGHT_ON_INPUT ? Role::gate_up : Role::down);
  const int first = job.route % TOP_K, vector = lane() - first;
  const bool is_own = vector >= 0 && vector < VECTORS;
  int slot = -1;
  float weight = 1;
  if constexpr (COLUMNS > 0) {
    Router router(a, job.token);
    const int tag = router.pick(NEEDS_WEIGHTS ? TOP_K : first + VECTORS);
    slot = Router::slot(tag);
    if (NEEDS_WEIGHTS) weight = router.weight(tag);
    if (ROLE == Role::down && job.n_start == 0) router.record_load(tag);
  } else if (is_own) {
    const int route = job.route + vector;
    const int64_t id = a.ids_are_64_bits ? __ldcg(static_cast<const long long*>(a.ids) + route)
                                         : __ldcg(static_cast<const int*>(a.ids) + route);
    slot = id < -1 || id >= EXPERTS ? -2 : int(id);
    if (NEEDS_WEIGHTS) weight = __ldcg(a.route_weights + route);
  }
  if (is_own) shared.slots[vector] = slot, shared.route_weights[vector] = weight, shared.amax[vector] = 0;
}
