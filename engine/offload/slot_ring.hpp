#pragma once

#include <vector>

#include <towline/engine/source.hpp>

namespace towline {

/// Streams blocks through a few slots of memory, ahead of compute. One thread at a time.
///
/// Two events guard each slot: compute waits for the block's arrival, and the next fetch into the
/// slot waits for compute. Blocks are expected in order, wrapping into the next pass; any other
/// order costs a stall, but is correct.
class SlotRing {
 public:
  struct Stats {
    /// Blocks that were fetched and then used, and their bytes.
    uint64_t fetches = 0;
    uint64_t bytes_fetched = 0;
    /// Time in which one of those fetches was moving.
    Duration transfer_time{};
    /// Time that `acquire` spent waiting.
    Duration stall_time{};
  };

  /// Each of the `prefetch + 1` slots is one allocation, as large as the largest block. Fewer
  /// are made if there are fewer blocks. Starts fetching the first blocks.
  SlotRing(std::shared_ptr<const Source> source, std::vector<std::shared_ptr<const Layout>> blocks,
           size_t prefetch);
  SlotRing(const SlotRing&) = delete;
  SlotRing& operator=(const SlotRing&) = delete;
  ~SlotRing();

  /// Waits for `block` and returns it, valid until `computed` ends. That must happen before the
  /// next `acquire`. After an error, calling it again tries again.
  TensorSet acquire(size_t block, const Event& computed);

  /// Drops a block whose bytes were changed, so that it is fetched anew.
  void discard(size_t block);

  size_t slots() const { return slots_.size(); }
  uint64_t slot_bytes() const { return slots_.front().memory.size(); }
  const Stats& stats() const { return stats_; }

 private:
  struct Fetch {
    size_t block;
    Transfer arrival;
    Clock::time_point queued;
    std::optional<Event> gate;
    bool counted = false;
  };

  struct Slot {
    Memory memory;
    std::optional<Fetch> fetch = {};
    /// The end of the last compute on it.
    std::optional<Event> computed = {};
  };

  Slot* find(size_t block);
  void fetch(Slot& slot, size_t block);
  void fetch_window(size_t first, size_t count);
  void count(Fetch& arrived);
  static void clear(Slot& slot);

  std::shared_ptr<const Source> source_;
  std::vector<std::shared_ptr<const Layout>> blocks_;
  std::vector<Slot> slots_;
  Stats stats_;
  Clock::time_point last_arrival_;
};

}  // namespace towline
