#include <algorithm>
#include <utility>

#include <towline/common/debug.hpp>
#include <towline/storage/memory/pinned_ring.hpp>
#include <towline/transport/initiator/connection.hpp>
#include <towline/transport/initiator/pipeline.hpp>

namespace towline {

std::shared_ptr<const Batch> Staging::local_ring(Direction direction, Device& device) {
  return local_ring_.prepared(direction, connection_.route().link(),
                              [&] { return borrow_ring(device, ring_bytes()); });
}

uint64_t Staging::ring_bytes() const {
  const uint64_t on_link = connection_.route().link().chunks_in_flight();
  return std::min(kRingBytes + (on_link + 2) * kChunkBytes, kLargestRingBytes);
}

std::shared_ptr<const Lease> Staging::remote_ring() const {
  const std::scoped_lock lock(mutex_);
  return remote_ring_;
}

void Staging::close() {
  local_ring_.close();
  std::unique_lock lock(mutex_);
  closed_ = true;
  const auto there = std::exchange(remote_ring_, nullptr);
  lock.unlock();
}

void Staging::enqueue(std::shared_ptr<Pipeline> pipeline) {
  (pipeline->is_urgent() ? urgent_ : bulk_).push_back(std::move(pipeline));
  assign_slots();
}

void Staging::release(Region slot) {
  slots_.erase(slot);
  assign_slots();
}

void Staging::assign_slots() {
  using enum RingArea;
  const bool has_bulk =
      std::ranges::any_of(slots_, [](const auto& slot) { return slot.second == kBulk; });
  // Bulk transfers are slowed and never stopped. Until one has a slot, urgent legs keep out of the
  // bulk area.
  const bool starved = !has_bulk && !assign_one_slot(bulk_, kBulk) && !bulk_.empty();
  while (assign_one_slot(urgent_, starved ? kReserve : kAll)) {
  }
  while (assign_one_slot(bulk_, kBulk)) {
  }
}

std::optional<Region> Staging::take_slot(uint64_t size, RingArea area) {
  // Slots start at multiples of this, which also bounds how many there are to search.
  constexpr uint64_t kSpacing = 64 * kKiB;
  const uint64_t bulk_bytes = ring_bytes() - kChunkBytes;
  Region slot{area == RingArea::kReserve ? bulk_bytes : 0, size};
  for (const auto& [taken, whose] : slots_) {
    if (slot.overlaps(taken)) slot.start = align_up(taken.end(), kSpacing);
  }
  if (slot.end() > (area == RingArea::kBulk ? bulk_bytes : ring_bytes())) return std::nullopt;
  slots_.emplace(slot, area);
  return slot;
}

bool Staging::assign_one_slot(Queue& queue, RingArea area) {
  while (!queue.empty() && queue.front()->wanted_slot() == 0) queue.pop_front();
  if (queue.empty()) return false;
  const std::shared_ptr<Pipeline> first = queue.front();
  std::optional<Region> slot;
  const Status fed = attempt([&] {
    if (first->needs_remote_ring() && !remote_ring()) {
      ask_for_ring(first);
      return;
    }
    slot = take_slot(first->wanted_slot(), area);
    if (slot) first->start_leg(*slot);
  });
  if (fed.ok()) return slot.has_value();
  if (slot) slots_.erase(*slot);
  first->fail(fed);
  return true;
}

void Staging::ask_for_ring(const std::shared_ptr<Pipeline>& requester) {
  if (asking_for_ring_) return;
  TOWLINE_TRACE(requester->trace_id, "asking the target for a ring");
  const auto resume = [this, requester](const Status& status) {
    requester->post([this, requester, status] {
      asking_for_ring_ = false;
      if (!status.ok()) requester->fail(status.within("the peer cannot stage its memory"));
      assign_slots();
    });
  };
  const auto on_reply = [this, resume](Status status, const std::string& reply) {
    if (status.ok()) status = attempt([&] { keep_ring(connection_.parse_lease(reply)); });
    // A ring that could not be kept is released by a task of the control loop. This task is queued
    // behind that one, or the next request could pass the release and be refused.
    connection_.runtime().control().post([resume, status] { resume(status); });
  };
  connection_.request(
      RingRequest{connection_.route().chosen_backend(), requester->grant(), ring_bytes()},
      on_reply);
  asking_for_ring_ = true;
}

void Staging::keep_ring(std::shared_ptr<const Lease> ring) {
  if (ring->reachability || ring->layout.nbytes() < ring_bytes())
    throw FormatError("it is no ring");
  const std::scoped_lock lock(mutex_);
  if (closed_) throw CancelledError("the connection was closed");
  remote_ring_.swap(ring);
}

}  // namespace towline
