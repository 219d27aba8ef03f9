#pragma once

#include <towline/transport/backends/verbs/gid.hpp>
#include <towline/transport/backends/verbs/service_class.hpp>

namespace towline::verbs {

inline constexpr std::string_view kPortIsDown = "the port is down";

/// What one port is like at some moment. `VerbsDevice` reads it again after each of the port's
/// events, and peers are sent it, so that they can choose a partner and connect to it.
struct PortState {
  std::string device;
  uint8_t number = 0;
  /// The device's PCI address. It is empty for a software device.
  std::string bus_id;
  bool ethernet = false;
  /// The reason why the port cannot be used. The fields below are set only if this is empty.
  std::string problem;

  Gid gid;
  /// The number of the GID's leading bits that name its subnet.
  uint8_t prefix_bits = 0;
  uint16_t lid = 0;
  /// The subnet manager's LID, which tells apart some fabrics that have the same GID prefix.
  uint16_t manager_lid = 0;
  bool needs_global_route = false;
  uint8_t mtu = 0;        ///< The active MTU, as an `ibv_mtu`.
  uint8_t max_reads = 0;  ///< The number of reads that one queue pair can serve at once.
  /// The line rate in bytes per second, of all the members if the port is a bond.
  uint64_t rate = 0;
  uint8_t bond_members = 1;
  uint8_t traffic_class = 0;
  uint8_t service_level = 0;
  std::vector<PartitionKey> partitions;

  bool works() const { return problem.empty(); }
  /// Returns true if a queue pair that was connected under `earlier` is still addressed rightly.
  bool has_address_of(const PortState& earlier) const;
  /// Returns the port as the option `nic` spells it, such as "mlx5_0:1".
  std::string name() const;
  /// Returns a description such as "mlx5_0 port 1, GID 3 (RoCE v2, 10.0.0.1)".
  std::string describe() const;
};

/// Returns the PCI address of a device, or an empty string if it has none.
std::string bus_id_of(const ibv_device& device);

std::vector<Gid> read_gids(ibv_context* context, uint8_t port_number, const ibv_port_attr& port);

/// Reads a port's state. A port that is down, or lacks what the options ask for, has a `problem`.
PortState read_port(ibv_context* context, uint8_t port_number, const AgentOptions& options);

}  // namespace towline::verbs
