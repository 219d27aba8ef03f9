#pragma once

#include <boost/container/small_vector.hpp>

#include <functional>
#include <utility>
#include <vector>

#include <towline/storage/layout/plan.hpp>

namespace towline {

/// A strided copy is a run with any number of dimensions. A plan lists such a copy as many runs,
/// but cutting it up and transposing it quickly both need to see all of its dimensions at once.
///
/// Plan, `copy_now` and the transport's reordering use it. It is a plain value, for any thread.
struct StridedCopy {
  /// One dimension, with its strides in bytes.
  struct CopyAxis {
    uint64_t count = 1;
    uint64_t source = 0;
    uint64_t destination = 0;

    uint64_t stride(Plan::Side side) const {
      return side == Plan::Side::kSource ? source : destination;
    }
    bool operator==(const CopyAxis&) const = default;
  };
  using Axes = boost::container::small_vector<CopyAxis, 4>;

  /// The offsets of the first piece, and the bytes in each.
  uint64_t source = 0;
  uint64_t destination = 0;
  uint64_t size = 0;
  /// The axes are in the destination's order, innermost first.
  Axes axes = {};

  /// Returns the copy between two views of the same shape and dtype. A dimension that is expanded
  /// in `to` is copied once.
  static StridedCopy between(const View& from, const View& to);

  uint64_t pieces() const;
  uint64_t nbytes() const { return size * pieces(); }
  /// Returns the range from the first byte on that side to the last, gaps included.
  Region region(Plan::Side side) const;
  /// Returns how many bytes lie end to end on that side, when the pieces are taken in that side's
  /// order.
  uint64_t contiguous_bytes(Plan::Side side) const;

  /// True if the pieces are small, and the two sides have different innermost dimensions.
  bool transposes() const;
  /// True if copying a piece at a time would cost much more than the bytes themselves do.
  bool is_fine_grained() const;

  /// Returns the part that has `count` steps of one axis, from `first` on.
  StridedCopy slice(size_t axis, uint64_t first, uint64_t count) const;
  /// Visits parts that each lie between two multiples of `unit` on that side.
  void split(Plan::Side side, uint64_t unit,
             const std::function<void(const StridedCopy&)>& visit) const;
  /// Appends parts of at most `limit` bytes. Each keeps whole cache lines
  /// on both sides where it can, and much longer stretches on `side`.
  void add_tiles(Plan::Side side, uint64_t limit, std::vector<StridedCopy>& tiles) const;
  /// Returns the same copy as two, into a buffer at `offset` and out of it. The pieces lie end to
  /// end in the buffer, in the order that they have on `side`.
  std::pair<StridedCopy, StridedCopy> through_buffer(Plan::Side side, uint64_t offset) const;

  /// Adds the copy's runs to `plan`. If the copy transposes, the runs follow a long axis, so that
  /// there are few of them.
  void add_to(Plan& plan, Region padding = {}) const;
};

/// A plan, divided into strided copies and the remaining runs.
struct StridedParts {
  std::vector<StridedCopy> copies;
  /// The runs that are in none of the copies. It is left empty when there are no copies.
  Plan rest;
};

/// Reassembles a plan's runs of small pieces into strided copies, and keeps those that are
/// `wanted`.
StridedParts find_strided_copies(const Plan& plan,
                                 const std::function<bool(const StridedCopy&)>& wanted);

/// Returns the same plan, with its transposes listed in the order of `side`, so that the pieces on
/// that side are adjacent. This suits a copy whose other side a device gathers or scatters.
Plan in_order_of(Plan::Side side, Plan plan);

}  // namespace towline
