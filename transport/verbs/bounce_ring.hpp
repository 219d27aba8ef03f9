#pragma once

#include <towline/transport/verbs/device.hpp>

namespace towline::verbs {

/// Registered memory that small tensors are copied through, which costs less than a registration
/// each. Space is freed in the order that it was taken. One thread at a time.
class BounceRing {
 public:
  /// Allocations of at most this size are bounced.
  static constexpr uint64_t kThreshold = 64 * kKiB;

  struct Space {
    std::span<std::byte> bytes;
    uint32_t key = 0;
  };

  explicit BounceRing(Device& device);

  /// At most `wanted` bytes; none when the ring is full.
  Space take(uint64_t wanted);
  /// Frees the oldest `size` bytes.
  void free(uint64_t size) { freed_ += size; }

 private:
  Memory memory_;
  RegisteredMemory registered_;
  uint64_t taken_ = 0;
  uint64_t freed_ = 0;
};

}  // namespace towline::verbs
