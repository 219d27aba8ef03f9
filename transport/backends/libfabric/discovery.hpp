#pragma once

#include <vector>

#include <towline/transport/backends/libfabric/library.hpp>
#include <towline/transport/options.hpp>

// These functions choose a provider and its devices. The backend calls them as it starts, and
// `check_host` calls them for `towline doctor`, on any thread.

namespace towline::libfabric {

/// An endpoint has at most this many requests in flight.
inline constexpr size_t kQueueDepth = 256;

/// One device, as a provider offers it.
struct OfferedDevice {
  /// The name that the option `nic` and hwloc know it by.
  std::string name;
  FabricHandle<fi_info> info;
};

/// The devices that an agent uses. They all belong to one fabric.
struct FabricChoice {
  /// "efa-direct", "efa", or a provider that uses sockets. Both sides must have the same.
  std::string fabric;
  std::vector<OfferedDevice> devices;

  bool is_efa() const { return fabric.starts_with("efa"); }
  /// Returns a description such as "release 2.1, efa-direct on 32 devices".
  std::string describe() const;
};

/// Finds the devices that `nic` names. If it names none, this finds every EFA device, or else the
/// loopback interface. It opens nothing.
FabricChoice choose_fabric(const AgentOptions& options);

}  // namespace towline::libfabric
