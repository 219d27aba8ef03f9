#include <ifaddrs.h>
#include <netinet/in.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include <towline/common/error.hpp>
#include <towline/common/parse.hpp>
#include <towline/common/system.hpp>
#include <towline/transport/backends/verbs/port_state.hpp>

namespace towline::verbs {
namespace {

/// Returns an IP address in the form of a GID. An IPv4 address comes after twelve bytes of `fill`.
std::array<uint8_t, 16> widen(const sockaddr& address, uint8_t fill) {
  std::array<uint8_t, 16> wide{};
  if (address.sa_family == AF_INET6) {
    std::memcpy(wide.data(), &reinterpret_cast<const sockaddr_in6&>(address).sin6_addr, 16);
  } else if (address.sa_family == AF_INET) {
    std::fill_n(wide.begin(), 10, fill);
    wide[10] = wide[11] = 0xff;
    std::memcpy(&wide[12], &reinterpret_cast<const sockaddr_in&>(address).sin_addr, 4);
  }
  return wide;
}

/// A GID does not tell its mask, so this finds the interface that has the same address. In a
/// container that cannot see the interface, the subnet is taken to be the usual /24 or /64.
uint8_t read_prefix_bits(const Gid& gid) {
  ifaddrs* listed = nullptr;
  if (gid.type == Gid::Type::kInfiniBand || ::getifaddrs(&listed) != 0) listed = nullptr;
  const std::unique_ptr<ifaddrs, decltype(&::freeifaddrs)> owned(listed, ::freeifaddrs);
  for (const ifaddrs* each = listed; each != nullptr; each = each->ifa_next) {
    if (each->ifa_addr == nullptr || each->ifa_netmask == nullptr) continue;
    if (widen(*each->ifa_addr, 0) != gid.address) continue;
    int bits = 0;
    for (const uint8_t byte : widen(*each->ifa_netmask, 0xff)) bits += std::popcount(byte);
    return static_cast<uint8_t>(bits);
  }
  return gid.is_ipv4() ? 120 : 64;
}

/// Returns the number of links that carry a bond's traffic at once, or 1 if there is no bond.
uint8_t count_bond_members(const ibv_device& device) {
  std::error_code absent;
  for (const auto& interface :
       std::filesystem::directory_iterator(text(device.ibdev_path, "/device/net"), absent)) {
    const auto bond = interface.path() / "master/bonding";
    const std::string members(trim(read_attribute(bond / "slaves")));
    if (members.empty() || read_attribute(bond / "mode").starts_with("active-backup")) continue;
    return static_cast<uint8_t>(1 + std::ranges::count(members, ' '));
  }
  return 1;
}

uint64_t read_line_rate(const ibv_device& device, uint8_t number, const ibv_port_attr& port) {
  // Each field has one bit set. The speeds are those of one lane, from SDR to NDR, in Mb/s.
  constexpr std::array<uint64_t, 9> kLanes{1, 4, 8, 12, 2, 0, 0, 0, 0};
  constexpr std::array<uint64_t, 9> kSpeeds{2500, 5000, 10000, 10000, 14000, 25000, 50000, 100000};
  const uint64_t megabits = kLanes.at(std::countr_zero(port.active_width)) *
                            kSpeeds.at(std::countr_zero(port.active_speed));
  // XDR and later speeds do not fit in that field, but sysfs has them, as "800 Gb/sec (4X XDR)".
  const std::string line = read_attribute(text(device.ibdev_path, "/ports/", int{number}, "/rate"));
  const auto gigabits = to_number<uint64_t>(std::string_view(line).substr(0, line.find(' ')));
  return std::max(megabits, 1000 * gigabits.value_or(0)) * 1'000'000 / 8;
}

void read_active_port(ibv_context* context, const AgentOptions& options, PortState& state) {
  const ibv_device& device = *context->device;
  ibv_port_attr port{};
  ibv_device_attr limits{};
  int reason = ibv().query_port(context, state.number, &port);
  if (reason == 0) reason = ibv().query_device(context, &limits);
  if (reason != 0) throw ResourceError("the port has broken down: ", errno_text(reason));
  state.ethernet = port.link_layer == IBV_LINK_LAYER_ETHERNET;
  if (port.state != IBV_PORT_ACTIVE) throw ResourceError(kPortIsDown);
  state.gid = choose_gid(read_gids(context, state.number, port), options.gid_index);
  state.prefix_bits = read_prefix_bits(state.gid);
  state.lid = port.lid;
  state.manager_lid = port.sm_lid;
  state.needs_global_route = state.ethernet || (port.flags & IBV_QPF_GRH_REQUIRED) != 0;
  state.mtu = port.active_mtu;
  state.max_reads = static_cast<uint8_t>(std::clamp(limits.max_qp_rd_atom, 1, 255));
  // A bond of IP-over-InfiniBand interfaces does not join the ports for RDMA.
  state.bond_members = state.ethernet ? count_bond_members(device) : 1;
  state.rate = read_line_rate(device, state.number, port) * state.bond_members;
  state.traffic_class = choose_traffic_class(device, state.number, state.ethernet, options).value;
  state.service_level = choose_service_level(options).value;
  state.partitions = choose_partitions(context, state.number, port, options);
}

}  // namespace

bool PortState::has_address_of(const PortState& earlier) const {
  return works() && gid == earlier.gid && lid == earlier.lid;
}

std::string PortState::name() const { return text(printable(device), ':', int{number}); }

std::string PortState::describe() const {
  return text(printable(device), " port ", int{number}, works() ? ", " + gid.describe() : "");
}

std::string bus_id_of(const ibv_device& device) {
  std::error_code absent;
  return std::filesystem::read_symlink(text(device.ibdev_path, "/device"), absent).filename();
}

std::vector<Gid> read_gids(ibv_context* context, uint8_t port_number, const ibv_port_attr& port) {
  std::vector<Gid> table;
  for (int index = 0; index < port.gid_tbl_len; ++index) {
    ibv_gid_entry entry{};
    if (ibv().query_gid(context, port_number, index, &entry, 0, sizeof entry) != 0) {
      continue;  // Tables have holes where addresses were removed.
    }
    Gid& gid = table.emplace_back(index);
    if (entry.gid_type == IBV_GID_TYPE_ROCE_V1) gid.type = Gid::Type::kRoceV1;
    if (entry.gid_type == IBV_GID_TYPE_ROCE_V2) gid.type = Gid::Type::kRoceV2;
    std::memcpy(gid.address.data(), entry.gid.raw, gid.address.size());
  }
  return table;
}

PortState read_port(ibv_context* context, uint8_t port_number, const AgentOptions& options) {
  PortState state;
  state.device = context->device->name;
  state.number = port_number;
  state.bus_id = bus_id_of(*context->device);
  try {
    read_active_port(context, options, state);
  } catch (const ResourceError& error) {
    state.problem = error.what();
  }
  return state;
}

}  // namespace towline::verbs
