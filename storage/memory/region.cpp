#include <algorithm>

#include <towline/common/error.hpp>
#include <towline/storage/memory/region.hpp>

namespace towline {

std::vector<Region> merge_regions(std::vector<Region> regions, uint64_t page) {
  std::ranges::sort(regions);
  std::vector<Region> merged;
  for (const Region& region : regions) {
    if (region.end() < region.start) {
      throw InvalidArgumentError("the region of ", region.size, " bytes at ", region.start,
                                 " runs past the end of the address space");
    }
    if (region.size == 0) continue;
    if (merged.empty() || region.start / page > (merged.back().end() - 1) / page + 1) {
      merged.push_back(region);
    } else {
      merged.back().size = std::max(merged.back().end(), region.end()) - merged.back().start;
    }
  }
  return merged;
}

}  // namespace towline
