#pragma once

#include <towline/storage/memory/device.hpp>
#include <towline/storage/memory/memory.hpp>

namespace towline {

/// The staging ring that a target gives to one initiator. It starts as zeros, since the initiator
/// can read all of it. Session creates it on a worker, and copies through it on the device thread.
class SessionRing : public std::enable_shared_from_this<SessionRing> {
 public:
  /// Creates a ring that is pinned for `device`, unless that is null. It may block.
  explicit SessionRing(Device* device);

  /// Returns the ring's memory, which keeps the ring alive.
  Memory memory();
  /// Pins a ring that was created for a grant in host memory. It runs on the device thread.
  void pin_for(Device& device);

 private:
  std::shared_ptr<Allocation> pages_;
  bool is_pinned_;
  std::shared_ptr<const void> late_pin_;
};

}  // namespace towline
