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
      listed_(streamed_blocks(store_->layouts())),
      predictor_(listed_),
      timer_(store_->layouts().size()) {
  if (slots == 0 && !listed_.empty()) throw InvalidArgumentError("streaming takes a slot");
  uint64_t largest = 0;
  for (const size_t block : listed_)
    largest = std::max(largest, store_->layouts()[block]->nbytes());
  while (slots_.size() < std::min(slots, listed_.size())) {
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

/// The blocks take the slots in turn. If the last would then share the first's slot, it takes the
/// second where there is a third, so that a pass's end can overlap the next one's first fetch.
size_t SlotRing::home_of(size_t block) const {
  const size_t position = std::ranges::lower_bound(listed_, block) - listed_.begin();
  const size_t turn = position % slots_.size();
  return turn == 0 && position + 1 == listed_.size() && slots_.size() > 2 ? 1 : turn;
}

size_t SlotRing::listed_after(size_t block) const {
  const auto next = std::ranges::upper_bound(listed_, block);
  return next == listed_.end() ? listed_.front() : *next;
}

/// Returns true if the block's home holds a block that comes before it in `window`, as happens
/// between two passes in the listed order. The fetch then waits, so that the block keeps its
/// address. In any other order it takes another slot, or it could wait in every turn.
bool SlotRing::must_wait_for_home(size_t block, std::span<const size_t> window) const {
  const std::optional<size_t>& occupant = slots_[home_of(block)].block;
  if (!is_in_listed_order_ || !occupant || home_of(*occupant) != home_of(block)) return false;
  const auto first = std::ranges::find(window, *occupant);
  const auto last = std::ranges::find(window, block);
  const auto breaks_order = [&](size_t one, size_t next) { return next != listed_after(one); };
  return first < last && std::adjacent_find(first, last + 1, breaks_order) == last + 1;
}

/// Returns the slot of `block`, which is one of `window`. If the block has no slot, this starts a
/// fetch into one that holds no block of `window`: its home if it can, or else an empty one.
SlotRing::BlockSlot& SlotRing::fetch(size_t block, std::span<const size_t> window) {
  if (BlockSlot* found = find(block)) return *found;
  const BlockSlot* home = &slots_[home_of(block)];
  BlockSlot& slot = *std::ranges::min_element(slots_, {}, [&](const BlockSlot& each) {
    const bool is_needed = each.block && std::ranges::find(window, *each.block) != window.end();
    return std::tuple(is_needed, &each != home, each.block.has_value());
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
  for (const size_t block : window) {
    if (find(block) == nullptr && must_wait_for_home(block, window)) return;
    fetch(block, window);
  }
} catch (const Error&) {  // NOLINT(bugprone-empty-catch): `acquire` tries again, and reports it.
}

SlotRing::BlockSlot& SlotRing::await_block(BlockTimer::RunTimes& times, Stream* stream,
                                           const std::function<bool()>& idle_work) {
  // A prefetch that failed earlier is tried again, since the store may have recovered.
  for (BlockSlot& slot : slots_) {
    if (slot.fetch && slot.fetch->transfer.failed()) clear(slot);
  }
  const size_t block_before = std::exchange(last_block_, times.run.block);
  is_in_listed_order_ = times.run.block == listed_after(block_before);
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

void SlotRing::hand_over_to_graphs(HostStore& store) {
  if (graph_) return;
  for (BlockSlot& slot : slots_) clear(slot);
  for (const BlockSlot& slot : slots_) {
    if (slot.computed) static_cast<void>(slot.computed->outcome());
  }
  std::vector<Memory> homes(store_->layouts().size());
  for (const size_t block : listed_) homes[block] = slots_[home_of(block)].memory;
  graph_.emplace(store, std::move(homes), *device_);
}

const Memory& SlotRing::acquire_for_graphs(BlockRun run, GraphSchedule& graph) {
  std::shared_ptr<Stream> stream = device_->current_stream();
  const bool is_captured = stream->capture().has_value();
  const auto& layout = store_->layouts()[run.block];
  BlockTimer::RunTimes times{run, layout ? layout->nbytes() : 0,
                             StreamTime::now(is_captured ? nullptr : stream.get())};
  const Memory& slot = graph.acquire(run, *stream);
  auto& acquired = acquired_.emplace(std::move(times), nullptr, std::move(stream), is_captured);
  if (layout && !is_captured) {
    const StreamTime& requested = acquired.times.requested;
    acquired.times.fetch.emplace(Transfer(Event::record(*acquired.stream), {}), requested.on_host,
                                 requested.on_device);
  }
  return slot;
}

const Memory& SlotRing::acquire(BlockRun run, const std::function<bool()>& idle_work) {
  static const Memory kNoSlot;
  if (graph_) return acquire_for_graphs(run, *graph_);
  std::shared_ptr<Stream> stream = device_ != nullptr ? device_->current_stream() : nullptr;
  const auto& layout = store_->layouts()[run.block];
  BlockTimer::RunTimes times{run, layout ? layout->nbytes() : 0, StreamTime::now(stream.get())};
  BlockSlot* slot = layout ? &await_block(times, stream.get(), idle_work) : nullptr;
  if (!stream) times.ready = Clock::now();
  acquired_.emplace(std::move(times), slot, std::move(stream));
  return slot != nullptr ? slot->memory : kNoSlot;
}

void SlotRing::write_back(HostStore& store, std::span<const Region> parts) {
  if (!acquired_ || acquired_->times.bytes == 0) return;
  auto& [times, slot, stream, is_captured] = *acquired_;
  const StreamTime& computed =
      times.write_back_began.emplace(StreamTime::now(is_captured ? nullptr : stream.get()));
  times.bytes_written = parts.empty() ? times.bytes : 0;
  for (const Region& part : parts) times.bytes_written += part.size;
  if (graph_) return graph_->write_back(times.run.block, *stream, parts);
  const Transfer write = store.write(times.run.block, slot->memory, computed.on_device, parts);
  stream ? write.wait_on(*stream) : write.outcome().check();
}

void SlotRing::release() {
  if (!acquired_) return;
  auto [times, slot, stream, is_captured] = std::move(*acquired_);
  acquired_.reset();
  // A device that has failed says so at its next use, and a capture that has failed at its end.
  if (graph_) static_cast<void>(attempt([&, &on = stream] { graph_->release(*on); }));
  if (is_captured) return;
  const Status marked =
      attempt([&times = times, &stream = stream] { times.ended = StreamTime::now(stream.get()); });
  if (!marked.ok()) times.ended.on_device.emplace().set(marked);
  if (slot != nullptr) slot->computed = times.ended.on_device;
  if (slot != nullptr) prefetch();
  if (!stream) times.resumed = Clock::now();
  if (marked.ok()) timer_.add(std::move(times));
}

void SlotRing::discard(size_t block) {
  if (graph_) graph_->discard();
  if (BlockSlot* slot = find(block)) clear(*slot);
}

void SlotRing::change_store(std::shared_ptr<BlockStore> store) {
  for (BlockSlot& slot : slots_) clear(slot);
  store_ = std::move(store);
}

}  // namespace towline
