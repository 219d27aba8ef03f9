#include <utility>

#include <towline/transport/initiator/reorder_buffer.hpp>
#include <towline/transport/initiator/reordering.hpp>

namespace towline {

ReorderBuffer::ReorderBuffer() {
  for (size_t slot = kSlots; slot-- > 0;) free_.push_back({slot * kSlotBytes, kSlotBytes});
}

void ReorderBuffer::enqueue(std::shared_ptr<Reordering> transfer) {
  std::unique_lock lock(mutex_);
  waiting_.push_back(std::move(transfer));
  assign_slots(std::move(lock));
}

void ReorderBuffer::release(Region slot) {
  std::unique_lock lock(mutex_);
  free_.push_back(slot);
  assign_slots(std::move(lock));
}

void ReorderBuffer::assign_slots(std::unique_lock<std::mutex> lock) {
  if (std::exchange(is_assigning_, true)) return;
  while (!waiting_.empty() && !free_.empty()) {
    Reordering& first = *waiting_.front();
    const Region slot = free_.back();
    free_.pop_back();
    lock.unlock();
    const bool wants_more = first.start_leg(slot);
    lock.lock();
    if (!wants_more) waiting_.pop_front();
  }
  is_assigning_ = false;
}

}  // namespace towline
