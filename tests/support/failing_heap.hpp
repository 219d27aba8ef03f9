#pragma once

#include <cstdint>
#include <functional>

// This injects faults into the allocations of C++ code on any thread: into `new`, and into the
// recycler, whose cache would hide most of them.

namespace towline::test {

/// While this object lives, some allocations throw std::bad_alloc. Only one may exist at a time.
class FailingHeap {
 public:
  static constexpr uint64_t kAll = UINT64_MAX;

  /// Lets `spared` allocations pass, and fails the next `count`. With a `thread`, it sees only the
  /// threads of that name.
  FailingHeap(uint64_t spared, uint64_t count, const char* thread = nullptr);
  FailingHeap(const FailingHeap&) = delete;
  FailingHeap& operator=(const FailingHeap&) = delete;
  ~FailingHeap() { mend(); }

  /// Ends the faults, and returns true if any allocation failed.
  static bool mend();
};

/// Has this thread call `pause`, which must live until then, before its next allocation.
void before_next_allocation(const std::function<void()>& pause);

}  // namespace towline::test
