#pragma once

#include <span>

#include <towline/storage/layout/view.hpp>

// This header has the geometry of shards. The planner and the pool's `AssembledShards` use it to
// check that shards make up a whole tensor. It has no state, so any thread may call it.

namespace towline {

/// A block of elements, in the whole tensor's coordinates.
struct TensorBox {
  Dims origin;
  Dims shape;

  /// Returns the elements that both boxes hold. The boxes must have the same number of dimensions.
  TensorBox intersection(const TensorBox& other) const;
  uint64_t numel() const;
  bool empty() const { return numel() == 0; }

  auto operator<=>(const TensorBox&) const = default;
};

/// Throws MismatchError unless each element of a block of `numel` elements is in exactly one of
/// `boxes`. The boxes must lie inside the block.
void check_cover(std::span<const TensorBox> boxes, uint64_t numel);

}  // namespace towline
