#pragma once

#include <compare>
#include <cstdint>
#include <vector>

namespace towline {

/// A range of bytes: of the address space, or of a layout.
struct Region {
  uint64_t start = 0;
  uint64_t size = 0;

  uint64_t end() const { return start + size; }
  /// For a region of the address space.
  void* pointer() const { return reinterpret_cast<void*>(start); }  // NOLINT(*-no-int-to-ptr)
  bool contains(const Region& other) const { return start <= other.start && other.end() <= end(); }
  bool overlaps(const Region& other) const { return start < other.end() && other.start < end(); }
  auto operator<=>(const Region&) const = default;
};

/// Adds `next` to a list, or to the list's last region if it starts where that ends.
template <class List>
void append_region(List& regions, Region next) {
  if (!regions.empty() && regions.back().end() == next.start) {
    regions.back().size += next.size;
  } else {
    regions.push_back(next);
  }
}

/// The union of `regions` as the fewest regions, in order. Empty ones are dropped.
/// With a `page` above one, regions also merge when the pages that they lie on touch.
std::vector<Region> merge_regions(std::vector<Region> regions, uint64_t page = 1);

}  // namespace towline
