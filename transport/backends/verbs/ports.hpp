#pragma once

#include <towline/transport/backends/verbs/device.hpp>

// These functions find and open the machine's RDMA ports, for `make_backend` and `check_host`. They
// run on the caller's thread, and can block.

namespace towline::verbs {

/// The machine's RDMA devices.
struct DeviceList {
  /// Throws NotFoundError if there is none.
  DeviceList();

  VerbsHandle<ibv_device*> owned;
  /// The devices are sorted by name, so that identical machines pair the same ports.
  std::vector<ibv_device*> devices;
};

/// Opens a device, and returns its context and its number of ports. Throws ResourceError.
std::pair<std::shared_ptr<ibv_context>, uint8_t> open_device(ibv_device* device);

/// Opens the ports that `options.nic` names, each of which must work. If it names none, this opens
/// all that work. Throws if that leaves none, with NotFoundError if the machine has no RDMA device.
std::vector<std::shared_ptr<VerbsDevice>> open_ports(const AgentOptions& options,
                                                     Counters& counters);

}  // namespace towline::verbs
