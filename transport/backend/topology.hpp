#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include <towline/transport/backend/job.hpp>

struct hwloc_topology;

namespace towline {

/// Where a machine's NICs are, and how far each is from some memory. Any thread may use it.
class Topology {
 public:
  /// Host memory, by the system's number for its node.
  enum class NumaNode : unsigned {};
  /// A device's own memory, by its address: "0000:84:00.0".
  struct PciDevice {
    std::string bus_id;
  };
  using MemoryPlace = std::variant<NumaNode, PciDevice>;

  /// The last thing that bytes must cross, nearest first.
  enum class Distance : uint8_t {
    kPciSwitch,
    kHostBridge,
    kNumaNode,
    kPackage,  ///< Another node of the same processor.
    kMachine,  ///< The links between processors. Also for what cannot be found.
  };

  /// This machine, or the one that hwloc recorded in an XML file.
  explicit Topology(const std::filesystem::path& recording = {});

  size_t node_count() const;

  /// `nic` is an RDMA device or a network interface.
  Distance distance(std::string_view nic, const MemoryPlace& place) const;

  /// For each place, the `nics` that are nearest to it. All of them when there is no place.
  Rails nearest(std::span<const std::string> nics, std::span<const MemoryPlace> places) const;

  /// The devices that hold the memory; or else the nodes that a sample of its pages are on. Pages
  /// never touched are on none.
  std::vector<MemoryPlace> locate(const Memory& memory) const;

 private:
  std::shared_ptr<hwloc_topology> machine_;
};

}  // namespace towline
