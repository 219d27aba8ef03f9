#include <algorithm>
#include <array>
#include <set>

#include <towline/transport/backends/verbs/pairing.hpp>
#include <towline/transport/backends/verbs/rail_table.hpp>

namespace towline::verbs {
namespace {

constexpr Duration kWaitForNewRail = std::chrono::milliseconds(250);

/// Returns true if a port works, and did not before or had another address.
bool is_renewed(const PortTable& now, const PortTable& before, size_t index) {
  if (index >= before.ports.size()) return false;
  const PortState& port = now.ports[index].value;
  const PortState& earlier = before.ports[index].value;
  return port.works() && !earlier.has_address_of(port);
}

}  // namespace

RailTable::RailTable(const VerbsResources& resources, Backlog& backlog, MakeRail make_rail)
    : resources_(resources), backlog_(backlog), make_rail_(std::move(make_rail)) {}

bool RailTable::set_ports(PortTable remote) {
  if (remote.ports.size() > kMaxPorts || remote.ports.size() < remote_.ports.size()) {
    throw FormatError("the peer's list of ports is damaged");
  }
  PortTable local = resources_.port_table();
  if (encode(local, remote) == encode(local_, remote_)) return false;
  for (RailRecord& record : records_) {
    const auto [here, there] = record.rail->ports();
    if (is_renewed(local, local_, here) || is_renewed(remote, remote_, there))
      record.redial_at = {};
    record.wanted = false;
  }
  local_ = std::move(local);
  remote_ = std::move(remote);
  const uint64_t guid = resources_.devices.front()->limits().node_guid;
  candidates_ = list_candidates(local_, remote_, (guid * 0x9e3779b97f4a7c15U) >> 40U);
  want_standing_rails();
  for (auto& placement : placements_) want_best(placement);
  return true;
}

std::vector<size_t> RailTable::want(std::span<const PortPair> pairs) {
  std::vector<size_t> wanted;
  for (const PortPair& ports : pairs) {
    if (!indices_.contains(ports)) {
      if (records_.size() == kPortTableSlot) continue;
      records_.push_back({make_rail_(records_.size(), ports),
                          Backoff(4 * resources_.options.rail_timeout),
                          Clock::now() + kWaitForNewRail});
      indices_[ports] = records_.size() - 1;
    }
    records_[wanted.emplace_back(indices_[ports])].wanted = true;
  }
  return wanted;
}

void RailTable::want_standing_rails() {
  const PortCosts here(local_.ports.size());
  const PortCosts there(remote_.ports.size());
  std::vector<PortPair> pairs = choose_rails(candidates_, here, there);
  // If the peer has fewer ports, those that are left over get a rail too, in case the others' paths
  // fail. A port whose partner is only down waits for it.
  for (uint32_t port = 0; port < here.size(); ++port) {
    if (std::ranges::find(pairs, port, &PortPair::local) != pairs.end()) continue;
    const bool ethernet = local_.ports[port].value.ethernet;
    if (count_ports(local_, ethernet) <= count_ports(remote_, ethernet)) continue;
    PortCosts alone(here.size(), kUnreachable);
    alone[port] = 0;
    const std::vector<PortPair> spare = choose_rails(candidates_, alone, there);
    if (!spare.empty()) pairs.push_back(spare.front());
  }
  std::ranges::sort(pairs);
  want(pairs);
}

void RailTable::want_best(Placements::value_type& placement) {
  const auto& [here, there] = placement.first;
  placement.second.best = want(choose_rails(candidates_, here, there));
}

std::pair<Affinity, bool> RailTable::affinity_of(const PortCosts& here, const PortCosts& there) {
  const auto next = static_cast<Affinity>(placements_.size() + 1);
  const auto [placement, is_new] = placements_.try_emplace({here, there}, RailPlacement{next});
  if (is_new) {
    const Status placed = attempt([&, &added = *placement] {
      want_best(added);
      assign(added);
    });
    if (!placed.ok()) placements_.erase(placement);
    placed.check();
  }
  return {placement->second.affinity, is_new};
}

void RailTable::assign_all() {
  for (const auto& placement : placements_) assign(placement);
}

void RailTable::assign(const Placements::value_type& placement) {
  const auto now = Clock::now();
  const auto& [affinity, best] = placement.second;
  Rails serving;
  bool is_awaited = false;
  for (const size_t index : best) {
    const RailRecord& record = records_[index];
    serving[index] = record.is_up() && now >= record.slow_until;
    is_awaited |= !record.tried && now < record.awaited_until;
  }
  if (!is_awaited && (best.empty() || serving.count() < best.size())) {
    serving = choose_live(placement.first, false);
    if (serving.none()) serving = choose_live(placement.first, true);
    // If no rail can carry the bytes, any may take the slices, and so say why.
    if (serving.none()) serving.set();
  }
  backlog_.assign(affinity, serving);
}

Rails RailTable::choose_live(const Placements::key_type& costs, bool slow_too) const {
  const auto now = Clock::now();
  std::vector<RailCandidate> live;
  std::ranges::copy_if(candidates_, std::back_inserter(live), [&](const RailCandidate& candidate) {
    const auto found = indices_.find(candidate.ports);
    if (found == indices_.end()) return false;
    const RailRecord& record = records_[found->second];
    return record.is_up() && (slow_too || now >= record.slow_until);
  });
  Rails chosen;
  for (const PortPair& ports : choose_rails(live, costs.first, costs.second)) {
    chosen.set(indices_.at(ports));
  }
  return chosen;
}

std::vector<size_t> RailTable::nearest_live_ports(std::span<const Zone> zones) const {
  std::bitset<kMaxPorts> live;
  for (const RailRecord& record : records_) {
    if (record.is_up()) live.set(record.rail->ports().local);
  }
  std::bitset<kMaxPorts> nearest;
  for (const auto& [end, costs] : zones) {
    uint8_t least = kUnreachable - 1;
    for (size_t port = 0; port < costs.size(); ++port) {
      if (live[port]) least = std::min(least, costs[port]);
    }
    for (size_t port = 0; port < costs.size(); ++port) {
      if (live[port] && costs[port] == least) nearest.set(port);
    }
  }
  std::vector<size_t> ports;
  for (size_t port = 0; port < local_.ports.size(); ++port) {
    if (nearest[port]) ports.push_back(port);
  }
  return ports;
}

bool RailTable::has_unused_remote_port() const {
  std::set<uint32_t> used;
  for (const RailRecord& record : records_) {
    if (record.is_up()) used.insert(record.rail->ports().remote);
  }
  return used.size() < remote_.ports.size();
}

std::string RailTable::describe() const {
  // A port is listed by the best state of any of its rails.
  enum PortPhase : uint8_t { kDown, kConnecting, kUp };
  std::map<uint32_t, PortPhase> ports;
  for (const RailRecord& record : records_) {
    PortPhase& best = ports[record.rail->ports().local];
    best = std::max(best, record.is_up()                   ? kUp
                          : record.wanted && !record.tried ? kConnecting
                                                           : kDown);
  }
  std::array<std::string, 3> lists;
  for (const auto& [port, phase] : ports) {
    std::string& list = lists.at(phase);
    list += text(list.empty() ? "" : " + ", local_.ports[port].value.describe());
  }
  auto& [down, connecting, up] = lists;
  std::string unpaired;
  for (uint32_t port = 0; port < local_.ports.size(); ++port) {
    const PortState& state = local_.ports[port].value;
    if (ports.contains(port) || !state.works()) continue;
    unpaired += text(unpaired.empty() ? "" : " + ", state.name());
  }
  if (!connecting.empty()) up += text(up.empty() ? "" : "; ", "still connecting: ", connecting);
  if (!down.empty()) up += text(up.empty() ? "" : "; ", "down: ", down);
  if (!unpaired.empty()) up += text(up.empty() ? "" : "; ", "no partner at the peer: ", unpaired);
  return up;
}

std::vector<RailStatus> RailTable::statuses() const {
  std::vector<RailStatus> listed;
  for (const auto& [ports, index] : indices_) {
    const RailRecord& record = records_[index];
    const PortState& here = local_.ports[ports.local].value;
    const PortState& there = remote_.ports[ports.remote].value;
    std::string problem;
    if (!record.is_up()) {
      problem = !here.works()    ? here.problem
                : !there.works() ? "at the peer, " + printable(there.problem)
                : record.tried   ? record.problem.message()
                                 : "it has not answered yet";
    }
    listed.push_back({here.name(), there.name(), here.rate, there.rate, record.details, problem,
                      record.rail->bytes(), record.wanted && !record.tried});
  }
  return listed;
}

}  // namespace towline::verbs
