#pragma once

#include <memory>
#include <optional>
#include <vector>

#include <towline/storage/layout/layout.hpp>

namespace towline {

/// The bytes that a layout occupies in memory that has gaps. Gaps may hold other data, so peers
/// must not reach them. They lie between a strided tensor's elements and around the extents, except
/// for the layout's padding. A footprint's size does not grow with the number of elements.
///
/// `Session` makes one for a grant, and checks the control channel's requests against it.
/// `Responder` checks slices against it on its lane. It is immutable, so any thread may read it.
class Footprint {
 public:
  /// Returns null if `layout` plainly leaves no gaps in a memory of `size` bytes.
  static std::shared_ptr<const Footprint> of(const Layout& layout, uint64_t size);

  /// Lists, in order, the regions of the first `size` bytes that are not gaps. Returns nothing if
  /// the tensors that have gaps consist of more than `most` pieces.
  std::optional<std::vector<Region>> pieces(uint64_t size, uint64_t most) const;

  /// Checks regions for gaps. It remembers the last tensor that it hit, which makes nearby checks
  /// fast, so only one thread at a time may use it.
  class GapChecker {
   public:
    /// A null `footprint` has no gaps.
    explicit GapChecker(const Footprint* footprint) : footprint_(footprint) {}

    /// Returns true if no gap lies in `count` regions of the size of `first`, which start at
    /// `first` and are `stride` apart. They must be inside the layout's memory.
    bool holds(Region first, uint64_t count = 1, uint64_t stride = 0) {
      return footprint_ == nullptr || footprint_->holds(first, count, stride, hint_);
    }

   private:
    const Footprint* footprint_;
    size_t hint_ = 0;
  };

 private:
  /// The run of bytes without a gap that starts at some offset.
  struct GapFreeRun {
    /// The length of the run. It is 0 if the offset is in a gap.
    uint64_t room = 0;
    /// The number of times that such a run is known to occur, at the stride that was asked about.
    uint64_t repeats = 1;
  };

  struct PatternAxis {
    uint64_t stride;
    uint64_t count;

    auto operator<=>(const PatternAxis&) const = default;
  };

  /// A contiguous piece that is repeated along some axes. The axes are sorted by rising stride.
  struct Pattern {
    std::vector<PatternAxis> axes;
    Region piece;

    auto operator<=>(const Pattern&) const = default;
    /// Takes out the axes that leave no gap, and joins those that continue each other.
    void simplify();
    /// Finds the run at `offset`, which counts from the piece's start. Only the first `depth` axes
    /// apply.
    GapFreeRun find(uint64_t offset, size_t depth, uint64_t stride) const;
    void list(uint64_t start, size_t depth, std::vector<Region>& into) const;
  };

  /// An extent that may have gaps. An entry with no patterns is a gap outside the extents.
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
