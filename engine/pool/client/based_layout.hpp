#pragma once

#include <towline/storage/layout/layout.hpp>

namespace towline::pooling {

/// The layout of a version that replaces some of another's tensors.
struct BasedLayout {
  Layout layout;
  /// The number of entries that are tensors. The base's attachments follow them.
  uint64_t tensors;
};

/// Lays `given` over `base`, whose first `base_tensors` entries are tensors. All of the base's
/// bytes keep their offsets. A tensor takes the place of the one that it replaces if it fits that
/// exactly, and otherwise follows the base. Names that are tied in the base stay tied, unless they
/// are given apart. `publish_parts` calls this, on any thread.
BasedLayout lay_over(const Layout& base, uint64_t base_tensors, const Layout& given);

}  // namespace towline::pooling
