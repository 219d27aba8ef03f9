#pragma once

#include <towline/storage/layout/plan.hpp>

namespace towline {

/// A stretch of a plan, as two copies by way of a slot in which its bytes lie end to end.
struct Chunk {
  /// Bounds the message that describes a chunk, and lets one launch copy it.
  static constexpr size_t kMaxRuns = 8192;

  /// Takes from `cursor` as much as fits in `slot`. Strided runs stay strided.
  Chunk(Plan::Cursor& cursor, Region slot);

  /// From the plan's source to the slot, and from there to its destination.
  Plan gather;
  Plan scatter;
  /// The part of the slot that is used.
  Region bytes;
};

}  // namespace towline
