#pragma once

#include <towline/common/units.hpp>

namespace towline {

/// Returns true if a request of `bytes` goes ahead of bulk transfers when its caller has not
/// chosen. TransferSpec asks this for each transfer, and any thread may call it. Code that splits
/// one request into several transfers must ask about the whole, so that bulk work cannot jump the
/// queue in small pieces.
constexpr bool is_urgent_by_default(uint64_t bytes) { return bytes <= 4 * kMiB; }

}  // namespace towline
