#pragma once

#include <deque>
#include <vector>

#include <towline/engine/source.hpp>

namespace towline {

/// Streams blocks through a few slots of memory, ahead of compute. One thread at a time.
///
/// Two events guard each slot: compute waits for the block's arrival, and the next fetch into the
/// slot waits for compute. Blocks are expected in order, wrapping into the next pass; any other
/// order costs a stall, but is correct.
///
/// On a device both waits are the streams', as far as the source allows, so the host runs ahead.
class SlotRing {
 public:
  struct Stats {
    /// Blocks that were fetched and then used, and their bytes.
    uint64_t fetches = 0;
    uint64_t bytes_fetched = 0;
    /// Time in which one of those fetches was moving.
    Duration transfer_time{};
    /// Time that compute spent waiting for a block.
    Duration stall_time{};
  };

  /// Each of the `prefetch + 1` slots is one allocation, as large as the largest block. Fewer
  /// are made if there are fewer blocks. They are on `device`, or if that is null on the host.
  /// Starts fetching the first blocks.
  SlotRing(std::shared_ptr<const Source> source, std::vector<std::shared_ptr<const Layout>> blocks,
           size_t prefetch, Device* device = nullptr);
  SlotRing(const SlotRing&) = delete;
  SlotRing& operator=(const SlotRing&) = delete;
  ~SlotRing();

  /// Returns `block`, for this thread and its current stream to use until `release`. That must come
  /// before the next `acquire`. After an error, calling it again tries again.
  TensorSet acquire(size_t block);
  /// The slot is refilled when that stream has done the work that it has now.
  void release();

  /// Drops a block whose bytes were changed, so that it is fetched anew.
  void discard(size_t block);

  size_t slots() const { return slots_.size(); }
  uint64_t slot_bytes() const { return slots_.front().memory.size(); }
  /// A block counts once it has arrived and compute has come to it.
  Stats stats();

 private:
  struct Fetch {
    size_t block;
    Transfer arrival;
    Clock::time_point queued;
    std::optional<Event> gate;
    bool used = false;
  };

  /// One `acquire`, until its times are known.
  struct Use {
    Fetch fetch;
    /// When compute was ready for the block.
    Event wanted;
  };

  struct Compute {
    Event ended;
    std::shared_ptr<Stream> stream;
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
  void count(const Use& use);
  static void clear(Slot& slot);

  std::shared_ptr<const Source> source_;
  std::vector<std::shared_ptr<const Layout>> blocks_;
  Device* device_;
  std::vector<Slot> slots_;
  std::optional<Compute> running_;
  std::deque<Use> uncounted_;
  Stats stats_;
  Clock::time_point last_arrival_;
};

}  // namespace towline
