#pragma once

#include <functional>
#include <vector>

#include <towline/engine/offload/placement/block_store.hpp>
#include <towline/engine/offload/schedule/block_predictor.hpp>
#include <towline/engine/offload/schedule/graph_schedule.hpp>
#include <towline/engine/offload/stats/block_timer.hpp>

namespace towline {

/// Streams blocks through a few slots of memory, ahead of compute. StreamerState owns the ring. It
/// and HostEditTracker call the ring on whichever thread holds the streamer's lock, which is the
/// model's thread in a forward pass and may be one of autograd's in a backward pass.
///
/// Two events guard each slot. Compute waits for the block's fetch, and the next fetch into the
/// slot waits for compute. The BlockPredictor chooses what to fetch, and a wrong prediction costs a
/// stall.
///
/// On a device the streams do both waits, as far as the store allows, so the host runs ahead.
///
/// Each block has a home slot, which it keeps for as long as the blocks run in their listed order.
class SlotRing {
 public:
  /// Each slot is one allocation, as large as the largest of the store's blocks. The slots are on
  /// `device`, or on the host if `device` is null.
  SlotRing(std::shared_ptr<BlockStore> store, size_t slots, Device* device = nullptr);
  SlotRing(const SlotRing&) = delete;
  SlotRing& operator=(const SlotRing&) = delete;
  ~SlotRing();

  /// Starts fetching the blocks that are expected next. A failure is reported only when the block
  /// is acquired.
  void prefetch() {
    if (!graph_) fetch_ahead(upcoming_);
  }

  /// Lets a GraphSchedule take the ring's work over for good, because the current stream is
  /// capturing a graph. `store` must be the ring's own.
  void hand_over_to_graphs(HostStore& store);

  /// Returns true once the slots may be filled by replays, so that none can be trusted in a later
  /// pass.
  bool serves_graphs() const { return graph_.has_value(); }

  /// Returns true if the acquired block's stream is capturing a graph.
  bool is_capturing() const { return acquired_ && acquired_->is_captured; }

  /// Returns the block's slot, which this thread and its current stream may use until `release`.
  /// Call `release` before the next `acquire`. After an error, another call tries the fetch again.
  ///
  /// While the block has not arrived, this calls `idle_work` for as long as that returns true. A
  /// block that is not streamed has no slot, and is only timed.
  const Memory& acquire(BlockRun run, const std::function<bool()>& idle_work = {});
  /// Copies the acquired block to `store`, ahead of any later work on its stream. If `parts` is not
  /// empty, only those regions are copied. Call `release` next.
  void write_back(HostStore& store, std::span<const Region> parts = {});
  /// Gives up the acquired block. Its slot is refilled once the block's stream has done the work
  /// that is queued on it now.
  void release();

  /// Drops a block from its slot, so that it is fetched again. Call it when the bytes in the slot
  /// or in the store have changed.
  void discard(size_t block);
  /// From now on the block is not fetched before the pass that needs it has begun.
  void fetch_only_within_pass(size_t block) { predictor_.predict_only_within_pass(block); }
  /// Drops all fetched blocks, and fetches from `store` from now on. It must hold the same blocks.
  void change_store(std::shared_ptr<BlockStore> store);

  size_t slots() const { return slots_.size(); }
  uint64_t slot_bytes() const { return slots_.empty() ? 0 : slots_.front().memory.size(); }
  /// Returns the record of the runs so far. A run is counted once its compute has finished.
  const Timeline& timeline() { return timer_.timeline(); }

 private:
  struct BlockSlot {
    Memory memory;
    std::optional<size_t> block = {};
    /// The fetch that fills the slot. It is kept until the block's first use.
    std::optional<BlockTimer::BlockFetch> fetch = {};
    /// On a device, the event that marks the end of the last compute on this slot.
    std::optional<Event> computed = {};
  };

  struct AcquiredBlock {
    BlockTimer::RunTimes times;
    BlockSlot* slot;
    std::shared_ptr<Stream> stream;
    /// A captured run has no times, since it only runs when its graph is replayed.
    bool is_captured = false;
  };

  BlockSlot* find(size_t block);
  size_t home_of(size_t block) const;
  size_t listed_after(size_t block) const;
  bool must_wait_for_home(size_t block, std::span<const size_t> window) const;
  const Memory& acquire_for_graphs(BlockRun run, GraphSchedule& graph);
  BlockSlot& fetch(size_t block, std::span<const size_t> window);
  void fetch_ahead(std::span<const size_t> window);
  BlockSlot& await_block(BlockTimer::RunTimes& times, Stream* stream,
                         const std::function<bool()>& idle_work);
  static void clear(BlockSlot& slot);

  std::shared_ptr<BlockStore> store_;
  Device* device_;
  std::vector<BlockSlot> slots_;
  /// The streamed blocks, in their listed order.
  const std::vector<size_t> listed_;
  /// The streamed block that ran last, and whether it was the next in that order.
  size_t last_block_ = SIZE_MAX;
  bool is_in_listed_order_ = true;
  BlockPredictor predictor_;
  /// `upcoming_` lists the blocks that the slots should hold once the running block is released.
  /// `window_` lists the blocks that they should hold until then.
  std::vector<size_t> upcoming_;
  std::vector<size_t> window_;
  std::optional<AcquiredBlock> acquired_;
  BlockTimer timer_;
  std::optional<GraphSchedule> graph_;
};

}  // namespace towline
