#pragma once

#include <cstring>

#include <towline/common/background.hpp>
#include <towline/storage/memory/pinned_ring.hpp>

namespace towline {

/// The staging ring that a target gives to one initiator. It starts as zeros, since the initiator
/// can read all of it. Session creates it on a worker, and copies through it on the device thread.
class SessionRing : public std::enable_shared_from_this<SessionRing> {
 public:
  /// Creates a ring that is pinned for `device`, unless that is null. It may block.
  SessionRing(Device* device, uint64_t size)
      : pages_(device != nullptr ? borrow_ring(*device, size).spans().front().owner
                                 : Allocation::create(size)),
        is_pinned_(device != nullptr) {
    // A ring from the pool still holds the bytes that its last user moved.
    if (is_pinned_) std::memset(pages_->data(), 0, pages_->size());
  }

  /// Returns the ring's memory, which keeps the ring alive.
  Memory memory() { return Memory(std::shared_ptr<Allocation>(shared_from_this(), pages_.get())); }

  /// Pins a ring that was created for a grant in host memory. It runs on the device thread.
  void pin_for(Device& device) {
    if (is_pinned_) return;
    // A pair destroys its second member first, so the pages are unpinned before they are unmapped.
    using Pinned = std::pair<std::shared_ptr<Allocation>, std::shared_ptr<void>>;
    late_pin_ = slow_to_free(std::make_shared<Pinned>(pages_, device.pin(pages_->region())));
    is_pinned_ = true;
  }

 private:
  std::shared_ptr<Allocation> pages_;
  bool is_pinned_;
  std::shared_ptr<const void> late_pin_;
};

}  // namespace towline
