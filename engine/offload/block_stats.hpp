#pragma once

#include <towline/common/units.hpp>

namespace towline {

/// Where one block's time went, or all the blocks'.
struct BlockStats {
  /// Forward and backward.
  uint64_t runs = 0;
  /// Those that were then used, and their bytes.
  uint64_t fetches = 0;
  uint64_t bytes_fetched = 0;
  uint64_t bytes_written_back = 0;
  /// In which one of those fetches was moving.
  Duration transfer_time{};
  Duration compute_time{};
  /// In which compute waited: for the block, for its write-back, or while the next fetch was begun.
  Duration stall_time{};
  /// In which it would have waited, and ran deferred work instead.
  Duration deferred_time{};
};

}  // namespace towline
