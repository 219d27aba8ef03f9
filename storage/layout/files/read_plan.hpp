#pragma once

#include <atomic>
#include <functional>

#include <towline/common/progress.hpp>
#include <towline/storage/layout/plan.hpp>

// This header reads files into memory of any kind. `Checkpoint::read` calls it, and it blocks that
// caller's thread.

namespace towline {

/// Fills host memory with a source's bytes from an offset on. Each call costs about one system
/// call. Several threads may call it at once.
using ReadAt = std::function<void(uint64_t offset, std::span<std::byte> into)>;

/// Carries out a plan whose source is not in memory, and waits for it. Large pieces for the host
/// are read straight to their place. Small pieces, and everything that goes to a device, are read
/// into a bounce buffer and copied from there. Throws CancelledError if `cancelled` turns true.
void read_plan(const Plan& plan, const ReadAt& source, const Memory& into,
               const std::atomic<bool>& cancelled, Progress* progress);

}  // namespace towline
