#pragma once

#include <memory>
#include <optional>
#include <vector>

#include <towline/storage/layout/layout.hpp>

namespace towline {

/// The bytes of a layout in memory that has gaps, which may hold other data. Gaps lie between a
/// strided tensor's elements, and around the extents, except for the layout's padding. Its size
/// does not grow with the number of elements. Constant.
class Footprint {
 public:
  /// Null if `layout` plainly leaves no gaps in a memory of `size` bytes.
  static std::shared_ptr<const Footprint> of(const Layout& layout, uint64_t size);

  /// All that is no gap among the first `size` bytes, in order. Empty if the tensors that have gaps
  /// are in more than `most` pieces.
  std::optional<std::vector<Region>> pieces(uint64_t size, uint64_t most) const;

  /// Looks for gaps, fastest among the bytes of the tensor that it saw last. One thread at a time.
  class GapChecker {
   public:
    /// A null `footprint` has no gaps.
    explicit GapChecker(const Footprint* footprint) : footprint_(footprint) {}

    /// Whether no gap lies in `count` regions like `first`, `stride` apart. They must be inside the
    /// layout's memory.
    bool holds(Region first, uint64_t count = 1, uint64_t stride = 0) {
      return footprint_ == nullptr || footprint_->holds(first, count, stride, hint_);
    }

   private:
    const Footprint* footprint_;
    size_t hint_ = 0;
  };

 private:
  /// What follows an offset.
  struct GapFreeRun {
    /// How many bytes there are with no gap. It is 0 in a gap.
    uint64_t room = 0;
    /// How many times that much is known to recur, at the stride that was asked about.
    uint64_t repeats = 1;
  };

  struct PatternAxis {
    uint64_t stride;
    uint64_t count;

    auto operator<=>(const PatternAxis&) const = default;
  };

  /// A piece that is repeated along some axes, smallest stride first.
  struct Pattern {
    std::vector<PatternAxis> axes;
    Region piece;

    auto operator<=>(const Pattern&) const = default;
    /// Takes out the axes that leave no gap, and joins those that continue each other.
    void simplify();
    /// `offset` counts from the piece's start, and only the first `depth` axes apply.
    GapFreeRun find(uint64_t offset, size_t depth, uint64_t stride) const;
    void list(uint64_t start, size_t depth, std::vector<Region>& into) const;
  };

  /// An extent that may have gaps; or with no patterns, a gap outside the extents.
  struct GappedExtent {
    Region region;
    std::vector<Pattern> patterns;
  };

  /// Joins patterns whose pieces touch, as those of a cache's keys and values do.
  static void join(std::vector<Pattern>& patterns);
  GapFreeRun find(uint64_t offset, uint64_t stride, size_t& hint) const;
  bool holds(Region first, uint64_t count, uint64_t stride, size_t& hint) const;

  std::vector<GappedExtent> extents_;
};

}  // namespace towline
