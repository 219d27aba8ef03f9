#pragma once

#include <towline/common/log.hpp>
#include <towline/transport/backend/backend.hpp>
#include <towline/transport/backend/topology.hpp>
#include <towline/transport/backends/verbs/bounce_ring.hpp>
#include <towline/transport/io/loop.hpp>

namespace towline::verbs {

/// What an agent's links and inlets share. Any thread may use it.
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

  /// The ports of these rails.
  std::string describe(Rails rails) const {
    std::string listed;
    for (size_t index = 0; index < devices.size(); ++index) {
      if ((rails >> index & 1U) != 0) {
        listed += text(listed.empty() ? "" : " + ", devices[index]->describe());
      }
    }
    return listed;
  }

  /// x
  Rails nearest(const Memory& memory) const {
    if (!topology_ || (topology_->node_count() == 1 && !memory.on_device())) return kAllRails;
    return topology_->nearest(names_, topology_->locate(memory));
  }

  /// x
  Duration rail_timeout() const { return std::min(options.rail_timeout, options.peer_timeout); }

  /// One for each rail.
  const std::vector<std::shared_ptr<VerbsDevice>> devices;
  const AgentOptions& options;
  Counters& counters;
  /// One for each rail. They belong to the loop's thread.
  std::deque<BouncePool> bounce_pools;
  /// Owns the queue pairs that post.
  Loop loop{"towline-verbs"};
  /// Sets rails up, which can block.
  Loop setup_loop{"towline-mender"};

 private:
  std::vector<std::string> names_;
  /// Empty where there is one rail, or the machine cannot be read.
  std::optional<Topology> topology_;
};

}  // namespace towline::verbs
