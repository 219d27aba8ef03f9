#pragma once

#include <towline/engine/model/model_guard.hpp>
#include <towline/engine/offload/placement/placed_weights.hpp>
#include <towline/engine/offload/schedule/slot_ring.hpp>

namespace towline {

/// Keeps a block from running on a stale slot, which was filled before the program edited the
/// block's copy in host memory.
///
/// StreamerState has a tracker only while the blocks' only values are in host memory, and calls it
/// on whichever thread holds the streamer's lock. The constructor's arguments must outlive it.
class HostEditTracker {
 public:
  HostEditTracker(const PlacedWeights& weights, SlotRing& ring, const ModelGuard& guard);

  /// Drops the fetched copies that may be stale, and then calls `SlotRing::acquire`.
  const Memory& acquire(BlockRun run, const std::function<bool()>& idle_work);
  /// Returns how the block must be watched for writes while it runs, so that `write_back` can work.
  WriteDetection write_detection(size_t block) const;
  /// Copies to host memory the edits that were made to the acquired block while it ran. Edits that
  /// were made to the host copy since the fetch are kept. Throws if one tensor has both kinds.
  void write_back(size_t block);

 private:
  bool needs_baseline(size_t block) const;
  bool is_first_of_pass(BlockRun run);
  bool take_edit(size_t block);
  void drop_all_blocks();

  const PlacedWeights& weights_;
  SlotRing& ring_;
  const ModelGuard& guard_;
  /// Whether each block is exposed, which means that the program may hold the address of the
  /// block's host copy.
  std::vector<bool> is_exposed_;
  bool is_any_exposed_ = false;
  std::optional<BlockRun> last_run_;
  uint64_t calls_at_last_run_ = 0;
};

}  // namespace towline
