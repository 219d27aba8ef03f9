#pragma once

#include <towline/transport/backends/verbs/device.hpp>

namespace towline::verbs {

/// The machine's RDMA devices.
struct DeviceList {
  /// Throws NotFoundError if there is none.
  DeviceList();

  VerbsHandle<ibv_device*> owned;
  /// By name, so that like machines pair like ports.
  std::vector<ibv_device*> devices;
};

/// The context, and how many ports it has. Throws ResourceError.
std::pair<std::shared_ptr<ibv_context>, uint8_t> open_device(ibv_device* device);

/// Opens the ports that `options.nic` names, each of which must work; or else all that do.
/// Throws when that leaves none: NotFoundError if the machine has no RDMA device at all.
std::vector<std::shared_ptr<VerbsDevice>> open_ports(const AgentOptions& options,
                                                     Counters& counters);

}  // namespace towline::verbs
