#pragma once

#include <span>

#include <towline/storage/layout/view.hpp>

namespace towline {

/// A block of elements, in the whole tensor's coordinates.
struct TensorBox {
  Dims origin;
  Dims shape;

  /// What both hold. They have the same number of dimensions.
  TensorBox intersection(const TensorBox& other) const;
  uint64_t numel() const;
  bool empty() const { return numel() == 0; }

  auto operator<=>(const TensorBox&) const = default;
};

/// For `boxes` inside a block of `numel` elements: throws MismatchError unless each of those is in
/// exactly one.
void check_cover(std::span<const TensorBox> boxes, uint64_t numel);

}  // namespace towline
