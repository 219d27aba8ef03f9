#pragma once

#include <towline/storage/layout/strided_copy.hpp>

namespace towline {

/// Makes a copy between two host memories, in tiles that stay in the cache.
void copy_strided(const StridedCopy& copy, const Memory& source, const Memory& destination);

}  // namespace towline
