#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

namespace towline {

/// XXH3 (64 bits) of bytes that come in any number of parts. It finds accidents, not forgeries.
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
