#pragma once

#include <algorithm>

#include <towline/common/progress.hpp>
#include <towline/common/wait.hpp>

// The pool's clients and nodes cut long copies into steps with this header, so that a copy can
// report progress and be interrupted. The steps run on the caller's thread.

namespace towline {

/// A step of this size is large enough to cost no speed, and small enough for progress to be seen.
inline constexpr uint64_t kStepBytes = 64 * kMiB;

/// Calls `step(offset, size)` until `bytes` are covered, at most `most` at a time. Between steps it
/// checks the thread's InterruptScope, and adds to `progress` unless that is null.
template <class Step>
void in_steps(uint64_t bytes, Progress* progress, Step step, uint64_t most = kStepBytes) {
  for (uint64_t offset = 0; offset < bytes; offset += most) {
    heed_interrupts();
    const uint64_t size = std::min(most, bytes - offset);
    step(offset, size);
    if (progress != nullptr) progress->done += size;
  }
}

}  // namespace towline
