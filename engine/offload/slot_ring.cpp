#include <algorithm>
#include <utility>

#include <towline/engine/offload/slot_ring.hpp>

namespace towline {

SlotRing::SlotRing(std::shared_ptr<const Source> source,
                   std::vector<std::shared_ptr<const Layout>> blocks, size_t prefetch)
    : source_(std::move(source)), blocks_(std::move(blocks)) {
  if (blocks_.empty()) throw InvalidArgumentError("there are no blocks to stream");
  uint64_t largest = 0;
  for (const auto& block : blocks_) largest = std::max(largest, block->nbytes());
  while (slots_.size() <= prefetch && slots_.size() < blocks_.size()) {
    slots_.push_back({Memory(Allocation::create(largest))});
  }
  fetch_window(0, slots_.size());
}

SlotRing::~SlotRing() {
  for (Slot& slot : slots_) clear(slot);
}

void SlotRing::clear(Slot& slot) {
  if (slot.fetch) slot.fetch->arrival.cancel();
  slot.fetch.reset();
}

SlotRing::Slot* SlotRing::find(size_t block) {
  const auto found = std::ranges::find_if(
      slots_, [&](const Slot& slot) { return slot.fetch && slot.fetch->block == block; });
  return found == slots_.end() ? nullptr : &*found;
}

void SlotRing::fetch(Slot& slot, size_t block) {
  clear(slot);
  const auto queued = Clock::now();
  slot.fetch.emplace(block, source_->read({blocks_[block], slot.memory}, slot.computed), queued,
                     slot.computed);
}

/// Sees that `count` blocks from `first` on each have a slot, taking the slots of other blocks.
void SlotRing::fetch_window(size_t first, size_t count) {
  const auto is_spare = [&](const Slot& slot) {
    return !slot.fetch || (slot.fetch->block + blocks_.size() - first) % blocks_.size() >= count;
  };
  for (size_t ahead = 0; ahead < count; ++ahead) {
    const size_t block = (first + ahead) % blocks_.size();
    if (find(block) == nullptr) fetch(*std::ranges::find_if(slots_, is_spare), block);
  }
}

TensorSet SlotRing::acquire(size_t block, const Event& computed) {
  const auto start = Clock::now();
  // A prefetch that failed earlier says nothing about the source as it is now.
  for (Slot& slot : slots_) {
    if (slot.fetch && slot.fetch->arrival.done() && !slot.fetch->arrival.outcome().ok())
      clear(slot);
  }
  fetch_window(block, slots_.size());
  Slot& slot = *find(block);
  Fetch& wanted = *slot.fetch;  // NOLINT(bugprone-unchecked-optional-access): `find` checked.
  if (!wanted.arrival.done()) {
    wanted.arrival.wait();
    stats_.stall_time += Clock::now() - start;
  }
  wanted.arrival.outcome().check();
  count(wanted);

  // Queued now, the slot's next block sets out the moment that compute ends.
  slot.computed = computed;
  if (slots_.size() < blocks_.size()) fetch(slot, (block + slots_.size()) % blocks_.size());
  return {blocks_[block], slot.memory};
}

void SlotRing::discard(size_t block) {
  if (Slot* slot = find(block)) clear(*slot);
}

void SlotRing::count(Fetch& arrived) {
  if (std::exchange(arrived.counted, true)) return;
  const auto opened = arrived.gate ? arrived.gate->ended_at() : std::nullopt;
  const auto began = std::max({arrived.queued, opened.value_or(arrived.queued), last_arrival_});
  last_arrival_ = std::max(began, arrived.arrival.ended_at().value_or(began));
  stats_.transfer_time += last_arrival_ - began;
  stats_.bytes_fetched += blocks_[arrived.block]->nbytes();
  ++stats_.fetches;
}

}  // namespace towline
