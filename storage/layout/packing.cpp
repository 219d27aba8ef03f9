#include <algorithm>
#include <array>
#include <numeric>

#include <towline/common/error.hpp>
#include <towline/common/units.hpp>
#include <towline/storage/layout/packing.hpp>
#include <towline/storage/layout/plan.hpp>

namespace towline {
namespace {

using Entries = std::vector<Layout::Entry>;
/// Indices of entries that share bytes, in their given order.
using Group = std::vector<size_t>;

/// Splits an extent's entries into those that are linked by common bytes.
void add_groups(const Entries& entries, const Layout::Extent& extent, std::vector<Group>& groups) {
  const auto fills_extent = [&](size_t index) {
    return entries[index].view.region() == extent.region && entries[index].view.is_dense();
  };
  if (std::ranges::any_of(extent.entries, fills_extent)) {
    groups.emplace_back(extent.entries.begin(), extent.entries.end());
    return;
  }
  std::vector<size_t> rest(extent.entries.begin(), extent.entries.end());
  while (!rest.empty()) {
    Group group{rest.back()};
    rest.pop_back();
    for (size_t member = 0; member < group.size(); ++member) {
      const auto linked = std::ranges::partition(rest, [&](size_t other) {
        return !share_bytes(entries[group[member]].view, entries[other].view);
      });
      group.insert(group.end(), linked.begin(), linked.end());
      rest.erase(linked.begin(), linked.end());
    }
    groups.push_back(std::move(group));
  }
}

/// Whether two views step over the same elements in the same way, as a tensor and its transpose do.
bool same_elements(const View& first, const View& second) {
  const auto steps = [](const View& view) {
    Dims out{static_cast<int64_t>(view.offset), static_cast<int64_t>(view.dtype.size())};
    for (const size_t dim : view.memory_order()) {
      out.insert(out.end(), {view.shape[dim], view.strides[dim]});
    }
    return out;
  };
  return first == second || (!first.may_overlap_itself() && steps(first) == steps(second));
}

/// Moves a group's views to `start` or just past it, and returns where they end.
uint64_t place(Entries& entries, const Group& group, uint64_t start) {
  const View& first = entries[group.front()].view;
  const bool compact =
      std::ranges::all_of(group, [&](size_t i) { return same_elements(first, entries[i].view); });
  uint64_t lowest = first.offset;
  const View* widest = &first;
  for (const size_t index : group) {
    const View& view = entries[index].view;
    lowest = std::min(lowest, view.offset);
    if (view.dtype.size() > widest->dtype.size()) widest = &view;
  }
  // Aliases of several dtypes shift together, by as much as keeps the widest aligned.
  const uint64_t distance = widest->offset - lowest;
  start += align_up(distance, widest->dtype.size()) - distance;

  uint64_t end = start;
  for (const size_t index : group) {
    View& view = entries[index].view;
    if (compact && !view.is_contiguous()) view = view.compacted();
    view.offset = start + (view.offset - lowest);
    if (view.offset % view.dtype.size() != 0) {
      throw InvalidArgumentError("tensor ", quote(entries[index].name),
                                 " overlaps another in the middle of an element");
    }
    end = std::max(end, view.region().end());
  }
  return end;
}

Layout place_all(Entries entries, std::vector<Group> groups) {
  std::array<size_t, 256> section{};
  for (size_t index = entries.size(); index-- > 0;) {
    section.at(entries[index].view.dtype.id()) = index;
  }
  for (Group& group : groups) std::ranges::sort(group);
  std::ranges::sort(groups, {}, [&](const Group& group) {
    return std::pair(section.at(entries[group.front()].view.dtype.id()), group.front());
  });
  uint64_t end = 0;
  for (const Group& group : groups) {
    View& first = entries[group.front()].view;
    if (first.numel() == 0) {
      first.offset = 0;
    } else {
      end = place(entries, group, align_up(end, kAlignment));
    }
  }
  return Layout(std::move(entries));
}

}  // namespace

Layout pack_layout(const Layout& layout) {
  const Entries& entries = layout.entries();
  std::vector<Group> groups;
  for (const Layout::Extent& extent : layout.extents()) add_groups(entries, extent, groups);
  for (size_t index = 0; index < entries.size(); ++index) {
    if (entries[index].view.numel() == 0) groups.push_back({index});
  }
  return place_all(entries, std::move(groups));
}

Layout pack_separately(Entries entries) {
  std::vector<Group> groups;
  for (size_t index = 0; index < entries.size(); ++index) {
    entries[index].view.validate();
    groups.push_back({index});
  }
  return place_all(std::move(entries), std::move(groups));
}

}  // namespace towline
