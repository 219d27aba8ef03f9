#pragma once

#include <towline/storage/memory/device.hpp>
#include <towline/storage/memory/memory.hpp>

namespace towline {

/// The ring that an owner lends to one peer. It starts as zeros, since the peer can read all of it.
class SessionRing : public std::enable_shared_from_this<SessionRing> {
 public:
  /// Pinned for `device`, unless that is null. May block.
  explicit SessionRing(Device* device);

  /// It keeps this ring alive.
  Memory memory();
  /// Pins a ring that was made for a grant in host memory. On the device thread.
  void pin_for(Device& device);

 private:
  std::shared_ptr<Allocation> pages_;
  bool is_pinned_;
  std::shared_ptr<const void> late_pin_;
};

}  // namespace towline
