#include "simulated/fabric/paths.hpp"

#include <algorithm>
#include <cstring>

namespace towline::test::fabric {
namespace {

constexpr uint16_t kFullMember = 0x8000;

bool same_gid(const ibv_gid& one, const ibv_gid& other) {
  return std::memcmp(one.raw, other.raw, sizeof one.raw) == 0;
}

bool has_address(const Port& port, const ibv_ah_attr& address) {
  if (!port.table.is_ethernet) return port.lid == address.dlid;
  return std::ranges::any_of(
      port.gids, [&](const auto& entry) { return same_gid(entry.second.gid, address.grh.dgid); });
}

/// Only RoCE v2 with an IPv4 address passes a router.
bool is_routable(const Port& source, const ibv_ah_attr& address) {
  if (!source.table.is_ethernet) return true;
  const auto entry = source.gids.find(address.grh.sgid_index);
  return entry != source.gids.end() && entry->second.gid_type == IBV_GID_TYPE_ROCE_V2 &&
         entry->second.gid.raw[0] == 0;
}

bool reaches(const Port& source, const Port& destination, const ibv_ah_attr& address) {
  const PortTable& from = source.table;
  const PortTable& to = destination.table;
  if (!from.is_up || !to.is_up || source.path == PathState::kNoAnswer ||
      destination.path == PathState::kNoAnswer || (from.rail < 0) != (to.rail < 0)) {
    return false;
  }
  return from.rail == to.rail || (source.host->table.rails_cross && is_routable(source, address));
}

/// Returns true if the packets of `sender` arrive at the port of `receiver`.
bool arrives(Model& model, const QueuePairRecord& sender, const QueuePairRecord& receiver) {
  const Port& source = model.port(sender.port);
  const ibv_ah_attr& address = sender.attributes.ah_attr;
  if (source.table.is_ethernet) {
    const auto entry = source.gids.find(address.grh.sgid_index);
    if (entry == source.gids.end() || !same_gid(entry->second.gid, sender.source_gid)) return false;
  }
  const Port& destination = model.port(receiver.port);
  return sender.attributes.dest_qp_num == receiver.number && source.path != PathState::kBlackHole &&
         source.table.is_ethernet == destination.table.is_ethernet &&
         has_address(destination, address) && reaches(source, destination, address);
}

/// Reserves what lies inside one host. `side` says which way the bytes go, as the network sees it.
double reserve_in_host(RequestEnd end, Resource Duplex::* side, uint64_t hash, uint64_t size,
                       double now) {
  Host& host = *end.port.host;
  const PortTable& table = end.port.table;
  double done = now;
  const auto pass = [&](Resource& resource, double rate) {
    done = std::max(done, reserve(resource, rate, size, now));
  };
  pass(end.port.links.at(hash % end.port.links.size()).*side, table.gigabits * 1e9 / 8);
  pass(host.device_links[table.place.bus].*side, kPciLinkRate);
  if (end.gpu >= 0) pass(host.device_links[host.table.gpus.at(end.gpu).bus].*side, kPciLinkRate);
  if (end.gpu < 0 || end.crosses_switch()) {
    pass(host.uplinks[table.place.pci_switch].*side, kPciLinkRate);
  }
  if (end.crosses_switch()) pass(host.gpus_through_bridges[end.gpu].*side, kGpuThroughBridgeRate);
  if (end.crosses_socket()) {
    const bool towards_port = side == &Duplex::out;
    pass(host.socket_links.at(table.place.socket() == towards_port ? 1 : 0), kSocketLinkRate);
  }
  return done;
}

}  // namespace

const Port* find_destination(const Model& model, const Port& source, const ibv_ah_attr& address) {
  for (const auto& host : model.hosts) {
    for (const Port& port : host->ports) {
      if (port.table.is_ethernet == source.table.is_ethernet && has_address(port, address)) {
        return reaches(source, port, address) ? &port : nullptr;
      }
    }
  }
  return nullptr;
}

const QueuePairRecord* find_responder(Model& model, const QueuePairRecord& initiator) {
  const auto* target = model.registry->queue_pairs.find(initiator.attributes.dest_qp_num);
  if (target == nullptr) return nullptr;
  const ibv_qp_attr& theirs = target->attributes;
  if ((theirs.qp_state != IBV_QPS_RTR && theirs.qp_state != IBV_QPS_RTS) ||
      theirs.rq_psn != initiator.attributes.sq_psn || !arrives(model, initiator, *target) ||
      !arrives(model, *target, initiator)) {
    return nullptr;
  }
  const auto partition = [&](const QueuePairRecord& end) {
    return model.port(end.port).table.partitions.at(end.attributes.pkey_index);
  };
  const uint16_t one = partition(initiator);
  const uint16_t other = partition(*target);
  const bool may_talk = ((one ^ other) & ~kFullMember) == 0 && ((one | other) & kFullMember) != 0;
  return may_talk ? target : nullptr;
}

bool RequestEnd::crosses_switch() const {
  return gpu >= 0 && port.host->table.gpus.at(gpu).pci_switch != port.table.place.pci_switch;
}

bool RequestEnd::crosses_socket() const {
  const HostTable& host = port.host->table;
  return port.table.place.socket() != (gpu >= 0 ? host.gpus.at(gpu).socket() : host.memory_socket);
}

double reserve(Resource& resource, double rate, uint64_t size, double now) {
  return resource.free_at = std::max(resource.free_at, now) + static_cast<double>(size) / rate;
}

double reserve_path(RequestEnd from, RequestEnd to, uint64_t hash, uint64_t size, double now) {
  // The sender and the switch before the receiver each pick a member by themselves.
  return std::max(reserve_in_host(from, &Duplex::out, hash >> 32, size, now),
                  reserve_in_host(to, &Duplex::in, hash >> 48, size, now));
}

}  // namespace towline::test::fabric
