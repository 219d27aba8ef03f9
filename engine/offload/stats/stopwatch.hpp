#pragma once

#include <deque>

#include <towline/engine/offload/stats/timeline.hpp>
#include <towline/engine/offload/stats/visit.hpp>
#include <towline/transport/transfer.hpp>

namespace towline {

/// A time on the host, or the one at which a device gets to the work that it has now.
struct Moment {
  Clock::time_point on_host;
  std::optional<Event> on_device = {};

  /// `stream` is null for the host.
  static Moment now(Stream* stream);
  bool has_come() const { return !on_device || on_device->done(); }
  Clock::time_point time() const;
};

/// Turns the moments of each run of a block into a Timeline, once a device has reached them.
/// One thread at a time.
class Stopwatch {
 public:
  struct Fetch {
    Transfer arrival;
    Clock::time_point queued;
    std::optional<Event> gate;
  };

  struct Lap {
    Visit visit;
    uint64_t bytes;
    Moment asked;
    /// The end of any work that was done meanwhile.
    std::optional<Moment> worked = {};
    /// Only the first use of a fetch has it.
    std::optional<Fetch> fetch = {};
    /// When the host's wait ended. A device's ends with the arrival.
    Clock::time_point granted = {};
    std::optional<Moment> written_from = {};
    uint64_t bytes_written = 0;
    Moment ended = {};
    /// When the host had begun the next fetch, and compute there could go on.
    Clock::time_point resumed = {};
  };

  explicit Stopwatch(size_t blocks) : timeline_(blocks) {}

  void add(Lap&& lap);
  const Timeline& timeline();

 private:
  void count(const Lap& lap);

  std::deque<Lap> uncounted_;
  Timeline timeline_;
  Clock::time_point last_arrival_;
  Clock::time_point last_end_;
};

}  // namespace towline
