#include "simulated/fabric/host_table.hpp"

#include <algorithm>
#include <array>
#include <cstdio>
#include <map>
#include <stdexcept>

#include <towline/common/text.hpp>

namespace towline::test::fabric {
namespace {

/// Returns an address in 198.18.0.0/15, which is set aside for benchmarks and never routed.
constexpr uint32_t address_of(uint32_t second, uint32_t third) {
  return 198U << 24 | second << 16 | third << 8 | 10;
}

using Buses = std::array<int, 8>;

/// Returns a host with eight GPUs, each beside an InfiniBand port, and two dual-port Ethernet cards
/// of which only the first port is cabled.
HostTable eight_rails(const Buses& nics, const Buses& gpus, std::array<PciPlace, 2> cards) {
  HostTable host;
  const auto name = [&] { return text("mlx5_", host.ports.size()); };
  for (int rail = 0; rail < 8; ++rail) {
    host.gpus.push_back({gpus.at(rail), rail});
    host.ports.push_back({name(), {nics.at(rail), rail}, rail});
    if (rail % 4 != 0) continue;
    for (const int function : {0, 1}) {
      PciPlace place = cards.at(rail / 4);
      place.function = function;
      host.ports.push_back({.name = name(),
                            .place = place,
                            .rail = -1,
                            .is_ethernet = true,
                            .gigabits = 100,
                            .base_address = function == 0 ? address_of(19, 100 + rail / 4) : 0,
                            .is_up = function == 0,
                            .takes_gpu_memory = false,
                            .part_id = 4125});
    }
  }
  return host;
}

HostTable dgx() {
  return eight_rails({0x18, 0x40, 0x4f, 0x5e, 0x9a, 0xc0, 0xce, 0xdc},
                     {0x1b, 0x43, 0x52, 0x61, 0x9d, 0xc3, 0xd1, 0xdf}, {{{0x29, 8}, {0xaa, 9}}});
}

HostTable hgx() {
  return eight_rails({0x1a, 0x3c, 0x4d, 0x5e, 0x9c, 0xbc, 0xcc, 0xdc},
                     {0x19, 0x3b, 0x4c, 0x5d, 0x9b, 0xbb, 0xcb, 0xdb}, {{{0x1b, 0}, {0x9d, 4}}});
}

HostTable roce(int prefix_length, bool rails_cross) {
  HostTable host = dgx();
  host.rails_cross = rails_cross;
  for (PortTable& port : host.ports) {
    if (port.rail < 0) continue;
    port.is_ethernet = true;
    port.base_address = address_of(18, port.rail);
    port.prefix_length = prefix_length;
  }
  return host;
}

HostTable flat_roce() {
  HostTable host = roce(16, true);
  // Each host has a /24 of the /16, so the first three bytes of an address say nothing of its rail.
  for (PortTable& port : host.ports) {
    if (port.rail >= 0) port.base_address = address_of(18, 0) + port.rail;
  }
  return host;
}

HostTable bonded() {
  HostTable host;
  for (int rail = 0; rail < 4; ++rail) {
    const int bus = 0x10 + 0x40 * rail;
    host.gpus.insert(host.gpus.end(), {{bus + 1, rail}, {bus + 2, rail}});
    host.ports.push_back(
        {text("mlx5_bond_", rail), {bus, rail}, rail, true, 200, 2, address_of(18, rail)});
  }
  return host;
}

HostTable small() {
  return {{{"ibp33s0", {0x21, 0}, 0, false, 200}, {"ibp161s0", {0xa1, 1}, 4, false, 200}},
          {{0x22, 0}, {0x23, 0}, {0xa2, 1}, {0xa3, 1}}};
}

HostTable null_host(int ports) {
  HostTable host{.ports = {}, .is_null = true};
  for (int rail = 0; rail < ports; ++rail) {
    host.ports.push_back({text("null", rail), {0x10 * (rail + 1), rail}, rail});
  }
  return host;
}

}  // namespace

std::string PciPlace::bus_id() const {
  std::array<char, 32> spelled{};
  std::snprintf(spelled.data(), spelled.size(), "0000:%02x:00.%x", bus, function);
  return spelled.data();
}

HostTable host_table(std::string_view name) {
  const std::map<std::string_view, HostTable> tables = {{"bonded", bonded()},
                                                        {"dgx", dgx()},
                                                        {"hgx", hgx()},
                                                        {"null", null_host(1)},
                                                        {"null_pair", null_host(2)},
                                                        {"roce_flat", flat_roce()},
                                                        {"roce_isolated", roce(24, false)},
                                                        {"roce_routed", roce(24, true)},
                                                        {"small", small()}};
  if (const auto found = tables.find(name); found != tables.end()) return found->second;
  std::string names;
  for (const auto& [each, table] : tables) names += text(names.empty() ? "" : ", ", each);
  throw std::invalid_argument(text("there is no modelled host '", name, "' (try ", names, ')'));
}

}  // namespace towline::test::fabric
