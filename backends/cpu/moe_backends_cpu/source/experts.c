// The routed experts of one call: sort the routes, send them through both projections in waves, and sum them.
//
// A token's terms are added in the order of their slots, whichever waves they are in. So neither the number of threads
// nor the size of a wave changes a bit of the output.
#include "activation.h"
#include "projection.h"

enum { COMBINE_COLUMNS = 256 };

typedef struct {
  const Experts* experts;
  Call call;
  int64_t hidden_size;
  Projector projector;
  float *projected, *outputs, *shrunk;  // a row for each route of the wave
  float* totals;                        // [tokens, hidden size]
  bool* is_invalid;                     // for each token
  Wave wave;
  const int64_t* routes;  // those of the wave, each as token * top_k + pick
  const Linear* linear;   // the projection that is running
  int64_t token_ranges;
} Layer;

static int64_t token_of(const Layer* layer, int row) { return layer->routes[row] / layer->experts->top_k; }
static int64_t columns_of(const Matrix* matrix) { return matrix->parts * matrix->width; }

// Return a route's local id. If the call has logical ids, count the route too.
static int64_t local_id(const Call* call, int64_t route) {
  const int64_t id = call->ids.type == INT64 ? ((int64_t*)call->ids.data)[route] : ((int32_t*)call->ids.data)[route];
  if (!call->expert_map || id == SKIP) return id;
  if (id < 0 || id >= call->columns) return STRAY;
  if (!isnan(call->weights[route])) __atomic_fetch_add(&call->load[id], 1, __ATOMIC_RELAXED);
  return call->expert_map[id];
}

static float read_token(const void* context, int row, float* values) {
  const Layer* layer = context;
  const Array x = layer->call.x;
  read_floats(x.type, address_in(x, token_of(layer, row) * layer->hidden_size), layer->hidden_size, values);
  return layer->experts->weight_on_input ? layer->call.weights[layer->routes[row]] : 1;
}

static float read_activation(const void* context, int row, float* values) {
  const Layer* layer = context;
  const Matrix* gate_up = &layer->experts->gate_up.base;
  activate(&layer->experts->activation, layer->projected + row * columns_of(gate_up), gate_up->width, values);
  return 1;
}

// Keep the columns of A's product that the token's adapter owns. An id that owns none of gate_up's gives NaN.
static float read_shrunk(const void* context, int row, float* values) {
  const Layer* layer = context;
  const Linear* linear = layer->linear;
  const int64_t columns = linear->lora_a.width;
  const int32_t adapter = layer->call.adapters[token_of(layer, row)];
  bool is_known = adapter == -1 || linear == &layer->experts->down;
  for (int64_t i = 0; i < columns; ++i) {
    values[i] = linear->owners[i] == adapter ? layer->shrunk[row * columns + i] * linear->lora_scales[i] : 0;
    is_known |= linear->owners[i] == adapter;
  }
  return is_known ? 1 : NAN;
}

static void apply(Layer* layer, const Linear* linear, Source source, float* out) {
  layer->linear = linear;
  project(&layer->projector, &linear->base, layer->wave, source, layer, out, false);
  if (!linear->owners) return;
  project(&layer->projector, &linear->lora_a, layer->wave, source, layer, layer->shrunk, false);
  project(&layer->projector, &linear->lora_b, layer->wave, read_shrunk, layer, out, true);
}

// Add the wave's outputs to the totals of one range of tokens, or if there are few, of one range of columns.
static void combine(const void* context, int64_t index, int worker) {
  const Layer* layer = context;
  const int64_t ranges = layer->token_ranges, range = index % ranges, size = layer->hidden_size;
  const int64_t tokens = layer->call.tokens, top_k = layer->experts->top_k;
  const int64_t low = tokens * range / ranges * top_k, high = tokens * (range + 1) / ranges * top_k;
  const int64_t first = ranges > 1 ? 0 : index * COMBINE_COLUMNS;
  const int64_t end = ranges > 1 ? size : min(first + COMBINE_COLUMNS, size);
  for (int row = 0; row < layer->wave.rows; ++row) {
    const int64_t route = layer->routes[row];
    if (route < low || route >= high) continue;
    const float weight = layer->experts->weight_on_input ? 1 : layer->call.weights[route];
    const float* restrict output = layer->outputs + row * size;
    float* restrict total = layer->totals + route / top_k * size;
    for (int64_t i = first; i < end; ++i) total[i] += weight * output[i];
  }
}

static void start_token(const void* context, int64_t token, int worker) {
  const Layer* layer = context;
  const int64_t size = layer->hidden_size;
  const Array addend = layer->call.addend;
  float* total = layer->totals + token * size;
  if (addend.data) {
    read_floats(addend.type, address_in(addend, token * size), size, total);
  } else {
    memset(total, 0, size * sizeof(float));
  }
  for (int64_t i = 0; i < size && layer->is_invalid[token]; ++i) total[i] = NAN;
}

static void finish_token(const void* context, int64_t token, int worker) {
  const Layer* layer = context;
  const int64_t size = layer->hidden_size;
  write_floats(layer->call.y.type, layer->totals + token * size, size, address_in(layer->call.y, token * size));
}

static void save_row(const void* context, int64_t row, int worker) {
  const Layer* layer = context;
  const int64_t columns = columns_of(&layer->experts->gate_up.base);
  const Array saved = {layer->call.saved, layer->call.x.type};
  write_floats(saved.type, layer->projected + row * columns, columns, address_in(saved, row * columns));
}

static void skip_saved_rows(Layer* layer, int64_t rows) {
  const Array saved = {layer->call.saved, layer->call.x.type};
  if (saved.data) layer->call.saved = address_in(saved, rows * columns_of(&layer->experts->gate_up.base));
}

// Sort the routes to local slots by slot, keeping their order, and divide them into blocks. Return the number of
// blocks. `keys` and `starts` are scratch memory.
static int64_t sort_routes(Layer* layer, int32_t* keys, int64_t* starts, int64_t* sorted, Block* blocks) {
  const int64_t slots = layer->experts->slots, top_k = layer->experts->top_k, routes = layer->call.tokens * top_k;
  int64_t count = 0;
  memset(starts, 0, (slots + 1) * sizeof *starts);
  memset(layer->is_invalid, 0, layer->call.tokens);
  for (int64_t route = 0; route < routes; ++route) {
    const int64_t id = local_id(&layer->call, route);
    keys[route] = id >= 0 && id < slots ? id : SKIP;
    if (keys[route] != SKIP) ++starts[id + 1];
    if (keys[route] != id) layer->is_invalid[route / top_k] = true;
    if (id < 0) skip_saved_rows(layer, 1);  // the portable backward expects the order of a stable sort by id
  }
  for (int64_t slot = 0; slot < slots; ++slot) {
    if (starts[slot + 1]) count += split_into_blocks(slot, starts[slot + 1], blocks + count);
    starts[slot + 1] += starts[slot];
  }
  for (int64_t route = 0; route < routes; ++route) {
    if (keys[route] != SKIP) sorted[starts[keys[route]]++] = route;
  }
  return count;
}

static void run_wave(Layer* layer, const Resources* resources) {
  const Experts* experts = layer->experts;
  const int64_t rows = layer->wave.rows, size = layer->hidden_size;
  apply(layer, &experts->gate_up, read_token, layer->projected);
  if (layer->call.saved) run_tasks(resources, rows, rows * columns_of(&experts->gate_up.base), save_row, layer);
  skip_saved_rows(layer, rows);
  apply(layer, &experts->down, read_activation, layer->outputs);
  const int64_t tasks = layer->token_ranges > 1 ? layer->token_ranges : ceil_div(size, COMBINE_COLUMNS);
  run_tasks(resources, tasks, rows * size, combine, layer);
}

static Extent extent_of(const Experts* experts) {
  const Linear* const linears[] = {&experts->gate_up, &experts->down};
  Extent extent = {0};
  for (int i = 0; i < 2; ++i)
    extent = including(including(including(extent, &linears[i]->base), &linears[i]->lora_a), &linears[i]->lora_b);
  return extent;
}

int64_t run_experts(const Experts* experts, const Call* call, const Resources* resources) {
  const int64_t tokens = call->tokens, routes = tokens * experts->top_k, size = experts->down.base.width;
  const int64_t rows = wave_rows(resources, routes);
  const int64_t ranks = max(experts->gate_up.lora_a.width, experts->down.lora_a.width);
  Arena arena = {resources};
  Layer layer = {experts, *call, size, new_projector(&arena, extent_of(experts), rows, call->x.type)};
  layer.projected = take(&arena, rows * columns_of(&experts->gate_up.base) * sizeof(float));
  layer.outputs = take(&arena, rows * size * sizeof(float));
  layer.shrunk = take(&arena, rows * ranks * sizeof(float));
  layer.totals = take(&arena, tokens * size * sizeof(float));
  layer.is_invalid = take(&arena, tokens);
  layer.token_ranges = tokens < 8 ? 1 : min(tokens, 2 * resources->threads);
  if (call->router) {
    layer.call.ids = (Array){take(&arena, routes * sizeof(int64_t)), INT64};
    layer.call.weights = take(&arena, routes * sizeof(float));
  }
  int32_t* keys = take(&arena, routes * sizeof *keys);
  int64_t* starts = take(&arena, (experts->slots + 1) * sizeof *starts);
  int64_t* sorted = take(&arena, routes * sizeof *sorted);
  Block* blocks = take(&arena, (experts->slots + routes / BLOCK_ROWS) * sizeof *blocks);
  if (!fits(&arena)) return arena.used;

  if (call->router) run_router(call->router, &layer.call, resources);
  const int64_t count = sort_routes(&layer, keys, starts, sorted, blocks);
  run_tasks(resources, tokens, tokens * size, start_token, &layer);
  layer.routes = sorted;
  for (int64_t done = 0; done < count; done += layer.wave.count, layer.routes += layer.wave.rows) {
    layer.wave = next_wave(blocks + done, count - done, rows);
    run_wave(&layer, resources);
  }
  run_tasks(resources, tokens, tokens * size, finish_token, &layer);
  return 0;
}
