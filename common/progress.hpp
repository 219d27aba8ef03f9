#pragma once

#include <atomic>
#include <cstdint>

namespace towline {

/// How far a long call has got, in bytes. The call adds to both, and any thread may watch.
struct Progress {
  std::atomic<uint64_t> done = 0;
  std::atomic<uint64_t> total = 0;
};

}  // namespace towline
