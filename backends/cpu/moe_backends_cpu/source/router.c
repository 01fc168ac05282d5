// The router: its logits, and the top-k as `reference.route` defines it.
#include "projection.h"

typedef struct {
  const Router* router;
  const Call* call;
} Routing;

// Write the scores of `count` logits.
static void score(int64_t scoring, const float* logits, int64_t count, float* scores) {
  float best = -INFINITY, sum = 0;
  for (int64_t i = 0; i < count; ++i) best = at_least(best, logits[i]);
  for (int64_t i = 0; i < count; ++i) {
    const float logit = logits[i];
    if (scoring == SOFTMAX) sum += scores[i] = expf(logit - best);
    if (scoring == SIGMOID) scores[i] = 1 / (1 + expf(-logit));
    if (scoring == SQRT_SOFTPLUS) scores[i] = sqrtf(logit > 20 ? logit : log1pf(expf(logit)));
  }
  for (int64_t i = 0; i < count && scoring == SOFTMAX; ++i) scores[i] /= sum;
}

// Write the indices of the `top` largest values, best first, with ties going to the lowest. Only those are considered
// whose group of `group_size` is eligible, if `is_eligible` is given.
static void choose(const float* values, int64_t count, const bool* is_eligible, int64_t group_size, int64_t top,
                   int64_t* chosen) {
  for (int64_t first = 0, group = 0, found = 0; first < count; first += group_size, ++group) {
    for (int64_t index = first; index < first + group_size && (!is_eligible || is_eligible[group]); ++index) {
      if (found == top && !(values[index] > values[chosen[top - 1]])) continue;
      int64_t place = found < top ? found++ : top - 1;
      for (; place > 0 && values[index] > values[chosen[place - 1]]; --place) chosen[place] = chosen[place - 1];
      chosen[place] = index;
    }
  }
}

static void choose_in_groups(const Router* router, const float* ranking, int64_t* ids) {
  const int64_t groups = router->num_groups, size = router->columns / groups, counted = router->group_top2 ? 2 : 1;
  float group_ranking[groups];
  int64_t best[max(router->top_groups, 2)];
  bool is_eligible[groups];
  for (int64_t group = 0; group < groups; ++group) {
    const float* own = ranking + group * size;
    choose(own, size, NULL, size, counted, best);
    group_ranking[group] = own[best[0]] + (counted == 2 ? own[best[1]] : 0);
    is_eligible[group] = false;
  }
  choose(group_ranking, groups, NULL, groups, router->top_groups, best);
  for (int64_t i = 0; i < router->top_groups; ++i) is_eligible[best[i]] = true;
  choose(ranking, router->columns, is_eligible, size, router->top_k, ids);
}

// A row is invalid if it has a NaN, a +inf, or nothing but -inf.
static bool is_valid(const float* logits, int64_t columns) {
  int invalid = 0, finite = 0;
  for (int64_t i = 0; i < columns; ++i) invalid |= !(logits[i] < INFINITY), finite |= logits[i] > -INFINITY;
  return finite && !invalid;
}

static void route_token(const void* context, int64_t token, int worker) {
  const Router* router = ((const Routing*)context)->router;
  const Call* call = ((const Routing*)context)->call;
  const int64_t columns = router->columns, top_k = router->top_k;
  int64_t* ids = (int64_t*)call->ids.data + token * top_k;
  float logits[columns], scores[columns], ranking[columns], *weights = call->weights + token * top_k, sum = 0;
  read_floats(call->logits.type, address_in(call->logits, token * columns), columns, logits);
  const bool has_weights = is_valid(logits, columns);
  if (!has_weights) memset(logits, 0, sizeof logits);

  if (!router->score_after_top_k) score(router->scoring, logits, columns, scores);
  memcpy(ranking, router->chooses_on_logits ? logits : scores, sizeof ranking);
  for (int64_t i = 0; i < columns && call->selection_bias; ++i) ranking[i] += call->selection_bias[i];
  if (router->force_balanced) {
    for (int64_t k = 0; k < top_k; ++k) ids[k] = (token * top_k + k) % router->logical_experts;
  } else if (router->num_groups > 1) {
    choose_in_groups(router, ranking, ids);
  } else {
    choose(ranking, columns, NULL, columns, top_k, ids);
  }

  for (int64_t k = 0; k < top_k; ++k) weights[k] = (router->score_after_top_k ? logits : scores)[ids[k]];
  if (router->score_after_top_k) score(router->scoring, weights, top_k, weights);
  for (int64_t k = 0; k < top_k; ++k) sum += weights[k];
  for (int64_t k = 0; k < top_k; ++k) {
    weights[k] = (router->renormalize ? weights[k] / (sum + 1e-20f) : weights[k]) * (float)router->scale;
    if (!has_weights) weights[k] = NAN;
  }
}

// Write the int64 `ids` and the `weights` for `logits`.
int64_t run_router(const Router* router, const Call* call, const Resources* resources) {
  const int64_t cost = 8;  // of one logit, in values
  run_tasks(resources, call->tokens, cost * call->tokens * router->columns, route_token, &(Routing){router, call});
  return 0;
}

typedef struct {
  Array x;
  int64_t first, depth;
} Tokens;

static float read_token(const void* context, int row, float* values) {
  const Tokens* tokens = context;
  read_floats(tokens->x.type, address_in(tokens->x, (tokens->first + row) * tokens->depth), tokens->depth, values);
  return 1;
}

// Write float32 `y`, the product of `x` with one dense matrix. No operand is rounded.
int64_t run_linear(const Matrix* matrix, const Call* call, const Resources* resources) {
  Arena arena = {resources};
  const int max_rows = wave_rows(resources, call->tokens);
  const Projector projector = new_projector(&arena, including((Extent){0}, matrix), max_rows, call->x.type);
  Block* blocks = take(&arena, ceil_div(call->tokens, BLOCK_ROWS) * sizeof(Block));
  if (!fits(&arena)) return arena.used;

  Tokens tokens = {call->x, 0, matrix->depth};
  for (int64_t done = 0, count = split_into_blocks(0, call->tokens, blocks); done < count;) {
    const Wave wave = next_wave(blocks + done, count - done, max_rows);
    project(&projector, matrix, wave, read_token, &tokens, (float*)call->y.data + tokens.first * matrix->width, false);
    done += wave.count, tokens.first += wave.rows;
  }
  return 0;
}
