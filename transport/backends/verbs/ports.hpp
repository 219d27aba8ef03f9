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
  /// The devices are sorted by PCI address, since their names can change from one boot to the next.
  std::vector<ibv_device*> devices;
};

/// Opens a device, and returns its context and its number of ports. Throws ResourceError.
std::pair<std::shared_ptr<ibv_context>, uint8_t> open_device(ibv_device* device);

/// Opens the ports that `options.nic` names, or else all of them. Ports that are down are opened
/// too, so that they can join later. Throws if none works, with NotFoundError if the machine has no
/// RDMA device.
std::vector<std::shared_ptr<VerbsDevice>> open_ports(const AgentOptions& options,
                                                     Counters& counters);

}  // namespace towline::verbs
