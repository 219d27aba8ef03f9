#pragma once

#include <towline/transport/backend/nic_locality.hpp>
#include <towline/transport/backend/remote_keys.hpp>

// These are the messages of `libfabric`. `FabricLink` sends an offer and decodes the answer on the
// thread that called `Agent::connect`, and `Backend::accept` answers it. The keys go with each
// lease: `Backend::export_memory` encodes them on a worker, `FabricLink` decodes them on the
// control thread, and `FabricSender` uses them on the backend's loop.

namespace towline::libfabric {

struct FabricOffer {
  /// The initiator's `FabricChoice::fabric`.
  std::string fabric;
  /// The address of the initiator's endpoint on each of its devices.
  std::vector<std::string> addresses;
};

/// The target's endpoint on one of its devices.
struct TargetPort {
  std::string name;
  /// The line rate in bytes per second, or 0.
  uint64_t rate;
  std::string address;
  /// One byte, which the initiator reads to test the path.
  KeyWindow sample;
};

struct FabricAnswer {
  std::vector<TargetPort> ports;
};

/// The keys of a grant, as they cross the wire.
struct FabricKeys {
  std::vector<Zone> zones;
  /// The grant's windows on each of the target's devices. The list is empty for a device that is
  /// not among the nearest to any zone.
  std::vector<Nested<KeyWindows>> windows;
};

/// The keys of a grant, as the initiator keeps them in `Lease::keys` once it has checked them.
struct FabricGrantKeys {
  /// Throws FormatError unless the keys cover `size` bytes on a target that has `ports` devices.
  FabricGrantKeys(FabricKeys keys, uint64_t size, size_t ports);

  std::vector<Zone> zones;
  /// These are indexed by the target's device.
  std::map<size_t, RemoteKeys> windows;
};

}  // namespace towline::libfabric
