// Sharing out tasks over the caller's threads, and dividing its workspace.
#pragma once

#include "formats.h"

enum { CACHE_LINE = 64 };

// Hands out pieces of the workspace. They must not be used unless `fits` is true after the last one is taken.
typedef struct {
  const Resources* resources;
  int64_t used;
} Arena;

void* take(Arena* arena, int64_t bytes);
bool fits(const Arena* arena);

// `worker` is below `Resources.threads`, and no two tasks that run at the same time have the same.
typedef void (*Task)(const void* context, int64_t index, int worker);

// Run `count` tasks, which together touch about `values` values. Which worker runs a task must not affect its result.
void run_tasks(const Resources* resources, int64_t count, int64_t values, Task task, const void* context);
