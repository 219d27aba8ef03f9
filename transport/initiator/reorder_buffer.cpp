#include <utility>

#include <towline/transport/initiator/reorder_buffer.hpp>
#include <towline/transport/initiator/reordering.hpp>

namespace towline {

ReorderBuffer::ReorderBuffer() {
  for (size_t slot = kSlots; slot-- > 0;) free_.push_back({slot * kSlotBytes, kSlotBytes});
}

std::shared_ptr<const Batch> ReorderBuffer::prepared(Direction direction, Link& link) {
  const auto index = static_cast<size_t>(direction);
  const std::scoped_lock preparing(preparing_);
  std::unique_lock lock(mutex_);
  const auto known = prepared_;
  lock.unlock();
  if (known.at(index)) return known.at(index);
  const auto& other = known.at(1 - index);
  const auto made = std::make_shared<Batch>(
      direction, GrantId{}, other ? other->local : Memory(Allocation::create(kSlots * kSlotBytes)),
      Plan());
  link.prepare(*made);
  lock.lock();
  if (!closed_) prepared_.at(index) = made;
  lock.unlock();
  return made;
}

void ReorderBuffer::close() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  const auto dropped = std::exchange(prepared_, {});
  lock.unlock();
}

void ReorderBuffer::enlist(std::shared_ptr<Reordering> transfer) {
  std::unique_lock lock(mutex_);
  waiting_.push_back(std::move(transfer));
  hand_out(std::move(lock));
}

void ReorderBuffer::give_back(Region slot) {
  std::unique_lock lock(mutex_);
  free_.push_back(slot);
  hand_out(std::move(lock));
}

void ReorderBuffer::hand_out(std::unique_lock<std::mutex> lock) {
  if (std::exchange(is_handing_out_, true)) return;
  while (!waiting_.empty() && !free_.empty()) {
    Reordering& first = *waiting_.front();
    const Region slot = free_.back();
    free_.pop_back();
    lock.unlock();
    const bool wants_more = first.fill(slot);
    lock.lock();
    if (!wants_more) waiting_.pop_front();
  }
  is_handing_out_ = false;
}

}  // namespace towline
