#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

namespace towline {

/// Computes the 64-bit XXH3 of bytes that come in any number of parts. It detects accidents, not
/// forgeries. The transport verifies transfers with this header on an agent's workers. The pool,
/// groups, ShardedStore and shared decodes use it on their own threads, to verify bytes or to
/// compare them between ranks. Only one thread may use an object at a time.
class Checksum {
 public:
  Checksum();
  ~Checksum();

  void add(std::span<const std::byte> bytes);
  uint64_t value() const;

 private:
  struct HashState;

  std::unique_ptr<HashState> state_;
};

}  // namespace towline
