#include <algorithm>
#include <map>
#include <set>

#include <towline/common/error.hpp>
#include <towline/common/units.hpp>
#include <towline/engine/pool/client/based_layout.hpp>

namespace towline::pooling {
namespace {

/// Returns the offsets of the tensors that can be overwritten without changing any other but their
/// ties.
std::set<uint64_t> replaceable_offsets(const Layout& base) {
  std::set<uint64_t> offsets;
  for (const Layout::Extent& extent : base.extents()) {
    const View& first = base.entries()[extent.entries[0]].view;
    const auto is_tied = [&](size_t index) { return base.entries()[index].view == first; };
    const bool fills_extent = first.numel() * first.dtype.size() == extent.region.size;
    if (first.is_dense() && fills_extent && std::ranges::all_of(extent.entries, is_tied)) {
      offsets.insert(first.offset);
    }
  }
  return offsets;
}

/// Returns, for each of the base's entries, the given tensor that replaces it or its tie, or null.
std::vector<const View*> find_replacements(const Layout& base, const Layout& given) {
  std::vector<const View*> replacements;
  for (const Layout::Entry& entry : base.entries()) {
    const Layout::Entry* found = given.find(entry.name);
    replacements.push_back(found != nullptr ? &found->view : nullptr);
  }
  for (const Layout::Extent& extent : base.extents()) {
    for (const size_t index : extent.entries) {
      for (const size_t twin : extent.entries) {
        if (replacements[index] != nullptr) break;
        if (base.entries()[twin].view == base.entries()[index].view)
          replacements[index] = replacements[twin];
      }
    }
  }
  return replacements;
}

/// Returns the union of `regions`, with the padding between them.
std::vector<Region> join_across_padding(std::vector<Region> regions) {
  std::vector<Region> joined;
  for (const Region& region : merge_regions(std::move(regions))) {
    if (joined.empty() || region.start - joined.back().end() >= kAlignment)
      joined.push_back(region);
    joined.back().size = region.end() - joined.back().start;
  }
  return joined;
}

/// Adds a range of `size` bytes to `used` in the first hole that has room, and returns its start.
uint64_t take_first_hole(std::vector<Region>& used, uint64_t size) {
  uint64_t start = 0;
  auto next = used.begin();
  for (; next != used.end() && next->start < start + size; ++next)
    start = align_up(next->end(), kAlignment);
  if (next == used.begin()) {
    used.insert(next, {start, size});
  } else {
    std::prev(next)->size = start + size - std::prev(next)->start;
  }
  return start;
}

}  // namespace

BasedLayout lay_over(const Layout& base, uint64_t base_tensors, const Layout& given) {
  const std::vector<Layout::Entry>& old = base.entries();
  const std::vector<const View*> replacements = find_replacements(base, given);
  std::set<uint64_t> free_places = replaceable_offsets(base);
  // This maps the offset of a given tensor, which its ties share, to its place.
  std::map<uint64_t, View> places;
  std::vector<Region> kept;
  for (size_t index = 0; index < old.size(); ++index) {
    const auto& [name, view] = old[index];
    const View* next = replacements[index];
    if (next != nullptr && index >= base_tensors) {
      throw InvalidArgumentError("the name ", quote(name), " is reserved for the base's files");
    }
    const bool is_overwritten =
        next != nullptr && next->dtype == view.dtype && next->shape == view.shape &&
        view.numel() > 0 && !places.contains(next->offset) && free_places.erase(view.offset) > 0;
    if (is_overwritten) places.emplace(next->offset, view);
    if (next == nullptr || is_overwritten) kept.push_back(view.region());
  }
  kept = join_across_padding(std::move(kept));

  std::vector<Region> used = kept;
  const auto place_of = [&](const View& view) {
    View place = View::contiguous(view.dtype, view.shape);
    if (view.numel() == 0) return place;
    const auto [found, is_new] = places.try_emplace(view.offset, place);
    if (is_new) found->second.offset = take_first_hole(used, place.region().size);
    return found->second;
  };
  std::vector<Layout::Entry> entries;
  for (size_t index = 0; index < base_tensors; ++index) {
    const View* next = replacements[index];
    entries.push_back({old[index].name, next != nullptr ? place_of(*next) : old[index].view});
  }
  for (const auto& [name, view] : given.entries()) {
    if (base.find(name) == nullptr) entries.push_back({name, place_of(view)});
  }
  const uint64_t tensors = entries.size();
  entries.insert(entries.end(), old.begin() + static_cast<ptrdiff_t>(base_tensors), old.end());
  return {Layout(std::move(entries)), tensors, std::move(kept)};
}

}  // namespace towline::pooling
