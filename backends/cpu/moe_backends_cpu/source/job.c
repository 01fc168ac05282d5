// Running the experts from a GPU's host callback, on threads of their own.
//
// torch's threads belong to the thread that started them, so a callback would get a second team, and OpenMP stops
// spinning once its teams outnumber the cores. Jobs run one at a time, and share these threads and one workspace.
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "workers.h"

// A helper spins for this long after its last work, which bridges the attention between two layers. Then it sleeps.
enum { SPIN_NANOSECONDS = 2000000, SPINS_PER_YIELD = 64 };

static struct {
  _Alignas(CACHE_LINE) _Atomic int64_t round;  // odd while helpers may join
  Range range;
  void* context;
  int64_t workers;
  _Alignas(CACHE_LINE) _Atomic int64_t busy;
  _Alignas(CACHE_LINE) _Atomic int64_t sleepers;
  int64_t helpers;
} pool;
static pthread_mutex_t job_lock = PTHREAD_MUTEX_INITIALIZER, sleep_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake = PTHREAD_COND_INITIALIZER;
static Resources resources;

static int64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000 + now.tv_nsec;
}

// Return true every SPINS_PER_YIELD calls, after letting other threads have the core.
static bool spin(int64_t* count) {
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
  return ++*count % SPINS_PER_YIELD == 0 && !sched_yield();
}

static int64_t next_round(int64_t seen) {
  const int64_t deadline = nanoseconds() + SPIN_NANOSECONDS;
  for (int64_t count = 0; pool.round == seen;) {
    if (!spin(&count) || nanoseconds() < deadline) continue;
    pthread_mutex_lock(&sleep_lock);
    ++pool.sleepers;
    while (pool.round == seen) pthread_cond_wait(&wake, &sleep_lock);
    --pool.sleepers;
    pthread_mutex_unlock(&sleep_lock);
  }
  return pool.round;
}

static void* help(void* number) {
  const int64_t worker = (intptr_t)number;
  for (int64_t round = 0;;) {
    if ((round = next_round(round)) % 2 == 0) continue;
    ++pool.busy;
    if (pool.round == round && worker < pool.workers) pool.range(worker, worker + 1, pool.context);
    --pool.busy;
  }
  return NULL;
}

// Any worker takes over the tasks that the others have not begun, so this waits for no helper that is late.
static int32_t run_on_pool(int64_t begin, int64_t end, int64_t grain, Range range, void* context) {
  pthread_t thread;
  while (pool.helpers + 1 < end && !pthread_create(&thread, NULL, help, (void*)(intptr_t)(pool.helpers + 1))) {
    pthread_detach(thread);
    ++pool.helpers;
  }
  pool.range = range, pool.context = context, pool.workers = end;
  ++pool.round;
  if (pool.sleepers) {
    pthread_mutex_lock(&sleep_lock);
    pthread_cond_broadcast(&wake);
    pthread_mutex_unlock(&sleep_lock);
  }
  range(0, 1, context);
  ++pool.round;
  for (int64_t count = 0; pool.busy;) spin(&count);
  return 0;
}

static int64_t run_or_fail(const Job* job) {
  if (job->is_cancelled) return CANCELLED;
  resources.parallel_for = run_on_pool, resources.threads = job->threads;
  for (int64_t needed; (needed = run_experts(job->experts, &job->call, &resources));) {
    free(resources.workspace);
    resources.workspace = aligned_alloc(CACHE_LINE, needed);
    resources.workspace_bytes = resources.workspace ? needed : 0;
    if (!resources.workspace) return OUT_OF_MEMORY;
  }
  return 0;
}

void run_job(Job* job) {
  pthread_mutex_lock(&job_lock);
  const int64_t error = run_or_fail(job);
  pthread_mutex_unlock(&job_lock);
  if (!error) return;
  job->error = error;
  const Array y = job->call.y;
  memset(y.data, 0xFF, job->call.tokens * job->experts->down.base.width * bits_of(y.type) / 8);  // NaN in any float type
}

void cancel_job(Job* job) {
  pthread_mutex_lock(&job_lock);
  job->is_cancelled = true;
  pthread_mutex_unlock(&job_lock);
}
