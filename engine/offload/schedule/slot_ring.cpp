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
      predictor_(streamed_blocks(store_->layouts())),
      timer_(store_->layouts().size()) {
  const std::vector<size_t> blocks = streamed_blocks(store_->layouts());
  if (slots == 0 && !blocks.empty()) throw InvalidArgumentError("streaming takes a slot");
  uint64_t largest = 0;
  for (const size_t block : blocks) largest = std::max(largest, store_->layouts()[block]->nbytes());
  while (slots_.size() < std::min(slots, blocks.size())) {
    slots_.push_back({Memory(Allocation::create(largest, Location::on(device)))});
  }
  predictor_.look_ahead(slots_.size(), upcoming_);
}

SlotRing::~SlotRing() {
  upcoming_.clear();
  release();
  for (BlockSlot& slot : slots_) clear(slot);
  for (const BlockSlot& slot : slots_) {
    if (slot.computed) static_cast<void>(slot.computed->outcome());
  }
}

void SlotRing::clear(BlockSlot& slot) {
  // A fetch that a run has used may still be queued on a device. It needs no cancelling, since the
  // slot's next fetch comes after that run's compute.
  if (slot.fetch) slot.fetch->transfer.cancel();
  slot.fetch.reset();
  slot.block.reset();
}

SlotRing::BlockSlot* SlotRing::find(size_t block) {
  const auto found = std::ranges::find(slots_, std::optional(block), &BlockSlot::block);
  return found == slots_.end() ? nullptr : &*found;
}

/// Returns the slot of `block`, which is one of `window`. If the block has no slot, this starts a
/// fetch into an empty slot, or else into the slot of a block outside `window`.
SlotRing::BlockSlot& SlotRing::fetch(size_t block, std::span<const size_t> window) {
  if (BlockSlot* found = find(block)) return *found;
  BlockSlot& slot = *std::ranges::min_element(slots_, {}, [&](const BlockSlot& each) {
    return !each.block ? 0 : std::ranges::find(window, *each.block) == window.end() ? 1 : 2;
  });
  clear(slot);
  // If the end of compute could not be marked, the fetch still comes after this thread's stream.
  if (slot.computed && slot.computed->failed()) slot.computed.reset();
  const auto queued = Clock::now();
  slot.fetch.emplace(store_->fetch(block, slot.memory, slot.computed), queued, slot.computed);
  slot.block = block;
  return slot;
}

void SlotRing::fetch_ahead(std::span<const size_t> window) try {
  for (const size_t block : window) fetch(block, window);
} catch (const Error&) {  // NOLINT(bugprone-empty-catch): `acquire` tries again, and reports it.
}

SlotRing::BlockSlot& SlotRing::await_block(BlockTimer::RunTimes& times, Stream* stream,
                                           const std::function<bool()>& idle_work) {
  // A prefetch that failed earlier is tried again, since the store may have recovered.
  for (BlockSlot& slot : slots_) {
    if (slot.fetch && slot.fetch->transfer.failed()) clear(slot);
  }
  predictor_.record(times.run);
  predictor_.look_ahead(slots_.size(), upcoming_);
  window_.assign(1, times.run.block);
  for (const size_t block : upcoming_) {
    if (block != times.run.block && window_.size() < slots_.size()) window_.push_back(block);
  }
  BlockSlot& slot = fetch(times.run.block, window_);
  fetch_ahead(window_);

  if (!slot.fetch) {
    // The block's first use waited for the fetch, but that use may have been on another stream.
    if (slot.computed && stream != nullptr) slot.computed->wait_on(*stream);
    return slot;
  }
  const Transfer& transfer = slot.fetch->transfer;
  if (idle_work && !transfer.done() && idle_work()) {
    while (!transfer.done() && idle_work()) continue;
    times.idle_work_ended = StreamTime::now(stream);
  }
  stream != nullptr ? transfer.wait_on(*stream) : transfer.wait();
  times.fetch = std::exchange(slot.fetch, std::nullopt);
  return slot;
}

const Memory& SlotRing::acquire(BlockRun run, const std::function<bool()>& idle_work) {
  static const Memory kNoSlot;
  std::shared_ptr<Stream> stream = device_ != nullptr ? device_->current_stream() : nullptr;
  const auto& layout = store_->layouts()[run.block];
  BlockTimer::RunTimes times{run, layout ? layout->nbytes() : 0, StreamTime::now(stream.get())};
  BlockSlot* slot = layout ? &await_block(times, stream.get(), idle_work) : nullptr;
  if (!stream) times.ready = Clock::now();
  acquired_.emplace(std::move(times), slot, std::move(stream));
  return slot != nullptr ? slot->memory : kNoSlot;
}

void SlotRing::write_back(HostStore& store, std::span<const Region> parts) {
  if (!acquired_ || acquired_->slot == nullptr) return;
  auto& [times, slot, stream] = *acquired_;
  const StreamTime& computed = times.write_back_began.emplace(StreamTime::now(stream.get()));
  times.bytes_written = parts.empty() ? times.bytes : 0;
  for (const Region& part : parts) times.bytes_written += part.size;
  const Transfer write = store.write(times.run.block, slot->memory, computed.on_device, parts);
  stream ? write.wait_on(*stream) : write.outcome().check();
}

void SlotRing::release() {
  if (!acquired_) return;
  auto [times, slot, stream] = std::move(*acquired_);
  acquired_.reset();
  const Status marked =
      attempt([&times = times, &stream = stream] { times.ended = StreamTime::now(stream.get()); });
  if (!marked.ok()) times.ended.on_device.emplace().set(marked);
  if (slot != nullptr) slot->computed = times.ended.on_device;
  if (slot != nullptr) prefetch();
  if (!stream) times.resumed = Clock::now();
  if (marked.ok()) timer_.add(std::move(times));
}

void SlotRing::discard(size_t block) {
  if (BlockSlot* slot = find(block)) clear(*slot);
}

void SlotRing::change_store(std::shared_ptr<BlockStore> store) {
  for (BlockSlot& slot : slots_) clear(slot);
  store_ = std::move(store);
}

}  // namespace towline
