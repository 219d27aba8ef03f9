#pragma once

#include <array>

#include <towline/storage/memory/device.hpp>

namespace towline::cuda {

/// Two of these can be compared if they are of equally many bytes that are equally aligned.
using Sums = std::array<uint64_t, 256>;

/// Has a GPU read `bytes` in the order of one of its streams, and put their checksum in `sums`,
/// which must be pinned. Some of the words may be left as they are, but always the same ones.
void queue_checksum(Region bytes, Sums& sums, Stream& stream);

}  // namespace towline::cuda
