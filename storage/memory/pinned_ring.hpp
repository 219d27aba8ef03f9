#pragma once

#include <towline/common/units.hpp>
#include <towline/storage/memory/device.hpp>
#include <towline/storage/memory/memory.hpp>

// A pinned ring is the bounce buffer between a device and memory that the device cannot reach. The
// blocking copies, `read_plan`, and the transport's Staging and SessionRing borrow rings here, from
// any thread.

namespace towline {

/// One stage of a pipeline handles at most this many bytes at a time. A bus moves them in about 100
/// µs, which dwarfs the cost of a step. A larger chunk would lengthen the first and last stages of
/// a transfer, which overlap with nothing.
inline constexpr uint64_t kChunkBytes = 4 * kMiB;
/// A blocking copy's ring has five slots, which keep both of its stages at work. A connection's
/// ring has more, as its link needs.
inline constexpr uint64_t kRingBytes = 5 * kChunkBytes;
inline constexpr uint64_t kLargestRingBytes = 4 * kRingBytes;

/// Returns pinned memory, with arbitrary contents. Pinning is slow and unpinning waits for the
/// device, so a ring that is dropped is kept for the next caller, up to a limit.
Memory borrow_ring(Device& device, uint64_t size = kRingBytes);

}  // namespace towline
