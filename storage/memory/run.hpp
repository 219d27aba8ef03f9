#pragma once

#include <cstdint>

namespace towline {

/// A run copies `count` pieces of `size` bytes, evenly spaced on each side. In a plan the two sides
/// are offsets; on a stream they are addresses.
struct Run {
  uint64_t source = 0;
  uint64_t destination = 0;
  uint64_t size = 0;
  uint64_t count = 1;
  uint64_t source_stride = 0;
  uint64_t destination_stride = 0;

  bool operator==(const Run&) const = default;
};

}  // namespace towline
