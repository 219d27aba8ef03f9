#pragma once

#include <towline/common/units.hpp>

namespace towline {

/// Whether a request of `bytes` passes bulk transfers, unless its caller says otherwise. Code that
/// splits one request into several transfers asks about the whole, so that bulk work cannot jump
/// the queue in small pieces.
constexpr bool is_urgent_by_default(uint64_t bytes) { return bytes <= 4 * kMiB; }

}  // namespace towline
