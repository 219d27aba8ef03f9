#pragma once

#include <functional>
#include <vector>

#include <towline/engine/offload/placement/block_store.hpp>
#include <towline/engine/offload/schedule/block_predictor.hpp>
#include <towline/engine/offload/stats/block_timer.hpp>

namespace towline {

/// Streams blocks through a few slots of memory, ahead of compute. One thread at a time.
///
/// Two events guard each slot: compute waits for the block's arrival, and the next fetch into the
/// slot waits for compute. What is fetched is the BlockPredictor's guess; a wrong one costs a
/// stall.
///
/// On a device both waits are the streams', as far as the store allows, so the host runs ahead.
class SlotRing {
 public:
  /// Each slot is one allocation, as large as the largest of the store's blocks. They are on
  /// `device`, or if that is null on the host.
  SlotRing(std::shared_ptr<BlockStore> store, size_t slots, Device* device = nullptr);
  SlotRing(const SlotRing&) = delete;
  SlotRing& operator=(const SlotRing&) = delete;
  ~SlotRing();

  /// Starts fetching the blocks that are expected next. A failure shows when one is needed.
  void prefetch() { fetch_ahead(upcoming_); }

  /// Returns the block's slot, for this thread and its current stream to use until `release`. That
  /// must come before the next `acquire`. After an error, calling it again tries again.
  ///
  /// While the block has not arrived, it calls `idle_work` for as long as that returns true.
  /// A block that is not streamed has no slot, and is only timed.
  const Memory& acquire(BlockRun run, const std::function<bool()>& idle_work = {});
  /// Copies the acquired block to `store`, before any later work of the stream. Then `release` it.
  /// If there are any `parts`, it copies only those.
  void write_back(HostStore& store, std::span<const Region> parts = {});
  /// The slot is refilled when that stream has done the work that it has now.
  void release();

  /// Drops a block whose bytes were changed on either side, so that it is fetched anew.
  void discard(size_t block);
  /// From now on the block is not fetched before the pass that needs it has begun.
  void fetch_only_within_pass(size_t block) { predictor_.predict_only_within_pass(block); }
  /// Drops all blocks, and from now on takes the same blocks from `store`.
  void change_store(std::shared_ptr<BlockStore> store);

  size_t slots() const { return slots_.size(); }
  uint64_t slot_bytes() const { return slots_.empty() ? 0 : slots_.front().memory.size(); }
  /// A run of a block counts once compute has finished it.
  const Timeline& timeline() { return timer_.timeline(); }

 private:
  struct BlockSlot {
    Memory memory;
    std::optional<size_t> block = {};
    /// Until the block's first use.
    std::optional<BlockTimer::BlockFetch> fetch = {};
    /// On a device, the end of the last compute on it.
    std::optional<Event> computed = {};
  };

  struct AcquiredBlock {
    BlockTimer::RunTimes times;
    BlockSlot* slot;
    std::shared_ptr<Stream> stream;
  };

  BlockSlot* find(size_t block);
  BlockSlot& fetch(size_t block, std::span<const size_t> window);
  void fetch_ahead(std::span<const size_t> window);
  BlockSlot& await_block(BlockTimer::RunTimes& times, Stream* stream,
                         const std::function<bool()>& idle_work);
  static void clear(BlockSlot& slot);

  std::shared_ptr<BlockStore> store_;
  Device* device_;
  std::vector<BlockSlot> slots_;
  BlockPredictor predictor_;
  /// What the slots are to hold once the running block has left, and until then.
  std::vector<size_t> upcoming_;
  std::vector<size_t> window_;
  std::optional<AcquiredBlock> acquired_;
  BlockTimer timer_;
};

}  // namespace towline
