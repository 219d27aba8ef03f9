#pragma once

#include <string>
#include <vector>

#include <towline/storage/layout/dtype.hpp>
#include <towline/storage/memory/region.hpp>

namespace towline {

using Dims = std::vector<int64_t>;

/// Formats dimensions, as in "[4, 8]".
std::string format_dims(const Dims& dims);

/// Returns `dim` as an index into `shape`. A negative `dim` counts from the last. Throws
/// MismatchError if there is no such dimension.
size_t checked_dim(int64_t dim, const Dims& shape);

/// A view says where one tensor's elements lie. Strides count elements; the offset counts bytes.
struct View {
  DType dtype;
  Dims shape;
  Dims strides;
  uint64_t offset = 0;

  /// Returns a row-major view. Throws as `validate` does.
  static View contiguous(DType dtype, Dims shape, uint64_t offset = 0);

  /// Throws InvalidArgumentError for a negative size or stride, or sums that overflow. The members
  /// below expect a view that has passed this check.
  void validate() const;

  uint64_t numel() const;
  /// Returns the range from the first byte to the last, gaps included. It is empty if there are no
  /// elements.
  Region region() const;

  /// True if the view is row-major, with no gap and no expanded dimension.
  bool is_contiguous() const;
  /// True if every byte of `region()` belongs to an element, and elements share bytes only by
  /// expanding (stride 0).
  bool is_dense() const;
  /// True if elements may share bytes other than by expanding, as `unfold`'s windows do.
  bool may_overlap_itself() const;

  /// Returns the view without gaps. The dimensions keep their order in memory, and expanded ones
  /// stay expanded.
  View compacted() const;

  /// Returns the part that starts at `origin` and has `part_shape`.
  View slice(const Dims& origin, Dims part_shape) const;

  /// Returns the dimensions that step through memory (size above 1, stride above 0), smallest
  /// stride first.
  std::vector<size_t> memory_order() const;

  bool operator==(const View&) const = default;
};

}  // namespace towline
