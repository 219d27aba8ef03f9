#pragma once

#include <towline/common/units.hpp>

namespace towline {

/// The counts and times of one block, or their totals over all blocks.
struct BlockStats {
  /// The number of forward and backward runs.
  uint64_t runs = 0;
  /// The number of fetches that a run then used, and their bytes.
  uint64_t fetches = 0;
  uint64_t bytes_fetched = 0;
  uint64_t bytes_written_back = 0;
  /// The time during which one of those fetches was moving bytes.
  Duration transfer_time{};
  Duration compute_time{};
  /// The time that compute waited for the block, for its write-back, or for the next fetch to be
  /// started.
  Duration stall_time{};
  /// The time that compute would have waited, and spent on deferred work instead.
  Duration deferred_time{};
};

}  // namespace towline
