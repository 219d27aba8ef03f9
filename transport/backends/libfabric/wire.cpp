#include <algorithm>

#include <towline/transport/backends/libfabric/pairing.hpp>
#include <towline/transport/backends/libfabric/wire.hpp>

namespace towline::libfabric {

FabricGrantKeys::FabricGrantKeys(FabricKeys keys, uint64_t size, size_t ports)
    : zones(std::move(keys.zones)) {
  const auto has_every_cost = [&](const Zone& zone) { return zone.costs.size() == ports; };
  if (keys.windows.size() != ports || zones.empty() || zones.back().end < size ||
      !std::ranges::is_sorted(zones, {}, &Zone::end) ||
      !std::ranges::all_of(zones, has_every_cost)) {
    throw FormatError("the grant's keys are damaged");
  }
  for (const Zone& zone : zones) {
    for (const size_t port : nearest_devices(zone.costs)) {
      windows.try_emplace(port, std::move(keys.windows[port].value), size);
    }
  }
}

}  // namespace towline::libfabric
