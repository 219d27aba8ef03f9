#pragma once

#include <deque>

#include <towline/transport/backends/verbs/device.hpp>
#include <towline/transport/io/reserve.hpp>

namespace towline::verbs {

/// The registered blocks that all of a port's bounce rings draw on. The pool grows to the most that
/// were ever in use at once, so idle peers pin nothing. It belongs to the port's posting thread.
class BouncePool {
 public:
  struct BounceBlock {
    std::span<std::byte> bytes;
    const RegisteredMemory* registered;
  };

  explicit BouncePool(VerbsDevice& device) : device_(device) {}

  /// Throws when it has to grow and cannot register.
  BounceBlock take();
  void give_back(const BounceBlock& block) { free_.push_back(block); }

 private:
  VerbsDevice& device_;
  std::deque<std::pair<Memory, RegisteredMemory>> slabs_;
  std::vector<BounceBlock> free_;
};

/// A ring of registered memory through which one `SendQueue` copies small tensors, which costs less
/// than registering each. Space is freed in the order in which it was taken. It belongs to the
/// port's posting thread.
class BounceRing {
 public:
  struct BounceSpace {
    std::span<std::byte> bytes;
    uint32_t key = 0;
  };

  explicit BounceRing(BouncePool& pool) : pool_(pool) {}

  /// Takes at most `wanted` bytes. The result is empty when the ring is full.
  BounceSpace take(uint64_t wanted);
  /// Frees the oldest `size` bytes.
  void free(uint64_t size);
  /// Frees everything. The NIC must be done with it.
  void clear();

 private:
  BouncePool& pool_;
  std::pmr::deque<BouncePool::BounceBlock> blocks_{reserve()};
  /// Both counts are in bytes from the start of the first block.
  uint64_t taken_ = 0;
  uint64_t freed_ = 0;
};

}  // namespace towline::verbs
