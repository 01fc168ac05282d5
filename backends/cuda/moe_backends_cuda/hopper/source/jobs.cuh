// The tiles that a block takes, one after another. Every warp works them out by itself from `Schedule.tiles`.
#pragma once

#include "layout.cuh"

// A row of a weight matrix.
struct Channel {
  int part, column;

  bool exists() const { return WIDTH % OUTPUTS == 0 || column < WIDTH; }
  int row() const { return INTERLEAVED ? column * PARTS + part : part * WIDTH + column; }
  int64_t row(int expert) const { return int64_t(expert) * (PARTS * WIDTH) + row(); }
};

struct Job {
  int expert;
  int start, rows;  // in sorted order. There are no rows after the block's last job.
  int first;        // output

  // Row `index` of the block's weights. A consumer's halves are gate and up, or else neighbours.
  Channel channel(int index) const {
    if (PARTS == 1) return {0, first + index};
    return {index / 64 % 2, first + index / SHARE * 64 + index % 64};
  }
};

// Each round shifts the blocks by one, so that none always gets the short tile of a band.
INLINE uint32_t ticket(uint32_t round) { return round * gridDim.x + (blockIdx.x + round) % gridDim.x; }

INLINE int4 fetch_entry(const Arguments& a, uint32_t ticket) {
  return ticket / ACROSS < uint32_t(a.most_tiles) ? a.tiles[ticket / ACROSS] : int4{0, 0, 0, 0};
}

// A band's rows are dealt evenly to its tiles, in units of GRAIN.
INLINE Job decode(int4 entry, uint32_t ticket) {
  const int expert = entry.x, first_tile = entry.y, start = entry.z, end = entry.w;
  if (end == 0) return {0, 0, 0, 0};
  const uint32_t rows = end - start, tiles = (rows + ROWS - 1) / ROWS, units = (rows + GRAIN - 1) / GRAIN;
  const uint32_t in_band = ticket - first_tile * ACROSS, tile = in_band % tiles;
  const uint32_t from = tile * units / tiles * GRAIN, to = min((tile + 1) * units / tiles * GRAIN, rows);
  return {expert, int(start + from), int(to - from), int(in_band / tiles * OUTPUTS)};
}

// It fetches each entry a job ahead.
struct Jobs {
  uint32_t round = 0, number;
  int4 entry;

  explicit Jobs(const Arguments& a) : number(ticket(0)), entry(fetch_entry(a, number)) {}

  Job next(const Arguments& a) {
    const Job job = decode(entry, number);
    number = ticket(++round);
    entry = fetch_entry(a, number);
    return job;
  }
};
