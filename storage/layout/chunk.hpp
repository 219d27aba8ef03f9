#pragma once

#include <towline/storage/layout/plan.hpp>

namespace towline {

/// A chunk is a stretch of a plan, split into two copies by way of a ring slot in which its bytes
/// lie end to end. `copy_now` and the transport's GPU staging cut plans into chunks. It is a plain
/// value, made on whichever thread drives the copy.
struct Chunk {
  /// This limit bounds the message that describes a chunk, and lets one kernel launch copy it.
  static constexpr size_t kMaxRuns = 8192;

  /// Takes from `cursor` as much as fits in `slot`. Strided runs stay strided.
  Chunk(Plan::Cursor& cursor, Region slot);

  /// `gather` copies from the plan's source to the slot, and `scatter` from the slot to the plan's
  /// destination.
  Plan gather;
  Plan scatter;
  /// The part of the slot that is used.
  Region bytes;
};

}  // namespace towline
