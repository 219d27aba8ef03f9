#pragma once

#include <span>
#include <string>
#include <vector>

#include <towline/engine/offload/block_stats.hpp>

namespace towline {

/// Adds up a streamer's activities for each block, and keeps the latest ones for a trace.
/// BlockTimer adds to it, and StreamerState reads it for `stats` and `save_trace`. Both do so on
/// whichever thread holds the streamer's lock.
class Timeline {
 public:
  enum class Activity : uint8_t { kTransfer, kForward, kBackward, kStall, kDeferred, kWriteBack };

  struct TimedActivity {
    Activity activity;
    size_t block;
    Clock::time_point begin;
    Clock::time_point end;
    uint64_t bytes = 0;
  };

  /// The most activities that a trace holds. One run of a block makes about four.
  static constexpr size_t kKept = 32'768;

  explicit Timeline(size_t blocks) : blocks_(blocks) {}

  void add(const TimedActivity& entry);

  const std::vector<BlockStats>& by_block() const { return blocks_; }
  const BlockStats& total() const { return total_; }

  /// Returns the kept activities in the Trace Event Format, which Perfetto opens. There is one
  /// track for compute and one for transfers. Times come from the monotonic clock, so the traces of
  /// one host's processes line up.
  std::string to_trace(std::span<const std::string> block_names) const;

 private:
  std::vector<BlockStats> blocks_;
  BlockStats total_;
  /// The latest activities. Once the vector is full, it is a ring that starts at `oldest_`.
  std::vector<TimedActivity> kept_;
  size_t oldest_ = 0;
};

}  // namespace towline
