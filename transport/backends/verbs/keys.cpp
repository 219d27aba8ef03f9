#include <algorithm>

#include <towline/transport/backends/verbs/keys.hpp>

namespace towline::verbs {

GrantKeys GrantKeys::parse(std::string_view encoded, uint64_t size) {
  auto [zones, windows] = decode<VerbsKeys>(encoded);
  const auto fits_ports = [count = windows.size()](const Zone& zone) {
    return zone.costs.size() == count;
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
