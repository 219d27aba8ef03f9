#pragma once

#include <towline/common/units.hpp>
#include <towline/storage/memory/device.hpp>
#include <towline/storage/memory/memory.hpp>

namespace towline {

/// The most that one stage of a pipeline handles at a time. A bus moves it in about 100 µs, which
/// dwarfs the cost of a step, and the first and last stages of a transfer overlap with nothing.
inline constexpr uint64_t kChunkBytes = 4 * kMiB;
/// Three stages at work, a chunk that waits between two, and room for an urgent one.
inline constexpr uint64_t kRingBytes = 5 * kChunkBytes;

/// `kRingBytes` of pinned memory, with any contents. Pinning is slow and unpinning waits for the
/// device, so a ring that is dropped is kept for the next caller, up to a limit. From any thread.
Memory borrow_ring(Device& device);

}  // namespace towline
