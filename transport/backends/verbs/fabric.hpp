#pragma once

#include <towline/transport/backend/backend.hpp>
#include <towline/transport/backend/topology.hpp>
#include <towline/transport/backends/verbs/bounce_ring.hpp>
#include <towline/transport/backends/verbs/rail_end.hpp>
#include <towline/transport/io/loop.hpp>

namespace towline::verbs {

/// What an agent's links and inlets share. Any thread may use it.
struct Fabric {
  Fabric(std::vector<std::shared_ptr<Device>> ports, const AgentOptions& settings,
         Counters& counts);

  /// The ports of these rails.
  std::string describe(Rails rails) const;
  Rails nearest(const Memory& memory) const;
  Duration rail_patience() const { return std::min(options.rail_timeout, options.peer_timeout); }

  /// One for each rail.
  const std::vector<std::shared_ptr<Device>> devices;
  const AgentOptions& options;
  Counters& counters;
  /// One for each rail. They belong to the loop's thread.
  std::deque<BouncePool> bounce_pools;
  /// Owns the queue pairs that post.
  Loop loop{"towline-verbs"};
  /// Sets rails up, which can block.
  Loop mender{"towline-mender"};

 private:
  std::vector<std::string> names_;
  /// Empty where there is one rail, or the machine cannot be read.
  std::optional<Topology> topology_;
};

}  // namespace towline::verbs
