#include <endian.h>

#include <fstream>
#include <iomanip>

#include <towline/common/error.hpp>
#include <towline/common/parse.hpp>
#include <towline/common/system.hpp>
#include <towline/transport/backends/verbs/service_class.hpp>

namespace towline::verbs {
namespace {

/// Returns the first of these variables that holds a number up to `most`. They belong to other
/// libraries, which also accept words such as "auto", so any other value is passed over.
std::optional<ClassSetting> from_environment(std::initializer_list<const char*> names, int most) {
  for (const char* name : names) {
    const auto value = to_number<uint8_t>(trim(environment(name)));
    if (value && *value <= most) return ClassSetting{*value, name};
  }
  return std::nullopt;
}

std::optional<uint16_t> parse_partition(std::string_view spelled) {
  spelled = trim(spelled);
  const bool is_hex = spelled.starts_with("0x") || spelled.starts_with("0X");
  const auto key = to_number<uint16_t>(spelled.substr(is_hex ? 2 : 0), is_hex ? 16 : 10);
  const uint16_t partition = PartitionKey{0, key.value_or(0)}.partition();
  return partition != 0 ? std::optional(partition) : std::nullopt;
}

}  // namespace

std::string read_attribute(const std::filesystem::path& file) {
  std::ifstream in(file);
  std::string line;
  std::getline(in, line);
  return line;
}

std::optional<uint8_t> forced_traffic_class(const ibv_device& device, uint8_t port_number) {
  constexpr std::string_view kLabel = "Global tclass=";
  const std::string line =
      read_attribute(text(device.ibdev_path, "/tc/", int{port_number}, "/traffic_class"));
  if (!line.starts_with(kLabel)) return std::nullopt;
  return to_number<uint8_t>(trim(std::string_view(line).substr(kLabel.size())));
}

ClassSetting choose_traffic_class(const ibv_device& device, uint8_t port_number, bool ethernet,
                                  const AgentOptions& options) {
  if (options.traffic_class >= 0) {
    return {static_cast<uint8_t>(options.traffic_class), "the option traffic_class"};
  }
  if (const auto forced = forced_traffic_class(device, port_number)) return {*forced, "the driver"};
  if (auto set = from_environment({"NCCL_IB_TC", "UCX_IB_TRAFFIC_CLASS"}, 255)) return *set;
  if (!ethernet) return {};
  const auto of_cm =
      to_number<uint8_t>(read_attribute(text("/sys/kernel/config/rdma_cm/", device.name, "/ports/",
                                             int{port_number}, "/default_roce_tos")));
  // RDMA CM shows 0 until someone sets a class.
  return of_cm.value_or(0) != 0 ? ClassSetting{of_cm.value_or(0), "RDMA CM"} : ClassSetting{106};
}

ClassSetting choose_service_level(const AgentOptions& options) {
  if (options.service_level >= 0) {
    return {static_cast<uint8_t>(options.service_level), "the option service_level"};
  }
  return from_environment({"NCCL_IB_SL", "UCX_IB_SL"}, 15).value_or(ClassSetting{});
}

std::string spell_partition_key(uint16_t key) {
  return text("0x", std::hex, std::setw(4), std::setfill('0'), key);
}

std::vector<PartitionKey> choose_partitions(ibv_context* context, uint8_t port_number,
                                            const ibv_port_attr& port,
                                            const AgentOptions& options) {
  const std::optional<uint16_t> wanted = parse_partition(options.partition_key);
  if (!wanted && !options.partition_key.empty()) {
    throw InvalidArgumentError("partition_key must be a key such as 0x8001, not ",
                               quote(options.partition_key));
  }
  // RoCE has only the default partition, so the setting must not exclude a host's Ethernet ports.
  if (port.link_layer == IBV_LINK_LAYER_ETHERNET) return {{0, 0xffff}};
  const auto preferred = to_number<uint16_t>(environment("NCCL_IB_PKEY"));
  std::vector<PartitionKey> usable;
  std::string listed;
  for (uint16_t index = 0; index < port.pkey_tbl_len; ++index) {
    __be16 raw = 0;
    if (ibv().query_pkey(context, port_number, index, &raw) != 0) continue;
    const PartitionKey row{index, be16toh(raw)};
    if (row.partition() == 0) continue;
    listed += text(listed.empty() ? "" : ", ", spell_partition_key(row.key));
    if (wanted && row.partition() != *wanted) continue;
    usable.insert(index == preferred ? usable.begin() : usable.end(), row);
  }
  if (!usable.empty()) return usable;
  if (!wanted) throw ResourceError("the port is in no partition");
  throw ResourceError("the port is not in the partition ", spell_partition_key(*wanted | 0x8000U),
                      "; it has ", listed.empty() ? "none" : listed);
}

}  // namespace towline::verbs
