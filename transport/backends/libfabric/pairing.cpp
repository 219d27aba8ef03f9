#include <algorithm>

#include <towline/transport/backends/libfabric/pairing.hpp>

namespace towline::libfabric {

std::vector<size_t> nearest_devices(const PortCosts& costs) {
  const auto least = std::ranges::min_element(costs);
  std::vector<size_t> nearest;
  for (size_t device = 0; device < costs.size(); ++device) {
    if (costs[device] == *least) nearest.push_back(device);
  }
  return nearest;
}

DevicePairs pair_devices(const PortCosts& here, const PortCosts& there) {
  const std::vector local = nearest_devices(here);
  const std::vector remote = nearest_devices(there);
  DevicePairs pairs(here.size());
  for (size_t pair = 0; pair < std::max(local.size(), remote.size()); ++pair) {
    pairs[local[pair % local.size()]].push_back(remote[pair % remote.size()]);
  }
  return pairs;
}

std::vector<Span> spans_near(size_t device, const Memory& memory, std::span<const Zone> zones,
                             std::span<const Region> regions) {
  std::vector<Span> spans;
  Memory::Locator locator(memory);
  auto zone = zones.begin();
  for (const Region& region : regions) {
    for (uint64_t at = region.start; at < region.end();) {
      while (zone->end <= at) ++zone;
      const Region part{at, std::min(region.end(), zone->end) - at};
      at = part.end();
      if (zone->costs[device] != std::ranges::min(zone->costs)) continue;
      locator.each_part(part, [&](std::span<std::byte> bytes) {
        spans.push_back({bytes.data(), bytes.size(), memory.spans()[locator.index()].owner});
      });
    }
  }
  return spans;
}

}  // namespace towline::libfabric
