#include <algorithm>

#include <towline/transport/backends/verbs/pairing.hpp>

namespace towline::verbs {
namespace {

/// Returns the reason why two working ports cannot talk, or null.
const char* find_obstacle(const PortState& local, const PortState& remote) {
  if (local.ethernet != remote.ethernet) {
    return "one side's port is InfiniBand and the other's is RoCE";
  }
  if (local.gid.type != remote.gid.type || local.gid.is_ipv4() != remote.gid.is_ipv4()) {
    return "the ports' GIDs differ in their RoCE or IP version (see gid_index)";
  }
  if (shared_partition(local, remote) == 0) {
    return "the ports share no partition in which one is a full member (see partition_key)";
  }
  return nullptr;
}

bool share_subnet(const PortState& local, const PortState& remote) {
  const int bits = std::min<int>({local.prefix_bits, remote.prefix_bits, 128});
  for (int bit = 0; bit < bits; ++bit) {
    const unsigned differing = local.gid.address[bit / 8] ^ remote.gid.address[bit / 8];
    if ((differing & (0x80U >> (bit % 8))) != 0) return false;
  }
  return local.ethernet || local.manager_lid == remote.manager_lid;
}

bool share_pci_address(const PortState& local, const PortState& remote) {
  return !local.bus_id.empty() && local.bus_id == remote.bus_id && local.number == remote.number;
}

bool are_built_alike(const PortTable& local, const PortTable& remote) {
  size_t shared = 0;
  for (const auto& [ours] : local.ports) {
    for (const auto& [theirs] : remote.ports) shared += share_pci_address(ours, theirs) ? 1 : 0;
  }
  return 2 * shared > std::min(local.ports.size(), remote.ports.size());
}

}  // namespace

int64_t count_ports(const PortTable& table, bool ethernet, size_t among_first) {
  const std::span ports = std::span(table.ports).first(std::min(among_first, table.ports.size()));
  return std::ranges::count(ports, ethernet, [](const auto& port) { return port.value.ethernet; });
}

uint16_t shared_partition(const PortState& local, const PortState& remote) {
  for (const PartitionKey& ours : local.partitions) {
    for (const PartitionKey& theirs : remote.partitions) {
      const bool may_talk = ours.is_full_member() || theirs.is_full_member();
      if (may_talk && ours.partition() == theirs.partition()) return ours.partition();
    }
  }
  return 0;
}

std::vector<RailCandidate> list_candidates(const PortTable& local, const PortTable& remote,
                                           uint32_t seed) {
  const bool by_list = local.listed && remote.listed;
  const bool by_address = !by_list && are_built_alike(local, remote);
  std::vector<RailCandidate> found;
  for (uint32_t here = 0; here < local.ports.size(); ++here) {
    const PortState& ours = local.ports[here].value;
    const bool as_many = count_ports(local, ours.ethernet) == count_ports(remote, ours.ethernet);
    for (uint32_t there = 0; there < remote.ports.size(); ++there) {
      const PortState& theirs = remote.ports[there].value;
      if (!ours.works() || !theirs.works() || find_obstacle(ours, theirs) != nullptr) continue;
      const int64_t offset =
          count_ports(remote, ours.ethernet, there) - count_ports(local, ours.ethernet, here);
      const bool by_position = by_list || as_many;
      found.push_back({{here, there},
                       ours.rate,
                       theirs.rate,
                       share_subnet(ours, theirs),
                       by_address ? share_pci_address(ours, theirs) : by_position && offset == 0,
                       by_position ? offset : offset + seed});
    }
  }
  return found;
}

std::string explain_no_candidates(const PortTable& local, const PortTable& remote) {
  const char* reason = "all of this side's ports are down";
  bool is_compared = false;
  for (const auto& [ours] : local.ports) {
    if (ours.works() && !is_compared) reason = "all of the peer's ports are down";
    for (const auto& [theirs] : remote.ports) {
      const char* obstacle = ours.works() && theirs.works() ? find_obstacle(ours, theirs) : nullptr;
      // An obstacle between ports of one link layer says more than a difference of link layers.
      if (obstacle == nullptr || (is_compared && ours.ethernet != theirs.ethernet)) continue;
      reason = obstacle;
      is_compared = true;
    }
  }
  return reason;
}

size_t count_bulk_pairs(const PortState& local, const PortState& remote) {
  // Reads on one queue pair are reported to stop at 35 to 38 GB/s, however fast the port is.
  constexpr uint64_t kRateOfOnePair = 25'000'000'000;
  // Each end of a bond hashes a queue pair to one member, so it takes many to fill them all. With
  // two members and fair hashes, 8 pairs fall short in a third of connections, and 16 in 1 of 25.
  constexpr size_t kPairsForEachMember = 8;
  const uint64_t rate = std::min(local.rate, remote.rate);
  const size_t members = std::max(local.bond_members, remote.bond_members);
  const size_t for_rate = rate / kRateOfOnePair + (rate % kRateOfOnePair != 0 ? 1 : 0);
  return std::clamp<size_t>(std::max(for_rate, members > 1 ? kPairsForEachMember * members : 0), 1,
                            kMaxBulkPairs);
}

}  // namespace towline::verbs
