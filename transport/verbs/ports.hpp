#pragma once

#include <towline/transport/verbs/device.hpp>

namespace towline::verbs {

/// Opens the ports that `options.device` names, each of which must work; or else all that do.
/// Throws when that leaves none: NotFoundError if the machine has no RDMA device at all.
std::vector<std::shared_ptr<Device>> open_ports(const AgentOptions& options, Counters& counters);

}  // namespace towline::verbs
