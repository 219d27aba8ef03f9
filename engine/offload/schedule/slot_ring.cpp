#include <algorithm>
#include <utility>

#include <towline/engine/offload/schedule/slot_ring.hpp>

namespace towline {
namespace {

std::vector<size_t> streamed_blocks(const BlockLayouts& layouts) {
  std::vector<size_t> blocks;
  for (size_t block = 0; block < layouts.size(); ++block) {
    if (layouts[block]) blocks.push_back(block);
  }
  return blocks;
}

}  // namespace

SlotRing::SlotRing(std::shared_ptr<BlockStore> store, size_t slots, Device* device)
    : store_(std::move(store)),
      device_(device),
      forecast_(streamed_blocks(store_->layouts())),
      stopwatch_(store_->layouts().size()) {
  const std::vector<size_t> blocks = streamed_blocks(store_->layouts());
  if (slots == 0 && !blocks.empty()) throw InvalidArgumentError("streaming takes a slot");
  uint64_t largest = 0;
  for (const size_t block : blocks) largest = std::max(largest, store_->layouts()[block]->nbytes());
  while (slots_.size() < std::min(slots, blocks.size())) {
    slots_.push_back({Memory(Allocation::create(largest, Location::on(device)))});
  }
  forecast_.look_ahead(slots_.size(), upcoming_);
}

SlotRing::~SlotRing() {
  upcoming_.clear();
  release();
  for (Slot& slot : slots_) clear(slot);
  for (const Slot& slot : slots_) {
    if (slot.computed) static_cast<void>(slot.computed->outcome());
  }
}

void SlotRing::clear(Slot& slot) {
  // One that has been used may still be queued, but the slot's next fetch comes after its compute.
  if (slot.fetch) slot.fetch->arrival.cancel();
  slot.fetch.reset();
  slot.block.reset();
}

SlotRing::Slot* SlotRing::find(size_t block) {
  const auto found = std::ranges::find(slots_, std::optional(block), &Slot::block);
  return found == slots_.end() ? nullptr : &*found;
}

/// Sees that a block of `window` has a slot, taking that of a block which is not in it.
SlotRing::Slot& SlotRing::fetch(size_t block, std::span<const size_t> window) {
  if (Slot* found = find(block)) return *found;
  Slot& slot = *std::ranges::min_element(slots_, {}, [&](const Slot& each) {
    return !each.block ? 0 : std::ranges::find(window, *each.block) == window.end() ? 1 : 2;
  });
  clear(slot);
  // If compute's end could not be marked, the fetch still comes after this thread's stream.
  if (slot.computed && slot.computed->failed()) {
    slot.computed.reset();
  }
  const auto queued = Clock::now();
  slot.fetch.emplace(store_->fetch(block, slot.memory, slot.computed), queued, slot.computed);
  slot.block = block;
  return slot;
}

void SlotRing::fetch_ahead(std::span<const size_t> window) try {
  for (const size_t block : window) fetch(block, window);
} catch (const Error&) {  // NOLINT(bugprone-empty-catch): `acquire` tries again, and reports it.
}

void SlotRing::prefetch() { fetch_ahead(upcoming_); }

SlotRing::Slot& SlotRing::await_block(Stopwatch::Lap& lap, Stream* stream,
                                      const std::function<bool()>& meanwhile) {
  // A prefetch that failed earlier says nothing about the store as it is now.
  for (Slot& slot : slots_) {
    if (slot.fetch && slot.fetch->arrival.failed()) {
      clear(slot);
    }
  }
  forecast_.note(lap.visit);
  forecast_.look_ahead(slots_.size(), upcoming_);
  window_.assign(1, lap.visit.block);
  for (const size_t block : upcoming_) {
    if (block != lap.visit.block && window_.size() < slots_.size()) window_.push_back(block);
  }
  Slot& slot = fetch(lap.visit.block, window_);
  fetch_ahead(window_);

  if (!slot.fetch) {
    // It was waited for at its first use, but perhaps by another stream.
    if (slot.computed && stream != nullptr) slot.computed->wait_on(*stream);
    return slot;
  }
  const Transfer& arrival = slot.fetch->arrival;
  if (meanwhile && !arrival.done() && meanwhile()) {
    while (!arrival.done() && meanwhile()) continue;
    lap.worked = Moment::now(stream);
  }
  stream != nullptr ? arrival.wait_on(*stream) : arrival.wait();
  lap.fetch = std::exchange(slot.fetch, std::nullopt);
  return slot;
}

const Memory& SlotRing::acquire(Visit visit, const std::function<bool()>& meanwhile) {
  static const Memory kNoSlot;
  std::shared_ptr<Stream> stream = device_ != nullptr ? device_->current_stream() : nullptr;
  const auto& layout = store_->layouts()[visit.block];
  Stopwatch::Lap lap{visit, layout ? layout->nbytes() : 0, Moment::now(stream.get())};
  Slot* slot = nullptr;
  if (layout) slot = &await_block(lap, stream.get(), meanwhile);
  if (!stream) lap.granted = Clock::now();
  running_.emplace(std::move(lap), slot, std::move(stream));
  return slot != nullptr ? slot->memory : kNoSlot;
}

void SlotRing::write_back(HostStore& home, std::span<const Region> parts) {
  if (!running_ || running_->slot == nullptr) return;
  auto& [lap, slot, stream] = *running_;
  const Moment& computed = lap.written_from.emplace(Moment::now(stream.get()));
  lap.bytes_written = parts.empty() ? lap.bytes : 0;
  for (const Region& part : parts) lap.bytes_written += part.size;
  const Transfer write = home.write(lap.visit.block, slot->memory, computed.on_device, parts);
  stream ? write.wait_on(*stream) : write.outcome().check();
}

void SlotRing::release() {
  if (!running_) return;
  auto [lap, slot, stream] = std::move(*running_);
  running_.reset();
  const Status marked =
      attempt([&lap = lap, &stream = stream] { lap.ended = Moment::now(stream.get()); });
  if (!marked.ok()) lap.ended.on_device.emplace().set(marked);
  if (slot != nullptr) slot->computed = lap.ended.on_device;
  if (slot != nullptr) prefetch();
  if (!stream) lap.resumed = Clock::now();
  if (marked.ok()) stopwatch_.add(std::move(lap));
}

void SlotRing::discard(size_t block) {
  if (Slot* slot = find(block)) clear(*slot);
}

void SlotRing::change_store(std::shared_ptr<BlockStore> store) {
  for (Slot& slot : slots_) clear(slot);
  store_ = std::move(store);
}

}  // namespace towline
