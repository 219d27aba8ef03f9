#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include <towline/storage/memory/memory.hpp>

struct hwloc_topology;

namespace towline {

/// Knows where a machine's NICs are, and how far each is from some memory. `NicLocality` asks
/// it on behalf of the backends. Any thread may use it.
class Topology {
 public:
  /// A place in host memory, given as the system's number for its node.
  enum class NumaNode : unsigned {};
  /// A place in a device's own memory, given as a PCI address such as "0000:84:00.0".
  struct PciDevice {
    std::string bus_id;

    auto operator<=>(const PciDevice&) const = default;
  };
  using MemoryPlace = std::variant<NumaNode, PciDevice>;

  /// The widest boundary that bytes must cross. The values go from nearest to farthest.
  enum class Distance : uint8_t {
    kPciSwitch,
    kHostBridge,
    kNumaNode,
    kPackage,  ///< The bytes cross to another node of the same processor.
    kMachine,  ///< The bytes cross between processors, or the place is unknown.
  };

  /// Reads this machine's topology, or the one that hwloc recorded in an XML file.
  explicit Topology(const std::filesystem::path& recording = {});

  size_t node_count() const;

  /// `nic` is an RDMA device or a network interface.
  Distance distance(std::string_view nic, const MemoryPlace& place) const;

  /// Confines the calling thread to those of its processors that are near any of `nics`. It does
  /// nothing if there are none.
  void bind_thread_near(std::span<const std::string> nics) const;

  /// Returns the nodes that a sample of host memory's pages are on. A page that was never touched
  /// is on no node.
  std::vector<NumaNode> locate(const Memory& memory) const;

 private:
  std::shared_ptr<hwloc_topology> machine_;
};

}  // namespace towline
