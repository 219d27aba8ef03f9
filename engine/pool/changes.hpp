#pragma once

#include <optional>
#include <vector>

#include <towline/storage/layout/changes/change_block.hpp>
#include <towline/storage/layout/plan.hpp>

namespace towline {

/// Asks how some of a version's bytes differ from an earlier version's.
struct ChangeQuery {
  /// The `Weights::id` of the earlier version.
  uint64_t since = 0;
  /// The plan by which the reader got its bytes, from the version's offsets to its own.
  Plan plan;
  /// The `change_width` of the elements that the plan copies.
  uint8_t width = 1;
  ChangeValues values = ChangeValues::kDifferences;
  /// If true, any change at all calls for a dense read.
  bool only_if_unchanged = false;
};

/// The changes at the reader's offsets, or nothing if it should read those bytes densely. An
/// element that has changed in several versions may be in several blocks.
using ChangeAnswer = std::optional<std::vector<ChangeBlock>>;

}  // namespace towline
