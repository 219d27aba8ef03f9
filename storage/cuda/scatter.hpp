#pragma once

#include <towline/storage/memory/anywhere.hpp>
#include <towline/storage/memory/run.hpp>

// This header has the gather/scatter kernel's arithmetic. kernels.cu runs it on the GPU, and it
// also compiles for the host, where KernelLauncher counts the tiles. Each run's bytes, taken end to
// end, are cut into tiles, and a block of threads copies one tile at a time.

namespace towline::cuda {

inline constexpr uint64_t kTileBytes = 16384;

/// A row of the kernel's table.
struct TiledRun {
  Run run;
  /// The number of tiles in all earlier rows.
  uint64_t first_tile;
};

TOWLINE_ANYWHERE uint64_t tile_count(const Run& run) {
  return (run.size * run.count + kTileBytes - 1) / kTileBytes;
}

struct alignas(16) WidestWord {
  uint64_t low;
  uint64_t high;
};

/// Neighbouring threads take neighbouring words, so that their accesses coalesce.
template <class Word>
TOWLINE_ANYWHERE void copy_words(const Run& run, uint64_t start, unsigned thread,
                                 unsigned threads) {
  const uint64_t total = run.size * run.count;
  const uint64_t end = total - start < kTileBytes ? total : start + kTileBytes;
  for (uint64_t at = start + thread * sizeof(Word); at < end; at += threads * sizeof(Word)) {
    const uint64_t piece = run.count == 1 ? 0 : at / run.size;
    const uint64_t within = at - piece * run.size;
    // NOLINTBEGIN(performance-no-int-to-ptr)
    *reinterpret_cast<Word*>(run.destination + piece * run.destination_stride + within) =
        *reinterpret_cast<const Word*>(run.source + piece * run.source_stride + within);
    // NOLINTEND(performance-no-int-to-ptr)
  }
}

/// Copies one thread's share of one tile, in the widest words that the run's alignment allows.
TOWLINE_ANYWHERE void copy_tile(const TiledRun* table, uint64_t rows, uint64_t tile,
                                unsigned thread, unsigned threads) {
  uint64_t row = 0;
  for (uint64_t past = rows; past - row > 1;) {
    const uint64_t middle = row + (past - row) / 2;
    (table[middle].first_tile <= tile ? row : past) = middle;
  }
  const Run run = table[row].run;
  const uint64_t start = (tile - table[row].first_tile) * kTileBytes;
  uint64_t bits = run.source | run.destination | run.size;
  if (run.count > 1) bits |= run.source_stride | run.destination_stride;
  if (bits % 16 == 0) {
    copy_words<WidestWord>(run, start, thread, threads);
  } else if (bits % 4 == 0) {
    copy_words<uint32_t>(run, start, thread, threads);
  } else if (bits % 2 == 0) {
    copy_words<uint16_t>(run, start, thread, threads);
  } else {
    copy_words<uint8_t>(run, start, thread, threads);
  }
}

}  // namespace towline::cuda
