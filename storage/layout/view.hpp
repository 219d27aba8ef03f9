#pragma once

#include <string>
#include <vector>

#include <towline/storage/layout/dtype.hpp>
#include <towline/storage/memory/region.hpp>

namespace towline {

using Dims = std::vector<int64_t>;

/// "[4, 8]".
std::string format_dims(const Dims& dims);

/// `dim` as an index into `shape`; a negative one counts from the last. Throws MismatchError.
size_t checked_dim(int64_t dim, const Dims& shape);

/// Where one tensor's elements lie. Strides count elements; the offset counts bytes.
struct View {
  DType dtype;
  Dims shape;
  Dims strides;
  uint64_t offset = 0;

  /// A row-major view. Throws as `validate` does.
  static View contiguous(DType dtype, Dims shape, uint64_t offset = 0);

  /// Throws InvalidArgumentError for a negative size or stride, or sums that overflow.
  /// The members below expect a view that has passed.
  void validate() const;

  uint64_t numel() const;
  /// From the first byte to the last, gaps included. Empty when there are no elements.
  Region region() const;

  /// Row-major, with no gap and no expanded dimension.
  bool is_contiguous() const;
  /// Every byte of `region()` is an element's, and none is shared but by expanding (stride 0).
  bool is_dense() const;
  /// Whether elements may share bytes other than by expanding, as `unfold`'s windows do.
  bool may_overlap_itself() const;

  /// Without gaps: the dimensions keep their order in memory, and expanded ones stay expanded.
  View compacted() const;

  /// The part that starts at `origin` and has `part_shape`.
  View slice(const Dims& origin, Dims part_shape) const;

  /// The dimensions that step through memory (size above 1, stride above 0), smallest stride first.
  std::vector<size_t> memory_order() const;

  bool operator==(const View&) const = default;
};

}  // namespace towline
