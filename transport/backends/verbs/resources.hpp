#pragma once

#include <towline/common/log.hpp>
#include <towline/transport/backend/topology.hpp>
#include <towline/transport/backends/verbs/bounce_ring.hpp>
#include <towline/transport/io/loop.hpp>

namespace towline::verbs {

/// The ports, threads and bounce pools that all of an agent's verbs links share. The backend owns
/// it, and `RailLink` and `SendQueue` refer to it. Any thread may use it.
struct VerbsResources {
  VerbsResources(std::vector<std::shared_ptr<VerbsDevice>> ports, const AgentOptions& settings,
                 Counters& counts)
      : devices(std::move(ports)), options(settings), counters(counts) {
    for (const auto& device : devices) {
      names_.push_back(device->name());
      bounce_pools.emplace_back(*device);
    }
    if (devices.size() < 2) return;
    const Status status = attempt([&] { topology_.emplace(); });
    if (!status.ok()) warn(status.within("all rails will count as equally near").message());
  }

  /// Describes the ports of these rails.
  std::string describe(Rails rails) const {
    std::string listed;
    for (size_t index = 0; index < devices.size(); ++index) {
      if ((rails >> index & 1U) != 0) {
        listed += text(listed.empty() ? "" : " + ", devices[index]->describe());
      }
    }
    return listed;
  }

  /// Returns the rails that are nearest to `memory`, or all rails if the topology cannot tell.
  Rails nearest(const Memory& memory) const {
    if (!topology_ || (topology_->node_count() == 1 && !memory.on_device())) return kAllRails;
    return topology_->nearest(names_, topology_->locate(memory));
  }

  /// Returns how long a request may go unacknowledged. A rail must not take longer to fail than a
  /// peer does.
  Duration rail_timeout() const { return std::min(options.rail_timeout, options.peer_timeout); }

  /// The local port of each rail.
  const std::vector<std::shared_ptr<VerbsDevice>> devices;
  const AgentOptions& options;
  Counters& counters;
  /// The bounce pool of each rail. The pools belong to the posting loop.
  std::deque<BouncePool> bounce_pools;
  /// The posting loop owns the initiator's queue pairs. It posts their requests and polls their
  /// completions.
  Loop loop{"towline-verbs"};
  /// The setup loop makes and connects queue pairs, which can block.
  Loop setup_loop{"towline-rails"};

 private:
  std::vector<std::string> names_;
  /// This is empty if there is only one rail, or the machine's topology cannot be read.
  std::optional<Topology> topology_;
};

}  // namespace towline::verbs
