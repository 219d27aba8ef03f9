#pragma once

#include <array>

#include <towline/storage/memory/device.hpp>

// This header checksums GPU memory without copying it to the host. DeviceWriteDetector uses it to
// detect writes to a tensor. Any thread may call it.

namespace towline::cuda {

/// The partial sums that make up a checksum. Two checksums are comparable only if their regions
/// have the same size and alignment.
using Sums = std::array<uint64_t, 256>;

/// Queues a kernel on `stream` that puts the checksum of `bytes` in `sums`, which must be pinned.
/// The kernel may leave some words of `sums` unwritten, but always the same ones for a given size.
void queue_checksum(Region bytes, Sums& sums, Stream& stream);

}  // namespace towline::cuda
