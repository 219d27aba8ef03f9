#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

// These tables describe the hosts that the modelled fabric can hold. A test or a benchmark takes
// one, perhaps edits it, and passes it to `add_host`. README.md names their sources.

#pragma GCC visibility push(default)
namespace towline::test::fabric {

/// The place of a NIC or a GPU in its host's PCIe tree.
struct PciPlace {
  int bus = 0;
  /// Devices with the same number share a switch. Each switch has a host bridge of its own.
  int pci_switch = 0;
  int function = 0;

  /// The upper half of the buses belongs to the second socket.
  int socket() const { return bus < 0x80 ? 0 : 1; }
  /// Returns an address such as "0000:18:00.0".
  std::string bus_id() const;
};

/// One RDMA device, which has one port.
struct PortTable {
  std::string name;
  PciPlace place;
  /// Bytes cross a rail when the ports at their two ends have different numbers here. A storage or
  /// management port has -1, and reaches only ports of that kind.
  int rail = 0;
  bool is_ethernet = false;
  /// The rate in Gb/s. For a bond it is that of one member, which is what the port reports.
  int gigabits = 400;
  int bond_members = 1;
  /// The IPv4 address of this port on the first host, or 0 if it has none. Each further host adds 1
  /// to the last byte, or in a larger subnet than a /24 to the byte before.
  uint32_t base_address = 0;
  int prefix_length = 24;
  bool is_up = true;
  bool takes_gpu_memory = true;
  uint32_t part_id = 4129;
  std::vector<uint16_t> partitions = {0xffff};
  /// The class that an administrator has written to sysfs, or -1 for none.
  int traffic_class = -1;
};

struct HostTable {
  std::vector<PortTable> ports;
  std::vector<PciPlace> gpus = {};
  /// If this is false, a port reaches only the ports of its own rail.
  bool rails_cross = true;
  /// The socket whose NUMA node has the number 0, which is the node that real pages are on.
  int memory_socket = 0;
  /// A null host moves, checks and counts nothing, and completes each request as it is posted.
  bool is_null = false;
};

/// Returns the table of that name, or throws an error that lists the names.
HostTable host_table(std::string_view name);

}  // namespace towline::test::fabric
#pragma GCC visibility pop
