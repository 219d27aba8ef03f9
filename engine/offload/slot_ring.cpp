#include <algorithm>
#include <utility>

#include <towline/engine/offload/slot_ring.hpp>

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

SlotRing::Moment SlotRing::Moment::now(Stream* stream) {
  if (stream == nullptr) return {Clock::now()};
  return {Clock::now(), Event::record(*stream)};
}

Clock::time_point SlotRing::Moment::time() const {
  return on_device ? on_device->ended_at().value_or(on_host) : on_host;
}

SlotRing::SlotRing(std::shared_ptr<BlockStore> store, size_t slots, Device* device)
    : store_(std::move(store)),
      device_(device),
      forecast_(streamed_blocks(store_->layouts())),
      timeline_(store_->layouts().size()) {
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
  if (slot.computed && slot.computed->done() && !slot.computed->outcome().ok()) {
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

SlotRing::Slot& SlotRing::await_block(Use& use, Stream* stream,
                                      const std::function<bool()>& meanwhile) {
  // A prefetch that failed earlier says nothing about the store as it is now.
  for (Slot& slot : slots_) {
    if (slot.fetch && slot.fetch->arrival.done() && !slot.fetch->arrival.outcome().ok()) {
      clear(slot);
    }
  }
  forecast_.note(use.visit);
  forecast_.look_ahead(slots_.size(), upcoming_);
  window_.assign(1, use.visit.block);
  for (const size_t block : upcoming_) {
    if (block != use.visit.block && window_.size() < slots_.size()) window_.push_back(block);
  }
  Slot& slot = fetch(use.visit.block, window_);
  fetch_ahead(window_);

  if (!slot.fetch) {
    // It was waited for at its first use, but perhaps by another stream.
    if (slot.computed && stream != nullptr) slot.computed->wait_on(*stream);
    return slot;
  }
  const Transfer& arrival = slot.fetch->arrival;
  if (meanwhile && !arrival.done() && meanwhile()) {
    while (!arrival.done() && meanwhile()) continue;
    use.worked = Moment::now(stream);
  }
  stream != nullptr ? arrival.wait_on(*stream) : arrival.wait();
  use.fetch = std::exchange(slot.fetch, std::nullopt);
  return slot;
}

const Memory& SlotRing::acquire(Visit visit, const std::function<bool()>& meanwhile) {
  static const Memory kNoSlot;
  std::shared_ptr<Stream> stream = device_ != nullptr ? device_->current_stream() : nullptr;
  Use use{visit, Moment::now(stream.get())};
  Slot* slot = nullptr;
  if (store_->layouts()[visit.block]) slot = &await_block(use, stream.get(), meanwhile);
  if (!stream) use.granted = Clock::now();
  running_.emplace(std::move(use), slot, std::move(stream));
  return slot != nullptr ? slot->memory : kNoSlot;
}

void SlotRing::write_back(HostStore& home) {
  if (!running_ || running_->slot == nullptr) return;
  auto& [use, slot, stream] = *running_;
  use.written_from = Moment::now(stream.get());
  const Transfer write = home.write(use.visit.block, slot->memory);
  stream ? write.wait_on(*stream) : write.outcome().check();
}

void SlotRing::release() {
  if (!running_) return;
  auto [use, slot, stream] = std::move(*running_);
  running_.reset();
  const Status marked =
      attempt([&use = use, &stream = stream] { use.ended = Moment::now(stream.get()); });
  if (!marked.ok()) use.ended.on_device.emplace().set(marked);
  if (slot != nullptr) slot->computed = use.ended.on_device;
  if (stream) {
    if (marked.ok()) uncounted_.push_back(std::move(use));
    timeline();
  } else {
    count(use);
  }
  if (slot != nullptr) prefetch();
}

void SlotRing::discard(size_t block) {
  if (Slot* slot = find(block)) clear(*slot);
}

void SlotRing::change_store(std::shared_ptr<BlockStore> store) {
  for (Slot& slot : slots_) clear(slot);
  store_ = std::move(store);
}

const Timeline& SlotRing::timeline() {
  const auto is_over = [](const Use& use) {
    return use.ended.has_come() && (!use.fetch || use.fetch->arrival.done());
  };
  for (; !uncounted_.empty() && is_over(uncounted_.front()); uncounted_.pop_front()) {
    count(uncounted_.front());
  }
  return timeline_;
}

void SlotRing::count(const Use& use) {
  using enum Timeline::Activity;
  const size_t block = use.visit.block;
  const uint64_t bytes = store_->layouts()[block] ? store_->layouts()[block]->nbytes() : 0;
  Clock::time_point started = use.granted;
  if (const std::optional<Fetch>& fetch = use.fetch) {
    const auto opened = fetch->gate ? fetch->gate->ended_at() : std::nullopt;
    const auto began = std::max({fetch->queued, opened.value_or(fetch->queued), last_arrival_});
    last_arrival_ = std::max(began, fetch->arrival.ended_at().value_or(began));
    timeline_.add({kTransfer, block, began, last_arrival_, bytes});
    started = std::max(started, last_arrival_);
  }

  // A device's times are learnt by polling, and so may come slightly out of order.
  last_end_ = std::max(last_end_, use.asked.time());
  const auto until = [&](Clock::time_point end, Timeline::Activity activity, uint64_t size = 0) {
    const auto begin = std::exchange(last_end_, std::max(last_end_, end));
    timeline_.add({activity, block, begin, last_end_, size});
  };
  if (use.worked) until(use.worked->time(), kDeferred);
  if (started > last_end_) until(started, kStall);
  until(use.written_from.value_or(use.ended).time(),
        use.visit.phase == Phase::kForward ? kForward : kBackward);
  if (use.written_from) until(use.ended.time(), kWriteBack, bytes);
}

}  // namespace towline
