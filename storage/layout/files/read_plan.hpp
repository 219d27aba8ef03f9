#pragma once

#include <atomic>
#include <functional>

#include <towline/common/progress.hpp>
#include <towline/storage/layout/plan.hpp>

namespace towline {

/// Fills host memory with a source's bytes from an offset on. Each call costs a system call or so.
using ReadAt = std::function<void(uint64_t offset, std::span<std::byte> into)>;

/// Carries out a plan whose source is not in memory, and waits for that. Large pieces for the host
/// are read straight to their place. Small ones, and all that goes to a device, are read a window
/// at a time and copied from there. Throws CancelledError if `cancelled` turns true.
void read_plan(const Plan& plan, const ReadAt& source, const Memory& into,
               const std::atomic<bool>& cancelled, Progress* progress);

}  // namespace towline
