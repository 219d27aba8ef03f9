#pragma once

#include <towline/storage/layout/strided_copy.hpp>

namespace towline {

/// Carries out a strided copy between two host memories, in tiles that stay in the cache.
/// `copy_now` and the transport's reordering call it, and it runs on their thread.
void copy_strided(const StridedCopy& copy, const Memory& source, const Memory& destination);

}  // namespace towline
