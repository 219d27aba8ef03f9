#include <algorithm>
#include <tuple>

#include <towline/transport/backend/rail_choice.hpp>

namespace towline {
namespace {

bool reaches(const PortCosts& costs, uint32_t port) {
  return port < costs.size() && costs[port] != kUnreachable;
}

/// Tracks how much of each of one host's ports the chosen rails have used.
class PortLoads {
 public:
  explicit PortLoads(const PortCosts& costs)
      : costs_(costs), is_offered_(costs.size()), used_(costs.size()) {}

  void offer(uint32_t port) { is_offered_[port] = true; }

  /// Returns the rate that `port` can still give. Ports that stand in for a nearer one give one
  /// port's rate between them, since each has traffic of its own.
  double room(uint32_t port, uint64_t rate) const {
    auto share = static_cast<double>(std::max<uint64_t>(rate, 1));
    if (costs_[port] > std::ranges::min(costs_)) share /= static_cast<double>(count_as_near(port));
    const double left = share - used_[port];
    return left > share / 64 ? left : 0;
  }

  void use(uint32_t port, double rate) { used_[port] += rate; }

  /// Counts the offered ports that are as near as `port`.
  int64_t count_as_near(uint32_t port) const {
    int64_t count = 0;
    for (size_t other = 0; other < costs_.size(); ++other) {
      count += is_offered_[other] && costs_[other] == costs_[port] ? 1 : 0;
    }
    return count;
  }

 private:
  const PortCosts& costs_;
  std::vector<bool> is_offered_;
  std::vector<double> used_;
};

struct RankedCandidate {
  const RailCandidate* candidate;
  int cost;
  int64_t turn = 0;

  auto order() const {
    return std::tuple(cost, !candidate->same_subnet, !candidate->alike, turn, candidate->ports);
  }
};

}  // namespace

std::vector<PortPair> choose_rails(std::span<const RailCandidate> candidates, const PortCosts& here,
                                   const PortCosts& there) {
  PortLoads ours(here);
  PortLoads theirs(there);
  std::vector<RankedCandidate> ranked;
  uint64_t fastest = 0;
  for (const RailCandidate& candidate : candidates) {
    const auto [local, remote] = candidate.ports;
    if (!reaches(here, local) || !reaches(there, remote)) continue;
    ours.offer(local);
    theirs.offer(remote);
    fastest = std::max(fastest, std::min(candidate.local_rate, candidate.remote_rate));
    ranked.push_back({&candidate, here[local] + there[remote]});
  }

  // The turns go round the ports that could take each other's place in a pair.
  std::map<std::pair<uint32_t, int>, int64_t> partners_of_local;
  std::map<std::pair<uint32_t, int>, int64_t> partners_of_remote;
  for (const RankedCandidate& each : ranked) {
    ++partners_of_local[{each.candidate->ports.local, each.cost}];
    ++partners_of_remote[{each.candidate->ports.remote, each.cost}];
  }
  for (RankedCandidate& each : ranked) {
    const auto [local, remote] = each.candidate->ports;
    const int64_t round =
        std::max(partners_of_local[{local, each.cost}], partners_of_remote[{remote, each.cost}]);
    each.turn = (each.candidate->offset % round + round) % round;
  }
  std::ranges::sort(ranked, {}, &RankedCandidate::order);

  std::vector<PortPair> chosen;
  double total = 0;
  int farthest = 0;
  for (const auto& [candidate, cost, turn] : ranked) {
    if (cost > farthest && total > 0 && 2 * total >= 0.99 * static_cast<double>(fastest)) break;
    farthest = cost;
    const auto [local, remote] = candidate->ports;
    const double rate = std::min(ours.room(local, candidate->local_rate),
                                 theirs.room(remote, candidate->remote_rate));
    if (rate == 0) continue;
    ours.use(local, rate);
    theirs.use(remote, rate);
    total += rate;
    chosen.push_back(candidate->ports);
  }
  return chosen;
}

}  // namespace towline
