// The scales and zero points that are loaded with each stage.
#pragma once

#include "jobs.cuh"

// Copy `bytes` of a word, and clear the rest of it.
INLINE void copy_word(uint32_t* to, const void* from, int bytes = 4) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)), "l"(from), "r"(bytes));
}

template <int BYTES>
INLINE void copy_words(uint32_t* to, const void* from, bool exists) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;" ::"r"(shared_address(to)), "l"(from),
               "n"(BYTES), "r"(exists ? BYTES : 0));
}

// A table [experts, rows, NUM_GROUPS] of Entry, whose part of a stage starts at word FIRST. cp.async copies aligned
// words, so a row's entries may start a few bytes (the skew) into its first word.
template <class Entry, int FIRST>
struct GroupTable {
  static constexpr int ROW_BYTES = NUM_GROUPS * sizeof(Entry);
  static constexpr int STEP_BYTES = ceil_div(BLOCK_K, GROUP_SIZE) * sizeof(Entry);
  static constexpr int ALIGNMENT = (ROW_BYTES | STEP_BYTES | 4) & -(ROW_BYTES | STEP_BYTES | 4);
  static constexpr int WORDS = ceil_div(STEP_BYTES + 4 - ALIGNMENT, 4);
  static constexpr bool IS_ONE_COPY = (STEP_BYTES == 8 || STEP_BYTES == 16) && ROW_BYTES % STEP_BYTES == 0;
  static constexpr int END = FIRST + BLOCK_N * WORDS;

  static int offset(int step) { return step * BLOCK_K / GROUP_SIZE * sizeof(Entry); }

  static int skew(uint32_t row, int step) { return ALIGNMENT == 4 ? 0 : (row * ROW_BYTES + offset(step)) % 4; }

  // A thread's rows are multiples of 32 apart, so they have one skew.
  static void load(uint32_t* words, const uint8_t* table, const Job& job, int thread, int step) {
    const Channel own{0, job.n_start + thread};
    const int from = offset(step) - skew(own.row(job.expert), step);
    const uint8_t* origin = table + own.row(job.expert) * ROW_BYTES + from;
#pragma unroll
    for (int index = 0; index < BLOCK_N; index += 32 * LOADER_WARPS) {
      const Channel row_offset = Job{}.channel(index);
      const bool exists = Channel{0, own.column + row_offset.column}.exists();
      if constexpr (IS_ONE_COPY) {
        const uint8_t* entries = origin + int64_t(row_offset.row()) * ROW_BYTES;
        copy_words<STEP_BYTES>(words + FIRST + (thread + index) * WORDS, exists ? entries : table, exists);
      }
#pragma unroll
      for (int word = 0; word < WORDS * !IS_ONE_COPY; ++word) {
        const int bytes = !exists                            ? 0
                          : ROW_BYTES % 4 == 0 && WORDS == 1 ? 4
                                                             : max(0, min(4, ROW_BYTES - from - 4 * word));
        const uint8_t* entries = origin + int64_t(row_offset.row()) * ROW_BYTES + 4 * word;
        copy_word(words + FIRST + (thread + index) * WORDS + word, bytes ? entries : table, bytes);
      }
    }
  }

  static const Entry* entries(const uint32_t* words, const Job& job, int index, int step) {
    const uint8_t* own = reinterpret_cast<const uint8_t*>(words + FIRST + index * WORDS);
    return reinterpret_cast<const Entry*>(own + skew(job.channel(index).row(job.expert), step));
  }

  // Return an entry of the row that is `row_offset` after that of `entries`. The offset must be a multiple of 4.
  static Entry entry(const Entry* entries, int row_offset, int group) {
    return entries[row_offset * WORDS * 4 / sizeof(Entry) + group];
  }
};

using Scales = GroupTable<Scale, 0>;
using Zeros = GroupTable<int8_t, Scales::END>;

// Packed weights have those group tables. With 8-bit operands, one float for each activation row comes next. Block
// scales add one for each half of each consumer's weights.
constexpr bool HAS_GROUP_TABLES = ELEMENT != Element::plain, SCALES_ROWS = sizeof(Operand) == 1;
constexpr int ROW_SCALES = !HAS_GROUP_TABLES ? 0 : HAS_ZEROS ? Zeros::END : Scales::END;
constexpr int HALF_SCALES = ROW_SCALES + BLOCK_M;

static_assert(LOADER_WARPS <= 2 && SIZE_N % 32 == 0);
static_assert((SCALES_ROWS ? HALF_SCALES + 2 * CONSUMERS : ROW_SCALES) <= TABLE_WORDS);
