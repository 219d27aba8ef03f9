#include <utility>

#include <towline/common/codec.hpp>
#include <towline/storage/memory/pinned_ring.hpp>
#include <towline/transport/initiator/connection.hpp>
#include <towline/transport/initiator/lease.hpp>
#include <towline/transport/initiator/pipeline.hpp>

namespace towline {

std::shared_ptr<const Batch> Staging::ring_here(Direction direction, Device& device) {
  const auto index = static_cast<size_t>(direction);
  std::unique_lock lock(mutex_);
  if (ring_here_.at(index)) return ring_here_.at(index);
  lock.unlock();
  const std::scoped_lock making(making_ring_);
  lock.lock();
  const auto known = ring_here_;
  lock.unlock();
  if (known.at(index)) return known.at(index);
  const auto& other = known.at(1 - index);
  const auto made = std::make_shared<Batch>(direction, GrantId{},
                                            other ? other->local : borrow_ring(device), Plan());
  connection_.route().link().prepare(*made);
  lock.lock();
  if (!closed_) ring_here_.at(index) = made;
  return made;
}

std::shared_ptr<const Lease> Staging::ring_there() const {
  const std::scoped_lock lock(mutex_);
  return ring_there_;
}

void Staging::close() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  const auto here = std::exchange(ring_here_, {});
  const auto there = std::exchange(ring_there_, nullptr);
  lock.unlock();
}

void Staging::enlist(std::shared_ptr<Pipeline> pipeline) {
  (pipeline->is_urgent() ? urgent_ : bulk_).push_back(std::move(pipeline));
  feed();
}

void Staging::give_back(Region slot) {
  slots_.give_back(slot);
  feed();
}

void Staging::feed() {
  using enum Slots::Area;
  // Bulk is slowed and never stopped: until it has a slot, urgent legs keep out of its part.
  const bool starved = !slots_.has_bulk() && !feed_one(bulk_, kBulk) && !bulk_.empty();
  while (feed_one(urgent_, starved ? kReserve : kAll)) {
  }
  while (feed_one(bulk_, kBulk)) {
  }
}

bool Staging::feed_one(Queue& queue, Slots::Area area) {
  while (!queue.empty() && queue.front()->wanted_slot() == 0) queue.pop_front();
  if (queue.empty()) return false;
  const std::shared_ptr<Pipeline> first = queue.front();
  std::optional<Region> slot;
  const Status fed = attempt([&] {
    if (first->needs_ring_there() && !ring_there()) {
      ask_for_ring(first);
      return;
    }
    slot = slots_.take(first->wanted_slot(), area);
    if (slot) first->fill(*slot);
  });
  if (fed.ok()) return slot.has_value();
  if (slot) slots_.give_back(*slot);
  first->fail(fed);
  return true;
}

void Staging::ask_for_ring(const std::shared_ptr<Pipeline>& asker) {
  if (asking_for_ring_) return;
  const std::string body =
      Encoder().put_string(connection_.route().chosen_backend()).put(asker->grant()).take();
  const auto resume = [this, asker](const Status& status) {
    asker->post([this, asker, status] {
      asking_for_ring_ = false;
      if (!status.ok()) asker->fail(status.within("the peer cannot stage its memory"));
      feed();
    });
  };
  connection_.request(MessageKind::kRing, body,
                      [this, resume](Status status, const std::string& reply) {
                        if (status.ok())
                          status = attempt([&] { keep_ring(parse_lease(connection_, reply)); });
                        // A ring that could not be kept is released by a task of the control loop.
                        // This goes behind that, or the next request could pass it and be refused.
                        connection_.runtime().control().post([resume, status] { resume(status); });
                      });
  asking_for_ring_ = true;
}

void Staging::keep_ring(std::shared_ptr<const Lease> ring) {
  if (ring->reachability || ring->layout.nbytes() < kRingBytes) throw FormatError("it is no ring");
  const std::scoped_lock lock(mutex_);
  if (closed_) throw CancelledError("the connection was closed");
  ring_there_.swap(ring);
}

}  // namespace towline
