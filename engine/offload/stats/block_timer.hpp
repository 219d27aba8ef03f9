#pragma once

#include <deque>

#include <towline/engine/offload/stats/block_run.hpp>
#include <towline/engine/offload/stats/timeline.hpp>
#include <towline/transport/transfer.hpp>

namespace towline {

/// A time on the host, or the time at which a device's stream finishes the work that was queued on
/// it when this object was made.
struct StreamTime {
  Clock::time_point on_host;
  std::optional<Event> on_device = {};

  /// Returns the present point of `stream`, or the host's time if `stream` is null.
  static StreamTime now(Stream* stream);
  bool is_reached() const { return !on_device || on_device->done(); }
  Clock::time_point time() const;
};

/// Turns the times of each run of a block into a Timeline, once the device has reached them.
/// SlotRing owns the timer, and calls it on whichever thread holds the streamer's lock.
class BlockTimer {
 public:
  /// The transfer that fills a slot, the time at which it was queued, and the event that it waits
  /// for.
  struct BlockFetch {
    Transfer transfer;
    Clock::time_point queued;
    std::optional<Event> after;
  };

  /// The points in time of one run of a block, in the order that they occur.
  struct RunTimes {
    BlockRun run;
    uint64_t bytes;
    StreamTime requested;
    /// The end of any idle work that ran while the block was on its way.
    std::optional<StreamTime> idle_work_ended = {};
    /// The fetch that brought the block. It is set only for the first run that uses the fetch.
    std::optional<BlockFetch> fetch = {};
    /// The time at which the host's wait for the block ended. A device's wait ends with the fetch.
    Clock::time_point ready = {};
    std::optional<StreamTime> write_back_began = {};
    uint64_t bytes_written = 0;
    StreamTime ended = {};
    /// The time at which the host had started the next fetch, and could go on computing.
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
