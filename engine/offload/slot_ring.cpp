#include <algorithm>
#include <utility>

#include <towline/engine/offload/slot_ring.hpp>

namespace towline {

SlotRing::SlotRing(std::shared_ptr<const Source> source,
                   std::vector<std::shared_ptr<const Layout>> blocks, size_t prefetch,
                   Device* device)
    : source_(std::move(source)), blocks_(std::move(blocks)), device_(device) {
  if (blocks_.empty()) throw InvalidArgumentError("there are no blocks to stream");
  uint64_t largest = 0;
  for (const auto& block : blocks_) largest = std::max(largest, block->nbytes());
  while (slots_.size() <= prefetch && slots_.size() < blocks_.size()) {
    slots_.push_back({Memory(Allocation::create(largest, Location::on(device)))});
  }
  fetch_window(0, slots_.size());
}

SlotRing::~SlotRing() {
  release();
  for (Slot& slot : slots_) clear(slot);
  for (const Slot& slot : slots_) {
    if (slot.computed) static_cast<void>(slot.computed->outcome());
  }
}

void SlotRing::clear(Slot& slot) {
  // One that has been used may still be queued, but the slot's next fetch comes after its compute.
  if (slot.fetch && !slot.fetch->used) slot.fetch->arrival.cancel();
  slot.fetch.reset();
}

SlotRing::Slot* SlotRing::find(size_t block) {
  const auto found = std::ranges::find_if(
      slots_, [&](const Slot& slot) { return slot.fetch && slot.fetch->block == block; });
  return found == slots_.end() ? nullptr : &*found;
}

void SlotRing::fetch(Slot& slot, size_t block) {
  clear(slot);
  // If compute's end could not be marked, the fetch still comes after this thread's stream.
  if (slot.computed && slot.computed->done() && !slot.computed->outcome().ok()) {
    slot.computed.reset();
  }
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

TensorSet SlotRing::acquire(size_t block) {
  const std::shared_ptr<Stream> stream = device_ != nullptr ? device_->current_stream() : nullptr;
  const Event wanted;
  wanted.set_at(stream ? Marks{stream->mark()} : Marks{});
  // A prefetch that failed earlier says nothing about the source as it is now.
  for (Slot& slot : slots_) {
    if (slot.fetch && slot.fetch->arrival.done() && !slot.fetch->arrival.outcome().ok())
      clear(slot);
  }
  fetch_window(block, slots_.size());
  Slot& slot = *find(block);
  Fetch& found = *slot.fetch;  // NOLINT(bugprone-unchecked-optional-access): `find` checked.
  stream ? found.arrival.wait_on(*stream) : found.arrival.wait();
  uncounted_.push_back({found, wanted});
  found.used = true;
  stats();

  // Queued now, the slot's next block sets out the moment that compute ends.
  slot.computed = running_.emplace(Event(), stream).ended;
  try {
    if (slots_.size() < blocks_.size()) fetch(slot, (block + slots_.size()) % blocks_.size());
  } catch (...) {
    release();
    throw;
  }
  return {blocks_[block], slot.memory};
}

void SlotRing::release() {
  const std::optional<Compute> compute = std::exchange(running_, std::nullopt);
  if (!compute) return;
  Marks end;
  const Status marked = attempt([&] {
    if (compute->stream) end.push_back(compute->stream->mark());
  });
  marked.ok() ? compute->ended.set_at(std::move(end)) : compute->ended.set(marked);
}

void SlotRing::discard(size_t block) {
  if (Slot* slot = find(block)) clear(*slot);
}

SlotRing::Stats SlotRing::stats() {
  const auto is_over = [](const Use& use) { return use.wanted.done() && use.fetch.arrival.done(); };
  for (; !uncounted_.empty() && is_over(uncounted_.front()); uncounted_.pop_front()) {
    count(uncounted_.front());
  }
  return stats_;
}

void SlotRing::count(const Use& use) {
  const Fetch& arrived = use.fetch;
  if (arrived.used) return;
  const auto wanted = use.wanted.ended_at().value_or(arrived.queued);
  stats_.stall_time += std::max(arrived.arrival.ended_at().value_or(wanted), wanted) - wanted;
  const auto opened = arrived.gate ? arrived.gate->ended_at() : std::nullopt;
  const auto began = std::max({arrived.queued, opened.value_or(arrived.queued), last_arrival_});
  last_arrival_ = std::max(began, arrived.arrival.ended_at().value_or(began));
  stats_.transfer_time += last_arrival_ - began;
  stats_.bytes_fetched += blocks_[arrived.block]->nbytes();
  ++stats_.fetches;
}

}  // namespace towline
