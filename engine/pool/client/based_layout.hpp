#pragma once

#include <towline/storage/layout/layout.hpp>

namespace towline::pooling {

/// The layout of a version that replaces some of another's tensors.
struct BasedLayout {
  Layout layout;
  /// The number of entries that are tensors. The base's attachments follow them.
  uint64_t tensors;
  /// The ranges that begin with the bytes that the base has at the same offsets.
  std::vector<Region> kept;
};

/// Lays `given` over `base`, whose first `base_tensors` entries are tensors. What is not replaced
/// keeps its offset. A tensor takes the place of the one that it replaces if it fits that exactly,
/// and otherwise the first hole that has room. Names that are tied in the base stay tied, unless
/// they are given apart. `publish_parts` calls this, on any thread.
BasedLayout lay_over(const Layout& base, uint64_t base_tensors, const Layout& given);

}  // namespace towline::pooling
