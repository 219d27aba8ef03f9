#pragma once

#include <map>
#include <mutex>
#include <optional>

#include <towline/transport/backend/topology.hpp>

namespace towline {

/// Says for each of a host's ports how far it is from some memory. Each entry is a
/// `Topology::Distance`, or `kUnreachable`.
using PortCosts = std::vector<uint8_t>;
inline constexpr uint8_t kUnreachable = 255;

/// A range of a `Memory`'s offsets that lies in one place, such as one GPU. It begins where the
/// zone before it ends.
struct Zone {
  uint64_t end = 0;
  PortCosts costs;
};

/// Tells a backend how far its ports are from memory. The backend asks when it prepares a batch and
/// when it exports a grant. Any thread may use it.
class NicLocality {
 public:
  /// `nics` names the device of each port, as hwloc knows it. If the machine's topology cannot be
  /// read, this warns, and all ports count as equally near.
  explicit NicLocality(std::vector<std::string> nics);

  /// Returns the zones of `memory`, of which there is at least one. Host memory is one zone, which
  /// is near the ports of every NUMA node that it lies on. Host memory among a GPU's counts as the
  /// GPU's.
  std::vector<Zone> zones(const Memory& memory) const;
  PortCosts costs(const Device& device) const;
  /// Returns true if a zone of host memory could be on any of several nodes, as it is before its
  /// pages have been touched.
  bool is_unplaced(const Zone& zone) const;

  /// Confines the calling thread to the processors that are near these ports.
  void bind_thread_near(std::span<const size_t> ports) const;

 private:
  PortCosts costs(const Topology::MemoryPlace& place) const;
  PortCosts costs_of_host(const Memory& memory) const;

  const std::vector<std::string> nics_;
  std::optional<Topology> topology_;
  mutable std::mutex mutex_;
  mutable std::map<Topology::MemoryPlace, PortCosts> known_;
};

}  // namespace towline
