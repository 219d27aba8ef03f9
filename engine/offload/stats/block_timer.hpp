#pragma once

#include <deque>

#include <towline/engine/offload/stats/block_run.hpp>
#include <towline/engine/offload/stats/timeline.hpp>
#include <towline/transport/transfer.hpp>

namespace towline {

/// A time on the host, or the one at which a device gets to the work that it has now.
struct StreamTime {
  Clock::time_point on_host;
  std::optional<Event> on_device = {};

  /// `stream` is null for the host.
  static StreamTime now(Stream* stream);
  bool is_reached() const { return !on_device || on_device->done(); }
  Clock::time_point time() const;
};

/// Turns the moments of each run of a block into a Timeline, once a device has reached them.
/// One thread at a time.
class BlockTimer {
 public:
  struct BlockFetch {
    Transfer transfer;
    Clock::time_point queued;
    std::optional<Event> after;
  };

  struct RunTimes {
    BlockRun run;
    uint64_t bytes;
    StreamTime requested;
    /// The end of any work that was done meanwhile.
    std::optional<StreamTime> idle_work_ended = {};
    /// Only the first use of a fetch has it.
    std::optional<BlockFetch> fetch = {};
    /// When the host's wait ended. A device's ends with the arrival.
    Clock::time_point ready = {};
    std::optional<StreamTime> write_back_began = {};
    uint64_t bytes_written = 0;
    StreamTime ended = {};
    /// When the host had begun the next fetch, and compute there could go on.
    Clock::time_point resumed = {};
  };

  explicit BlockTimer(size_t blocks) : timeline_(blocks) {}

  void add(RunTimes&& times);
  const Timeline& timeline();

 private:
  void count(const RunTimes& times);

  std::deque<RunTimes> pending_;
  Timeline timeline_;
  Clock::time_point last_arrival_;
  Clock::time_point last_end_;
};

}  // namespace towline
