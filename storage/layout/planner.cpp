#include <algorithm>
#include <array>
#include <map>
#include <span>
#include <tuple>
#include <utility>

#include <towline/common/error.hpp>
#include <towline/storage/layout/box.hpp>
#include <towline/storage/layout/joined_shards.hpp>
#include <towline/storage/layout/overlap.hpp>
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

TensorBox box_of(const Shard& shard) { return {shard.origin, shard.view.shape}; }

View view_within(const TensorBox& box, const Shard& shard) {
  Dims start = box.origin;
  for (size_t dim = 0; dim < start.size(); ++dim) start[dim] -= shard.origin[dim];
  return shard.view.slice(start, box.shape);
}

/// Returns the destination's `padding` if the run from `from` may be joined to the previous run
/// across it, and otherwise an empty region. Joining also copies that many bytes from just before
/// `from`, which is unsafe if they are a gap that may hold other data.
Region joinable(Region padding, const Layout& source, const View& from) {
  if (padding.size == 0 || from.offset < padding.size) return {};
  return source.may_have_gap_in({from.offset - padding.size, padding.size}) ? Region{} : padding;
}

void add_shards(Plan& plan, const Layout& layout, std::span<const Shard> sources,
                const Shard& destination, Region padding) {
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

  const TensorBox wanted = box_of(destination);
  std::vector<TensorBox> boxes;
  boxes.reserve(sources.size());
  for (const Shard& source : sources) {
    check_shard(source);
    boxes.push_back(box_of(source).intersection(wanted));
  }
  check_cover(boxes, destination.view.numel());
  for (size_t index = 0; index < sources.size(); ++index) {
    if (boxes[index].empty()) continue;
    const View from = view_within(boxes[index], sources[index]);
    const View to = view_within(boxes[index], destination);
    check_copyable(from, to);
    plan.add(from, to, joinable(padding, layout, from));
  }
}

void check_rows(const Dims& rows, int64_t size, std::string_view side) {
  for (const int64_t row : rows) {
    if (static_cast<uint64_t>(row) >= static_cast<uint64_t>(size)) {
      throw MismatchError("row ", row, " is outside the ", size, " rows at the ", side);
    }
  }
}

/// Records the entries of one extent that will be filled, and finds the aliases that they fill as
/// well. Entries are added largest first.
class FilledEntries {
 public:
  /// With `whole`, a dense entry fills every view that lies within it.
  explicit FilledEntries(bool whole) : whole_(whole) {}

  /// Returns the entry whose copy also fills `view`, or null if there is none.
  const Entry* filler_of(const View& view) const {
    if (const auto same = by_view_.find(key_of(view)); same != by_view_.end()) return same->second;
    // None of the dense ones lies within another, so the last to start reaches furthest.
    const auto after = dense_.upper_bound(view.offset);
    if (after == dense_.begin()) return nullptr;
    const Entry* last = std::prev(after)->second;
    return last->view.region().contains(view.region()) ? last : nullptr;
  }

  void add(const Entry& entry) {
    by_view_.emplace(key_of(entry.view), &entry);
    if (whole_ && entry.view.is_dense()) dense_.emplace(entry.view.offset, &entry);
  }

 private:
  using Key = std::tuple<uint64_t, uint8_t, const Dims&, const Dims&>;

  static Key key_of(const View& view) {
    return {view.offset, view.dtype.id(), view.shape, view.strides};
  }

  const bool whole_;
  std::map<Key, const Entry*> by_view_;
  std::map<uint64_t, const Entry*> dense_;
};

/// Plans one `plan_copy` or `plan_reshard`.
class Planner {
 public:
  Planner(const Layout& source, const Layout& destination, TensorsOf wanted,
          const RowSelection& rows, const Recipes& recipes)
      : source_(source),
        destination_(destination),
        wanted_(wanted),
        rows_(rows),
        recipes_(recipes) {}

  Plan run() {
    if (rows_.destination) check_distinct(*rows_.destination, "row");
    match_names();
    for (const Layout::Extent& extent : destination_.extents()) {
      const Region padding = destination_.padding_before(extent);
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

  const Recipe* recipe(size_t index) const {
    return matched_recipes_.empty() ? nullptr : matched_recipes_[index];
  }

  void match_names() {
    const auto& from = source_.entries();
    const auto& to = destination_.entries();
    if (from.size() == 1 && to.size() == 1 && (from[0].name.empty() || to[0].name.empty()) &&
        recipes_.entries().empty()) {
      matches_ = {from.data()};
      return;
    }
    matches_.reserve(to.size());
    for (size_t index = 0, likely = 0; index < to.size(); ++index) {
      if (!recipes_.entries().empty()) {
        const Recipes::Entry* found = recipes_.find(to[index].name, likely);
        matched_recipes_.push_back(found == nullptr ? nullptr : &found->second);
        if (found != nullptr) likely = found - recipes_.entries().data() + 1;
      }
      const Recipe* stated = recipe(index);
      if (stated == nullptr || stated->parts.empty()) {
        matches_.push_back(source_.find(to[index].name, index));
      } else {
        const std::string& name = stated->parts.front().first_name();
        matches_.push_back(source_.find(name, index));
        if (matches_.back() == nullptr) throw_missing_tensor(name, source_, "source");
      }
    }
    for (size_t index = 0; wanted_ != TensorsOf::kDestination && index < from.size(); ++index) {
      if (destination_.find(from[index].name, index) == nullptr) {
        throw_missing_tensor(from[index].name, destination_, "destination");
      }
    }
  }

  /// Returns the entries of `extent` through which its bytes are filled.
  std::vector<size_t> choose_among_aliases(const Layout::Extent& extent) const {
    std::vector<size_t> order(extent.entries.begin(), extent.entries.end());
    std::ranges::stable_sort(order, std::greater{}, [&](size_t index) {
      return std::tuple(matches_[index] != nullptr, entry(index).view.region().size,
                        recipe(index) != nullptr, ~index);
    });
    std::vector<size_t> chosen;
    FilledEntries filled(!by_rows());
    for (const size_t index : order) {
      const Entry* filler = filled.filler_of(entry(index).view);
      if (filler == nullptr) {
        if (matches_[index] != nullptr) filled.add(entry(index));
        chosen.push_back(index);
        continue;
      }
      if (recipe(index) != nullptr && !recipe(index)->parts.empty() &&
          entry(index).view != filler->view) {
        throw MismatchError("the slice for ", quote(entry(index).name),
                            " cannot apply, since that lies within ", quote(filler->name),
                            " (leave out one of them)");
      }
      const bool plain = is_whole(index) && is_whole(filler - destination_.entries().data());
      if (matches_[index] != nullptr && plain) check_pair(index);
    }
    check_no_conflicts(chosen);
    return chosen;
  }

  /// True if the entry is a plain copy of the whole source tensor of its name, with no row
  /// selection or recipe.
  bool is_whole(size_t index) const { return !by_rows() && recipe(index) == nullptr; }

  /// True if the entries lie relative to each other just as their sources do.
  bool lie_as_at_source(std::span<const size_t> indices) const {
    const auto shift = [&](size_t i) { return matches_[i]->view.offset - entry(i).view.offset; };
    return std::ranges::all_of(indices, [&](size_t i) {
      return is_whole(i) && matches_[i]->view.strides == entry(i).view.strides &&
             shift(i) == shift(indices.front());
    });
  }

  /// Partial overlap is harmless only where the source overlaps in the same way.
  void check_no_conflicts(std::vector<size_t> chosen) const {
    std::erase_if(chosen, [&](size_t index) { return matches_[index] == nullptr; });
    if (chosen.size() < 2 || lie_as_at_source(chosen)) return;
    for (const std::vector<size_t>& group : group_by_overlap(destination_.entries(), chosen)) {
      if (lie_as_at_source(group)) continue;
      for (size_t second = 1; second < group.size(); ++second) {
        for (size_t first = 0; first < second; ++first)
          check_no_conflict(group[first], group[second]);
      }
    }
  }

  void check_no_conflict(size_t first, size_t second) const {
    if (lie_as_at_source(std::array{first, second})) return;
    if (share_bytes(entry(first).view, entry(second).view) &&
        (!is_whole(first) || !is_whole(second) || !same_source_bytes(first, second))) {
      throw MismatchError("the destination's tensors ", quote(entry(first).name), " and ",
                          quote(entry(second).name), " overlap, and the source's do not");
    }
  }

  /// True if two entries, such as a slice and its transpose, lead to exactly the same copy.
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
  void with_tensor_name(size_t index, Body body) const {
    const Status status = attempt(body);
    if (status.ok()) return;
    const std::string& name = entry(index).name.empty() ? matches_[index]->name : entry(index).name;
    status.within(name.empty() ? "the tensor" : text("tensor ", quote(name))).check();
  }

  void check_pair(size_t index) const {
    with_tensor_name(index, [&] { check_copyable(matches_[index]->view, entry(index).view); });
  }

  void add(size_t index, Region padding) {
    if (matches_[index] == nullptr) {
      if (wanted_ == TensorsOf::kDestination)
        throw_missing_tensor(entry(index).name, source_, "source");
    } else if (const Recipe* stated = recipe(index)) {
      with_tensor_name(index, [&] { add_recipe(*stated, index, padding); });
    } else if (by_rows()) {
      with_tensor_name(index, [&] { add_rows(matches_[index]->view, entry(index).view); });
    } else {
      check_pair(index);
      const View& from = matches_[index]->view;
      plan_.add(from, entry(index).view, joinable(padding, source_, from));
    }
  }

  void add_recipe(const Recipe& stated, size_t index, Region padding) {
    const View& to = entry(index).view;
    const bool is_one_block = stated.parts.size() == 1 && stated.parts[0].parts.empty();
    if (is_one_block && !stated.position) {
      const View from = stated.parts[0].of(matches_[index]->view);
      check_copyable(from, to);
      plan_.add(from, to, joinable(padding, source_, from));
      return;
    }
    const JoinedShards joined =
        stated.parts.empty() ? join_parts(source_, std::array{Excerpt{matches_[index]->name}}, 0)
                             : join_parts(source_, stated.parts, stated.dim);
    // The whole shapes are compared first, so that a source that is too large is a mismatch and not
    // a silent cut.
    const Dims& expected = stated.position ? stated.position->whole : to.shape;
    check_copyable({joined.dtype, joined.shape, {}}, {to.dtype, expected, {}});
    if (stated.position) stated.position->check(to.shape);
    add_shards(plan_, source_, joined.shards,
               {to, stated.position ? stated.position->origin : Dims(to.shape.size())}, padding);
  }

  void add_rows(View source, View destination) {
    if (source.shape.size() != destination.shape.size()) check_copyable(source, destination);
    const size_t dim = checked_dim(rows_.dim, destination.shape);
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
  TensorsOf wanted_;
  const RowSelection& rows_;
  const Recipes& recipes_;
  /// The source entry of each destination entry, or null.
  std::vector<const Entry*> matches_;
  /// The recipe of each destination entry, or null. The list is empty if there are no recipes.
  std::vector<const Recipe*> matched_recipes_;
  Plan plan_;
};

}  // namespace

void check_distinct(const Dims& rows, std::string_view noun) {
  const auto refuse = [&](int64_t row) {
    throw InvalidArgumentError(noun, " ", row, " of the destination is listed twice");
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

Plan plan_reshard(const Layout& source, const Layout& destination, const Recipes& recipes) {
  return Planner(source, destination, TensorsOf::kDestination, {}, recipes).run();
}

Plan plan_copy(const Layout& source, const Layout& destination, TensorsOf wanted,
               const RowSelection& rows) {
  return Planner(source, destination, wanted, rows, {}).run();
}

}  // namespace towline
