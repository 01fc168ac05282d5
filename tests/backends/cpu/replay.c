// Runs calls of the kernels that arrive on stdin, for a build that Python cannot load: another processor's, or one
// with sanitizers. Each region of the caller's memory is copied to an allocation of exactly its size, and sent back.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "interface.h"

typedef struct {
  uint64_t address, size;
} Region;

static int32_t run_backwards(int64_t begin, int64_t end, int64_t grain, Range range, void* context) {
  while (end-- > begin) range(end, end + 1, context);
  return 0;
}

static int64_t run(int64_t entry, const void* description, const Call* call, const Resources* resources) {
  if (entry == 0) return run_experts(description, call, resources);
  return entry == 1 ? run_linear(description, call, resources) : run_router(description, call, resources);
}

// A call is its entry point, its number of regions, and each region with its bytes. The first two are the arguments.
int main(void) {
  for (int64_t header[2]; fread(header, sizeof header, 1, stdin); fflush(stdout)) {
    const int64_t count = header[1];
    Region regions[count];
    uint8_t* copies[count];
    for (int i = 0; i < count; ++i) {
      if (!fread(&regions[i], sizeof(Region), 1, stdin)) return 1;
      if (!fread(copies[i] = malloc(regions[i].size), regions[i].size, 1, stdin)) return 1;
    }
    for (int i = 0; i < 2; ++i) {
      for (uint64_t* word = (uint64_t*)copies[i]; word < (uint64_t*)(copies[i] + regions[i].size); ++word) {
        int found = 0;
        while (found < count && *word - regions[found].address >= regions[found].size) ++found;
        if (found < count) *word += (uint64_t)copies[found] - regions[found].address;
      }
    }
    Resources resources = {run_backwards, 3};
    resources.workspace_bytes = run(header[0], copies[0], (Call*)copies[1], &resources);
    if (resources.workspace_bytes) {
      resources.workspace = aligned_alloc(64, resources.workspace_bytes);
      memset(resources.workspace, 0xFF, resources.workspace_bytes);  // NaN, so that an unwritten value shows
      if (run(header[0], copies[0], (Call*)copies[1], &resources)) return 1;
    }
    for (int i = 2; i < count; ++i) fwrite(copies[i], regions[i].size, 1, stdout);
    for (int i = 0; i < count; ++i) free(copies[i]);
    free(resources.workspace);
  }
  return 0;
}
