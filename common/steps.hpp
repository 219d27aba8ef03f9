#pragma once

#include <algorithm>

#include <towline/common/progress.hpp>
#include <towline/common/wait.hpp>

namespace towline {

/// Large enough to cost no speed, and small enough for progress to be seen.
inline constexpr uint64_t kStepBytes = 64 * kMiB;

/// Calls `step(offset, size)` until `bytes` are covered, at most `most` at a time. In between it
/// heeds interrupts, and adds to any `progress`.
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
