#pragma once

#include <towline/storage/memory/registration_cache.hpp>
#include <towline/transport/backend/nic_locality.hpp>

// These functions choose the devices that carry some memory's bytes. Any EFA device can reach any
// other, so each side takes the devices that are nearest to its own memory, and registers the
// memory only with those. The backend and its links call them, on any thread.

namespace towline::libfabric {

/// Lists, for each local device, the peer's devices that it talks to.
using DevicePairs = std::vector<std::vector<size_t>>;

/// Some memory's zones, and its registrations on each local device. `Batch::hold` is a shared
/// pointer to one of these.
struct NearRegistrations {
  std::vector<Zone> zones;
  std::vector<RegisteredMemory> on_device;
};

/// Returns the devices that have the least cost.
std::vector<size_t> nearest_devices(const PortCosts& costs);

/// Pairs the two sides' nearest devices in order. The shorter list is repeated, so that every
/// nearest device has a partner.
DevicePairs pair_devices(const PortCosts& here, const PortCosts& there);

/// Returns the parts of `memory` that lie both in `regions`, which are ordered offsets, and in the
/// zones that `device` is nearest to.
std::vector<Span> spans_near(size_t device, const Memory& memory, std::span<const Zone> zones,
                             std::span<const Region> regions);

}  // namespace towline::libfabric
