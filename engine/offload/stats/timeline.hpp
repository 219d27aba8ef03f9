#pragma once

#include <span>
#include <string>
#include <vector>

#include <towline/engine/offload/block_stats.hpp>

namespace towline {

/// Adds up what a streamer did and when, and keeps the latest of it. One thread at a time.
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

  /// How many entries a trace holds at most. A run of a block makes about four.
  static constexpr size_t kKept = 32'768;

  explicit Timeline(size_t blocks) : blocks_(blocks) {}

  void add(const TimedActivity& entry);

  const std::vector<BlockStats>& by_block() const { return blocks_; }
  const BlockStats& total() const { return total_; }

  /// In the Trace Event Format, which Perfetto opens: a track for compute and one for transfers.
  /// Times are the monotonic clock's, so the traces of one host's processes line up.
  std::string to_trace(std::span<const std::string> block_names) const;

 private:
  std::vector<BlockStats> blocks_;
  BlockStats total_;
  /// A ring, once it is full.
  std::vector<TimedActivity> kept_;
  size_t oldest_ = 0;
};

}  // namespace towline
