#pragma once

#include <algorithm>

#include <towline/transport/backend/backend.hpp>

// A backend whose keys confine a peer calls this from `Backend::export_memory`, on a worker.

namespace towline {

/// The `ExportedKeys::obstacle` of a grant for which `keyed_regions` returns nothing.
inline constexpr std::string_view kTooManyGaps =
    "its strides leave too many gaps for each piece to have a key";

/// Returns, in order, the offsets that a grant's keys should cover. Returns nothing if it costs
/// less for the target to gather the grant's pieces than to register each of them.
inline std::optional<std::vector<Region>> keyed_regions(const GrantedMemory& granted) {
  // A key covers one range, and each registration is charged for whole pages.
  constexpr uint64_t kFewPieces = 256;
  constexpr uint64_t kLeastBytesPerKey = kMiB;
  const uint64_t size = granted.memory.size();
  // Keys that outlive a grant do not confine the peer anyway, so they need not avoid its gaps.
  if (!granted.footprint || !granted.lifetime) return std::vector<Region>{{0, size}};
  return granted.footprint->pieces(size, std::max(kFewPieces, size / kLeastBytesPerKey));
}

}  // namespace towline
