#include <utility>

#include <towline/engine/offload/schedule/home_edits.hpp>

namespace towline {

HomeEdits::HomeEdits(const PlacedWeights& weights, SlotRing& ring, const ModelGuard& guard)
    : weights_(weights), ring_(ring), guard_(guard), is_exposed_(weights.plan().streamed.size()) {}

const Memory& HomeEdits::acquire(Visit visit, const std::function<bool()>& meanwhile) {
  if (is_any_exposed_ && is_first_of_pass(visit)) drop_exposed_blocks();
  last_visit_ = visit;
  if (take_edit(visit.block)) drop_all_blocks();
  const Memory& slot = ring_.acquire(visit, meanwhile);
  // The work that ran meanwhile may have edited this very block.
  if (!meanwhile || !take_edit(visit.block)) return slot;
  ring_.release();
  drop_all_blocks();
  return ring_.acquire(visit);
}

WriteDetection HomeEdits::vigilance(size_t block) const {
  return is_exposed_[block] ? WriteDetection::kRecord : WriteDetection::kSuspect;
}

void HomeEdits::write_back(size_t block) {
  HostStore& home = *weights_.home();
  if (!is_exposed_[block]) return ring_.write_back(home);
  const auto [regions, conflict] = weights_.residency(block)->edits_against(home.copy_of(block));
  if (!regions.empty()) ring_.write_back(home, regions);
  if (conflict == nullptr) return;
  throw InvalidArgumentError(quote(*conflict), " was changed while its block ran, and in the same ",
                             "pass through an address that was taken earlier. Only the edit ",
                             "through that address is kept (make it between passes)");
}

/// Whether this is the first visit of a forward pass, as far as can be told.
bool HomeEdits::is_first_of_pass(Visit visit) {
  if (visit.phase != Phase::kForward) return false;
  const uint64_t calls = guard_.calls();
  return std::exchange(calls_at_last_visit_, calls) != calls || !last_visit_ ||
         begins_pass(*last_visit_, visit);
}

bool HomeEdits::take_edit(size_t block) {
  Residency* residency = weights_.residency(block);
  if (residency == nullptr || !residency->take_edit()) return false;
  if (!std::exchange(is_any_exposed_, true)) calls_at_last_visit_ = guard_.calls();
  is_exposed_[block] = true;
  ring_.fetch_only_within_pass(block);
  return true;
}

/// Nothing reports a write through an address that was taken earlier, so what was fetched of these
/// blocks before the pass began may be stale.
void HomeEdits::drop_exposed_blocks() {
  for (size_t block = 0; block < is_exposed_.size(); ++block) {
    if (is_exposed_[block]) ring_.discard(block);
  }
}

/// A block that was changed at home may have been prefetched before. An optimiser changes them all,
/// and the changes are taken now so that those fetched from here on do not look stale.
void HomeEdits::drop_all_blocks() {
  for (size_t block = 0; block < is_exposed_.size(); ++block) {
    take_edit(block);
    ring_.discard(block);
  }
}

}  // namespace towline
