#pragma once

#include <atomic>
#include <cstdint>

namespace towline {

/// Counts how far a long call has got, in bytes. The call adds to both counters, and any thread may
/// read them.
struct Progress {
  std::atomic<uint64_t> done = 0;
  std::atomic<uint64_t> total = 0;
};

}  // namespace towline
