#pragma once

#include <compare>
#include <cstdint>
#include <vector>

namespace towline {

/// A range of bytes, either of the address space or of a layout.
struct Region {
  uint64_t start = 0;
  uint64_t size = 0;

  uint64_t end() const { return start + size; }
  /// Returns the start as a pointer, for a region of the address space.
  void* pointer() const { return reinterpret_cast<void*>(start); }  // NOLINT(*-no-int-to-ptr)
  bool contains(const Region& other) const { return start <= other.start && other.end() <= end(); }
  bool overlaps(const Region& other) const { return start < other.end() && other.start < end(); }
  auto operator<=>(const Region&) const = default;
};

/// Appends `next` to a list. If it starts where the list's last region ends, that region grows
/// instead.
template <class List>
void append_region(List& regions, Region next) {
  if (!regions.empty() && regions.back().end() == next.start) {
    regions.back().size += next.size;
  } else {
    regions.push_back(next);
  }
}

/// Returns the union of `regions` as the fewest regions, in order. Empty ones are dropped. With a
/// `page` above one, regions also merge when the pages that they lie on touch.
std::vector<Region> merge_regions(std::vector<Region> regions, uint64_t page = 1);

}  // namespace towline
