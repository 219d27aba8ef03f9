#include <utility>

#include <towline/engine/offload/schedule/host_edit_tracker.hpp>

namespace towline {

HostEditTracker::HostEditTracker(const PlacedWeights& weights, SlotRing& ring,
                                 const ModelGuard& guard)
    : weights_(weights), ring_(ring), guard_(guard), is_exposed_(weights.plan().streamed.size()) {}

const Memory& HostEditTracker::acquire(BlockRun run, const std::function<bool()>& idle_work) {
  if ((is_any_exposed_ || ring_.serves_graphs()) && is_first_of_pass(run)) {
    // Nothing reports a write through an address that the program took earlier, so any copy of an
    // exposed block that was fetched before this pass may be stale. Nor does anything report a
    // replay of a graph.
    for (size_t block = 0; block < is_exposed_.size(); ++block) {
      if (is_exposed_[block] || ring_.serves_graphs()) ring_.discard(block);
    }
  }
  last_run_ = run;
  if (take_edit(run.block)) drop_all_blocks();
  const Memory& slot = ring_.acquire(run, idle_work);
  // The idle work may have edited this very block, which must then be fetched again.
  if (!idle_work || !take_edit(run.block)) return slot;
  ring_.release();
  drop_all_blocks();
  return ring_.acquire(run);
}

WriteDetection HostEditTracker::write_detection(size_t block) const {
  return needs_baseline(block) ? WriteDetection::kPointerWithBaseline
                               : WriteDetection::kWritablePointer;
}

void HostEditTracker::write_back(size_t block) {
  HostStore& store = *weights_.host_store();
  if (!needs_baseline(block)) return ring_.write_back(store);
  const auto [regions, conflict] = weights_.residency(block)->edits_against(store.copy_of(block));
  if (!regions.empty()) ring_.write_back(store, regions);
  if (conflict == nullptr) return;
  throw InvalidArgumentError(quote(*conflict), " was changed while its block ran, and in the same ",
                             "pass through an address that was taken earlier. Only the edit ",
                             "through that address is kept (make it between passes)");
}

/// A graph cannot compare checksums, and no program can edit a block in the middle of its replay.
bool HostEditTracker::needs_baseline(size_t block) const {
  return is_exposed_[block] && !ring_.is_capturing();
}

/// Returns true if `run` appears to be the first run of a forward pass.
bool HostEditTracker::is_first_of_pass(BlockRun run) {
  if (run.phase != Phase::kForward) return false;
  const uint64_t calls = guard_.calls();
  return std::exchange(calls_at_last_run_, calls) != calls || !last_run_ ||
         begins_pass(*last_run_, run);
}

bool HostEditTracker::take_edit(size_t block) {
  Residency* residency = weights_.residency(block);
  if (residency == nullptr || !residency->take_edit()) return false;
  if (!std::exchange(is_any_exposed_, true)) calls_at_last_run_ = guard_.calls();
  is_exposed_[block] = true;
  ring_.fetch_only_within_pass(block);
  return true;
}

/// Drops every fetched block, since any of them may have been prefetched before its host copy was
/// edited. An optimiser edits all blocks, so all edits are taken now, and blocks that are fetched
/// from here on do not look stale.
void HostEditTracker::drop_all_blocks() {
  for (size_t block = 0; block < is_exposed_.size(); ++block) {
    take_edit(block);
    ring_.discard(block);
  }
}

}  // namespace towline
