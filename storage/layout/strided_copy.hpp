#pragma once

#include <boost/container/small_vector.hpp>

#include <functional>
#include <utility>
#include <vector>

#include <towline/storage/layout/plan.hpp>

namespace towline {

/// A run with any number of dimensions. A plan lists such a copy as many runs, but cutting it up
/// and transposing it quickly both need to see all of its dimensions at once.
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
  /// In the destination's order, innermost first.
  Axes axes = {};

  /// The views have one shape and dtype. A dimension that is expanded in `to` is copied once.
  static StridedCopy between(const View& from, const View& to);

  uint64_t pieces() const;
  uint64_t nbytes() const { return size * pieces(); }
  /// From the first byte on that side to the last, gaps included.
  Region region(Plan::Side side) const;
  /// How many bytes lie end to end on that side, when the pieces are taken in that side's order.
  uint64_t contiguous_bytes(Plan::Side side) const;

  /// Whether its pieces are small, and the two sides have different innermost dimensions.
  bool transposes() const;
  /// Whether moving it a piece at a time would cost much more than its bytes do.
  bool is_fine_grained() const;

  /// The `count` steps of one axis from `first` on.
  StridedCopy slice(size_t axis, uint64_t first, uint64_t count) const;
  /// Visits parts that each lie between two multiples of `unit` on that side.
  void split(Plan::Side side, uint64_t unit,
             const std::function<void(const StridedCopy&)>& visit) const;
  /// Appends parts of at most `limit` bytes. Each keeps whole cache lines
  /// on both sides where it can, and much longer stretches on `side`.
  void add_tiles(Plan::Side side, uint64_t limit, std::vector<StridedCopy>& tiles) const;
  /// The same copy as two, into a buffer at `offset` and out of it. The pieces lie end to end in
  /// the buffer, in the order that they have on `side`.
  std::pair<StridedCopy, StridedCopy> through_buffer(Plan::Side side, uint64_t offset) const;

  /// Adds its runs. If it transposes, they follow a long axis, so that there are few of them.
  void add_to(Plan& plan, Region padding = {}) const;
};

/// A plan in two parts.
struct StridedParts {
  std::vector<StridedCopy> copies;
  /// The runs that are in none of the copies. It is left empty when there are no copies.
  Plan rest;
};

/// Puts a plan's runs of small pieces together again, and keeps the copies that are `wanted`.
StridedParts find_strided_copies(const Plan& plan,
                                 const std::function<bool(const StridedCopy&)>& wanted);

/// The same plan, with whatever it transposes listed in the order of one side, whose pieces are
/// then adjacent. This suits a copy whose other side a device gathers or scatters.
Plan in_order_of(Plan::Side side, Plan plan);

}  // namespace towline
