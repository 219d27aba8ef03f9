#pragma once

#include <towline/engine/model/model_guard.hpp>
#include <towline/engine/offload/placement/placed_weights.hpp>
#include <towline/engine/offload/schedule/slot_ring.hpp>

namespace towline {

/// Keeps a block from running on a copy that was fetched before the program edited its home in host
/// memory. One thread at a time. The arguments must outlive it.
class HostEditTracker {
 public:
  HostEditTracker(const PlacedWeights& weights, SlotRing& ring, const ModelGuard& guard);

  /// `SlotRing::acquire`, after dropping the copies that may be stale.
  const Memory& acquire(BlockRun run, const std::function<bool()>& idle_work);
  /// How to watch the block while it runs, so that `write_back` can do its work.
  WriteDetection write_detection(size_t block) const;
  /// Copies home the edits that were made to the acquired block while it ran, and keeps those that
  /// were made to its home since it was fetched. Throws if one tensor has both.
  void write_back(size_t block);

 private:
  bool is_first_of_pass(BlockRun run);
  bool take_edit(size_t block);
  void drop_all_blocks();

  const PlacedWeights& weights_;
  SlotRing& ring_;
  const ModelGuard& guard_;
  /// By block: whether the program may hold the address of its home.
  std::vector<bool> is_exposed_;
  bool is_any_exposed_ = false;
  std::optional<BlockRun> last_run_;
  uint64_t calls_at_last_run_ = 0;
};

}  // namespace towline
