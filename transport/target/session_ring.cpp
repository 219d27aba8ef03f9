#include <cstring>

#include <towline/common/background.hpp>
#include <towline/storage/memory/pinned_ring.hpp>
#include <towline/transport/target/session_ring.hpp>

namespace towline {

SessionRing::SessionRing(Device* device)
    : pages_(device != nullptr ? borrow_ring(*device).spans().front().owner
                               : Allocation::create(kRingBytes)),
      is_pinned_(device != nullptr) {
  // A ring from the pool still holds the bytes that its last user moved.
  if (is_pinned_) std::memset(pages_->data(), 0, pages_->size());
}

Memory SessionRing::memory() {
  return Memory(std::shared_ptr<Allocation>(shared_from_this(), pages_.get()));
}

void SessionRing::pin_for(Device& device) {
  if (is_pinned_) return;
  // A pair destroys its second member first, so the pages are unpinned before they are unmapped.
  late_pin_ =
      slow_to_free(std::make_shared<std::pair<std::shared_ptr<Allocation>, std::shared_ptr<void>>>(
          pages_, device.pin(pages_->region())));
  is_pinned_ = true;
}

}  // namespace towline
