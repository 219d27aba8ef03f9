#include <algorithm>
#include <tuple>
#include <utility>

#include <towline/common/error.hpp>
#include <towline/storage/layout/planner.hpp>

namespace towline {
namespace {

using Entry = Layout::Entry;

/// Throws unless copying `source` to `destination` gives each destination byte one value.
void check_copyable(const View& source, const View& destination) {
  if (source.dtype != destination.dtype) {
    throw MismatchError("its dtype is ", source.dtype.name(), " at the source and ",
                        destination.dtype.name(), " at the destination");
  }
  if (source.shape != destination.shape) {
    throw MismatchError("its shape is ", format_dims(source.shape), " at the source and ",
                        format_dims(destination.shape), " at the destination");
  }
  if (source.strides == destination.strides || destination.numel() == 0) return;
  bool repeats = destination.may_overlap_itself();
  for (size_t dim = 0; dim < source.shape.size(); ++dim) {
    repeats |= source.shape[dim] > 1 && destination.strides[dim] == 0 && source.strides[dim] != 0;
  }
  if (repeats) {
    throw MismatchError("the destination's strides ", format_dims(destination.strides),
                        " put several elements in one place (clone it first)");
  }
}

/// A box in the whole tensor's coordinates.
struct Box {
  Dims origin;
  Dims shape;

  static Box of(const Shard& shard) { return {shard.origin, shard.view.shape}; }

  Box meet(const Box& other) const {
    Box common = *this;
    for (size_t dim = 0; dim < origin.size(); ++dim) {
      const int64_t end = std::min(origin[dim] + shape[dim], other.origin[dim] + other.shape[dim]);
      common.origin[dim] = std::max(origin[dim], other.origin[dim]);
      common.shape[dim] = std::max<int64_t>(end - common.origin[dim], 0);
    }
    return common;
  }

  bool empty() const { return std::ranges::count(shape, 0) != 0; }

  View within(const Shard& shard) const {
    Dims start = origin;
    for (size_t dim = 0; dim < start.size(); ++dim) start[dim] -= shard.origin[dim];
    return shard.view.slice(start, shape);
  }
};

void check_rows(const Dims& rows, int64_t size, std::string_view side) {
  for (const int64_t row : rows) {
    if (static_cast<uint64_t>(row) >= static_cast<uint64_t>(size)) {
      throw MismatchError("row ", row, " is outside the ", size, " rows at the ", side);
    }
  }
}

void check_distinct(const Dims& rows) {
  const auto refuse = [](int64_t row) {
    throw InvalidArgumentError("row ", row, " of the destination is listed twice");
  };
  // Sorting costs as much as the rest of planning, so it is kept for rows too sparse for a bitmap.
  std::vector<uint64_t> seen(rows.size());
  const uint64_t bits = 64 * seen.size();
  Dims beyond;
  for (const uint64_t row : rows) {
    if (row >= bits) {
      beyond.push_back(static_cast<int64_t>(row));
      continue;
    }
    const uint64_t bit = uint64_t{1} << (row % 64);
    if ((seen[row / 64] & bit) != 0) refuse(static_cast<int64_t>(row));
    seen[row / 64] |= bit;
  }
  std::ranges::sort(beyond);
  if (const auto twice = std::ranges::adjacent_find(beyond); twice != beyond.end()) refuse(*twice);
}

/// Plans one `plan_copy`.
class Planner {
 public:
  Planner(const Layout& source, const Layout& destination, Wanted wanted, const Rows& rows)
      : source_(source), destination_(destination), wanted_(wanted), rows_(rows) {}

  Plan run() {
    if (rows_.destination) check_distinct(*rows_.destination);
    match_names();
    uint64_t end = 0;
    for (const Layout::Extent& extent : destination_.extents()) {
      const Region padding{end, extent.region.start - end};
      end = extent.region.end();
      if (extent.entries.size() == 1) {
        add(extent.entries.front(), padding);
      } else {
        for (const size_t index : choose_among_aliases(extent)) add(index, padding);
      }
    }
    for (size_t index = 0; index < matches_.size(); ++index) {
      if (entry(index).view.numel() == 0) add(index, {});
    }
    return std::move(plan_);
  }

 private:
  const Entry& entry(size_t index) const { return destination_.entries()[index]; }
  bool by_rows() const { return rows_.source || rows_.destination; }

  void match_names() {
    const auto& from = source_.entries();
    const auto& to = destination_.entries();
    if (from.size() == 1 && to.size() == 1 && (from[0].name.empty() || to[0].name.empty())) {
      matches_ = {from.data()};
      return;
    }
    matches_.reserve(to.size());
    for (size_t index = 0; index < to.size(); ++index) {
      matches_.push_back(source_.find(to[index].name, index));
    }
    for (size_t index = 0; wanted_ != Wanted::kDestination && index < from.size(); ++index) {
      if (destination_.find(from[index].name, index) == nullptr) {
        missing(from[index], destination_, "destination");
      }
    }
  }

  [[noreturn]] static void missing(const Entry& wanted, const Layout& in, std::string_view side) {
    const auto& entries = in.entries();
    const std::string has =
        entries.empty() ? "none" : text(entries.size(), ", the first ", quote(entries[0].name));
    if (wanted.name.empty()) {
      throw NotFoundError("one unnamed tensor was given, but the ", side, " has ", has,
                          " (pass a mapping of names to tensors)");
    }
    throw NotFoundError("the ", side, " has no tensor ", quote(wanted.name), " (it has ", has, ")");
  }

  /// The entries of `extent` through which its bytes are filled.
  std::vector<size_t> choose_among_aliases(const Layout::Extent& extent) const {
    std::vector<size_t> order(extent.entries.begin(), extent.entries.end());
    std::ranges::stable_sort(order, std::greater{}, [&](size_t index) {
      return std::tuple(matches_[index] != nullptr, entry(index).view.region().size, ~index);
    });
    std::vector<size_t> chosen;
    for (const size_t index : order) {
      if (std::ranges::any_of(chosen, [&](size_t other) { return fills(other, index); })) {
        if (matches_[index] != nullptr && !by_rows()) check_pair(index);
        continue;
      }
      for (const size_t other : chosen) check_no_conflict(other, index);
      chosen.push_back(index);
    }
    return chosen;
  }

  bool fills(size_t filled, size_t other) const {
    const View& outer = entry(filled).view;
    const View& inner = entry(other).view;
    if (matches_[filled] == nullptr) return false;
    return outer == inner ||
           (!by_rows() && outer.is_dense() && outer.region().contains(inner.region()));
  }

  /// Partial overlap is harmless only where the source overlaps in the same way.
  void check_no_conflict(size_t first, size_t second) const {
    if (matches_[first] == nullptr || matches_[second] == nullptr) return;
    const auto shift = [&](size_t i) { return matches_[i]->view.offset - entry(i).view.offset; };
    const auto alike = [&](size_t i) { return matches_[i]->view.strides == entry(i).view.strides; };
    if (!by_rows() && alike(first) && alike(second) && shift(first) == shift(second)) return;
    if (share_bytes(entry(first).view, entry(second).view) &&
        (by_rows() || !same_source_bytes(first, second))) {
      throw MismatchError("the destination's tensors ", quote(entry(first).name), " and ",
                          quote(entry(second).name), " overlap, and the source's do not");
    }
  }

  /// Whether two entries, such as a slice and its transpose, lead to the very same copy.
  bool same_source_bytes(size_t first, size_t second) const {
    const auto runs_of = [&](size_t index) {
      check_pair(index);
      Plan plan;
      plan.add(matches_[index]->view, entry(index).view);
      return plan.runs();
    };
    return runs_of(first) == runs_of(second);
  }

  template <class Body>
  void naming(size_t index, Body body) const {
    const Status status = attempt(body);
    if (status.ok()) return;
    const std::string& name = entry(index).name.empty() ? matches_[index]->name : entry(index).name;
    status.within(name.empty() ? "the tensor" : text("tensor ", quote(name))).check();
  }

  void check_pair(size_t index) const {
    naming(index, [&] { check_copyable(matches_[index]->view, entry(index).view); });
  }

  void add(size_t index, Region padding) {
    if (matches_[index] == nullptr) {
      if (wanted_ == Wanted::kDestination) missing(entry(index), source_, "source");
    } else if (by_rows()) {
      naming(index, [&] { add_rows(matches_[index]->view, entry(index).view); });
    } else {
      check_pair(index);
      plan_.add(matches_[index]->view, entry(index).view, padding);
    }
  }

  void add_rows(View source, View destination) {
    const auto rank = static_cast<int64_t>(destination.shape.size());
    if (source.shape.size() != destination.shape.size()) check_copyable(source, destination);
    if (rows_.dim < -rank || rows_.dim >= rank) {
      throw MismatchError("its shape ", format_dims(destination.shape), " has no dim ", rows_.dim);
    }
    const size_t dim = rows_.dim < 0 ? rows_.dim + rank : rows_.dim;
    if (rows_.source) check_rows(*rows_.source, source.shape[dim], "source");
    if (rows_.destination) check_rows(*rows_.destination, destination.shape[dim], "destination");
    if (destination.may_overlap_itself() ||
        (destination.shape[dim] > 1 && destination.strides[dim] == 0)) {
      throw MismatchError("the destination's rows share memory (clone it first)");
    }
    if (rows_.source) source.shape[dim] = std::ssize(*rows_.source);
    if (rows_.destination) destination.shape[dim] = std::ssize(*rows_.destination);
    if (source.shape[dim] != destination.shape[dim]) {
      throw MismatchError(std::to_string(source.shape[dim]), " rows at the source cannot fill ",
                          destination.shape[dim], " at the destination");
    }
    check_copyable(source, destination);

    const int64_t count = std::exchange(source.shape[dim], 1);
    destination.shape[dim] = 1;
    Plan first_row;
    first_row.add(source, destination);
    const auto steps = [&](const std::optional<Dims>& listed, const View& view) {
      return Plan::RowSteps{listed ? listed->data() : nullptr,
                            view.strides[dim] * view.dtype.size()};
    };
    plan_.add_rows(first_row, count, steps(rows_.source, source),
                   steps(rows_.destination, destination));
  }

  const Layout& source_;
  const Layout& destination_;
  Wanted wanted_;
  const Rows& rows_;
  std::vector<const Entry*> matches_;  ///< The source of each destination entry, or null.
  Plan plan_;
};

}  // namespace

Plan plan_shards(std::span<const Shard> sources, const Shard& destination) {
  const size_t rank = destination.view.shape.size();
  const auto check_shard = [&](const Shard& shard) {
    shard.view.validate();
    if (shard.view.shape.size() != rank || shard.origin.size() != rank) {
      throw MismatchError("a shard of shape ", format_dims(shard.view.shape), " at ",
                          format_dims(shard.origin), " does not have ", rank, " dimensions");
    }
  };
  check_shard(destination);
  if (destination.view.numel() * destination.view.dtype.size() > destination.view.region().size ||
      destination.view.may_overlap_itself()) {
    throw MismatchError("the destination's elements share memory (clone it first)");
  }

  Plan plan;
  std::vector<Box> boxes;
  uint64_t covered = 0;
  for (const Shard& source : sources) {
    check_shard(source);
    Box box = Box::of(source).meet(Box::of(destination));
    if (box.empty()) continue;
    for (const Box& earlier : boxes) {
      if (const Box twice = box.meet(earlier); !twice.empty()) {
        throw MismatchError("two shards hold the element at ", format_dims(twice.origin));
      }
    }
    const View from = box.within(source);
    const View to = box.within(destination);
    check_copyable(from, to);
    plan.add(from, to);
    covered += to.numel();
    boxes.push_back(std::move(box));
  }
  if (covered != destination.view.numel()) {
    throw MismatchError("the shards hold ", covered, " of the destination's ",
                        destination.view.numel(), " elements");
  }
  return plan;
}

Plan plan_copy(const Layout& source, const Layout& destination, Wanted wanted, const Rows& rows) {
  return Planner(source, destination, wanted, rows).run();
}

}  // namespace towline
