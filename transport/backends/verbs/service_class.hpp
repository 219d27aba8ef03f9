#pragma once

#include <filesystem>
#include <vector>

#include <towline/transport/backends/verbs/library.hpp>
#include <towline/transport/options.hpp>

// These functions decide which traffic class, service level and partitions a port uses.
// `read_port` calls them, on any thread.

namespace towline::verbs {

/// A setting of the fabric, and where its value came from, such as "NCCL_IB_TC".
struct ClassSetting {
  uint8_t value = 0;
  std::string origin = "the default";
};

/// One row of a port's partition table.
struct PartitionKey {
  uint16_t index = 0;
  uint16_t key = 0;

  /// Returns the key without the bit that marks a full member.
  uint16_t partition() const { return key & 0x7fffU; }
  bool is_full_member() const { return key != partition(); }
};

/// Returns the first of these that is set: the option, the class that the driver is told to use,
/// NCCL's or UCX's variable, and RDMA CM's default. Otherwise RoCE gets 106, which is DSCP 26 with
/// ECN, because that is the class that vendors' guides make lossless.
ClassSetting choose_traffic_class(const ibv_device& device, uint8_t port_number, bool ethernet,
                                  const AgentOptions& options);

/// Returns the class that the driver puts on every packet of the port, whatever a program asks for.
std::optional<uint8_t> forced_traffic_class(const ibv_device& device, uint8_t port_number);

ClassSetting choose_service_level(const AgentOptions& options);

/// Returns the port's partitions that may be used, in the order of preference. Throws ResourceError
/// if there is none, and InvalidArgumentError if the option is not a key.
std::vector<PartitionKey> choose_partitions(ibv_context* context, uint8_t port_number,
                                            const ibv_port_attr& port, const AgentOptions& options);

/// Returns a key as it is usually written, such as "0x8001".
std::string spell_partition_key(uint16_t key);

/// Returns the first line of a file in sysfs, or an empty string if there is no such file.
std::string read_attribute(const std::filesystem::path& file);

}  // namespace towline::verbs
