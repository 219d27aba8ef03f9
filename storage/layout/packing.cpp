#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <unordered_map>
#include <unordered_set>

#include <towline/common/error.hpp>
#include <towline/common/units.hpp>
#include <towline/storage/layout/overlap.hpp>
#include <towline/storage/layout/packing.hpp>

namespace towline {
namespace {

using Entries = std::vector<Layout::Entry>;
/// Indices of entries that share bytes, in their given order.
using AliasGroup = std::vector<size_t>;

/// Splits an extent's entries into those that are linked by common bytes.
void add_groups(const Entries& entries, const Layout::Extent& extent,
                std::vector<AliasGroup>& groups) {
  const auto fills_extent = [&](size_t index) {
    return entries[index].view.region() == extent.region && entries[index].view.is_dense();
  };
  if (std::ranges::any_of(extent.entries, fills_extent)) {
    groups.emplace_back(extent.entries.begin(), extent.entries.end());
    return;
  }
  std::ranges::move(group_by_overlap(entries, extent.entries), std::back_inserter(groups));
}

/// True if two views step over the same elements in the same way, as a tensor and its transpose do.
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

bool is_one_tensor(const Entries& entries, const AliasGroup& group) {
  const View& first = entries[group.front()].view;
  return std::ranges::all_of(group,
                             [&](size_t i) { return same_elements(first, entries[i].view); });
}

/// Moves a group's views to `start` or just past it, and returns where they end.
uint64_t place(Entries& entries, const AliasGroup& group, uint64_t start) {
  const View& first = entries[group.front()].view;
  const bool compact = is_one_tensor(entries, group);
  uint64_t lowest = first.offset;
  const View* widest = &first;
  for (const size_t index : group) {
    const View& view = entries[index].view;
    lowest = std::min(lowest, view.offset);
    if (view.dtype.size() > widest->dtype.size()) widest = &view;
  }
  // Aliases of several dtypes shift together, by as many bytes as keep the widest dtype aligned.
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

/// The positions of alias groups that are to lie end to end.
using Chain = std::vector<size_t>;

/// Maps a group's position to its chain, if the group is in one.
using Chains = std::map<size_t, std::shared_ptr<const Chain>>;

Chains find_chains(const Entries& entries, const std::vector<AliasGroup>& groups,
                   const Adjacent& adjacent) {
  if (adjacent.empty()) return {};
  std::unordered_map<std::string_view, size_t> positions;
  for (size_t position = 0; position < groups.size(); ++position) {
    for (const size_t index : groups[position]) positions[entries[index].name] = position;
  }
  const auto dtype_at = [&](size_t position) { return entries[groups[position][0]].view.dtype; };

  Chains chains;
  for (const std::vector<std::string>& names : adjacent) {
    const auto refuse = [&](size_t link, std::string_view why) {
      throw InvalidArgumentError("cannot put ", quote(names[link]), " beside ",
                                 quote(names[link == 0 ? names.size() - 1 : link - 1]), ": ", why);
    };
    Chain chain;
    std::unordered_set<size_t> listed;
    for (size_t link = 0; link < names.size(); ++link) {
      const auto found = positions.find(names[link]);
      if (found == positions.end()) refuse(link, "they are not packed together");
      const size_t position = chain.emplace_back(found->second);
      if (!listed.insert(position).second) refuse(link, "it is in the list twice");
      if (dtype_at(position) != dtype_at(chain[0])) refuse(link, "their dtypes differ");
      if (!is_one_tensor(entries, groups[position])) refuse(link, "it overlaps another tensor");
    }
    if (chain.empty()) continue;
    if (const auto known = chains.find(chain[0]);
        known != chains.end() && *known->second == chain) {
      continue;
    }
    const auto shared = std::make_shared<const Chain>(chain);
    for (size_t link = 0; link < chain.size(); ++link) {
      if (!chains.emplace(chain[link], shared).second)
        refuse(link, "it has other neighbours already");
    }
  }
  return chains;
}

Layout place_all(Entries entries, std::vector<AliasGroup> groups, const Adjacent& adjacent) {
  std::array<size_t, 256> section{};
  for (size_t index = entries.size(); index-- > 0;) {
    section.at(entries[index].view.dtype.id()) = index;
  }
  for (AliasGroup& group : groups) std::ranges::sort(group);
  std::ranges::sort(groups, {}, [&](const AliasGroup& group) {
    return std::pair(section.at(entries[group.front()].view.dtype.id()), group.front());
  });
  const Chains chains = find_chains(entries, groups, adjacent);
  uint64_t end = 0;
  const auto place_together = [&](std::span<const size_t> positions) {
    uint64_t start = align_up(end, kAlignment);
    for (const size_t position : positions) {
      View& first = entries[groups[position].front()].view;
      if (first.numel() == 0) {
        first.offset = 0;
      } else {
        start = end = place(entries, groups[position], start);
      }
    }
  };
  std::unordered_set<const Chain*> placed;
  for (size_t position = 0; position < groups.size(); ++position) {
    const auto chain = chains.find(position);
    if (chain == chains.end()) {
      place_together({&position, 1});
    } else if (placed.insert(chain->second.get()).second) {
      place_together(*chain->second);
    }
  }
  return Layout(std::move(entries));
}

}  // namespace

Layout pack_layout(const Layout& layout, const Adjacent& adjacent) {
  const Entries& entries = layout.entries();
  std::vector<AliasGroup> groups;
  for (const Layout::Extent& extent : layout.extents()) add_groups(entries, extent, groups);
  for (size_t index = 0; index < entries.size(); ++index) {
    if (entries[index].view.numel() == 0) groups.push_back({index});
  }
  return place_all(entries, std::move(groups), adjacent);
}

Layout pack_separately(Entries entries, const Adjacent& adjacent) {
  std::vector<AliasGroup> groups;
  for (size_t index = 0; index < entries.size(); ++index) {
    entries[index].view.validate();
    groups.push_back({index});
  }
  return place_all(std::move(entries), std::move(groups), adjacent);
}

}  // namespace towline
