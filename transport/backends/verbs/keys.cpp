#include <algorithm>

#include <towline/transport/backends/verbs/keys.hpp>

namespace towline::verbs {

GrantKeys GrantKeys::parse(std::string_view encoded, uint64_t size) {
  auto [zones, windows] = decode<VerbsKeys>(encoded);
  const auto fits_ports = [count = windows.size()](const Zone& zone) {
    const auto is_known = [](uint8_t cost) {
      return cost <= static_cast<uint8_t>(Topology::Distance::kMachine) || cost == kUnreachable;
    };
    return zone.costs.size() == count && std::ranges::all_of(zone.costs, is_known);
  };
  if (zones.empty() || zones.back().end < size || windows.size() > kMaxPorts ||
      !std::ranges::is_sorted(zones, {}, &Zone::end) || !std::ranges::all_of(zones, fits_ports)) {
    throw FormatError("the grant's zones do not fit its layout and keys");
  }
  GrantKeys keys{std::move(zones), {}};
  for (auto& [of_port] : windows) {
    if (of_port.empty()) {
      for (Zone& zone : keys.zones) zone.costs[keys.ports.size()] = kUnreachable;
      keys.ports.emplace_back();
    } else {
      keys.ports.emplace_back(RemoteKeys(std::move(of_port), size));
    }
  }
  return keys;
}

}  // namespace towline::verbs
