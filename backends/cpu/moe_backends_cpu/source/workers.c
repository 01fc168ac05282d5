#include "workers.h"

#include <stdatomic.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, size)
#endif

// Waking the other threads costs about as much as touching this many values.
enum { MIN_PARALLEL_VALUES = 1 << 14 };

void* take(Arena* arena, int64_t bytes) {
  const int64_t start = arena->used;
  arena->used += round_up(bytes, CACHE_LINE) + CACHE_LINE;
  if (!fits(arena)) return NULL;
  uint8_t* piece = arena->resources->workspace + start;
  ASAN_POISON_MEMORY_REGION(piece + bytes, arena->used - start - bytes);  // so that it sees an overrun of one piece
  return piece;
}

bool fits(const Arena* arena) { return arena->used <= arena->resources->workspace_bytes; }

// The tasks that are left of one worker's share.
typedef struct {
  _Alignas(CACHE_LINE) _Atomic int64_t next;
  int64_t end;
} Share;

typedef struct {
  Task task;
  const void* context;
  Share* shares;
  int64_t workers;
} Team;

// A worker first runs its own share. Those tasks are adjacent, so what one prefetches, the next one reads. It then
// helps with the others' shares, so that a slow or busy core holds nobody up.
static void work(int64_t worker, int64_t end, void* context) {
  const Team* team = context;
  for (int64_t offset = 0; offset < team->workers; ++offset) {
    Share* share = &team->shares[(worker + offset) % team->workers];
    while (atomic_load_explicit(&share->next, memory_order_relaxed) < share->end) {
      const int64_t index = atomic_fetch_add_explicit(&share->next, 1, memory_order_relaxed);
      if (index < share->end) team->task(team->context, index, worker);
    }
  }
}

void run_tasks(const Resources* resources, int64_t count, int64_t values, Task task, const void* context) {
  const int64_t workers = values < MIN_PARALLEL_VALUES ? 1 : min(resources->threads, count);
  if (workers <= 1) {
    for (int64_t index = 0; index < count; ++index) task(context, index, 0);
    return;
  }
  Share shares[workers];
  for (int64_t worker = 0; worker < workers; ++worker) {
    atomic_init(&shares[worker].next, count * worker / workers);
    shares[worker].end = count * (worker + 1) / workers;
  }
  Team team = {task, context, shares, workers};
  if (resources->parallel_for(0, workers, 1, work, &team)) work(0, 1, &team);  // torch could not start its threads
}
