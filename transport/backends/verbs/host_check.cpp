#include <towline/common/parse.hpp>
#include <towline/transport/backend/locked_memory.hpp>
#include <towline/transport/backends/factories.hpp>
#include <towline/transport/backends/verbs/ports.hpp>

namespace towline::verbs {
namespace {

using enum Finding::Verdict;

std::string describe_rate(const PortState& state) {
  return text(format_line_rate(state.rate),
              state.bond_members > 1 ? text(" in a bond of ", int{state.bond_members}) : "");
}

void check_class(const ibv_device& device, const PortState& state, const AgentOptions& options,
                 Findings& found) {
  const std::string name = text(state.device, " port ", int{state.number});
  const ClassSetting level = choose_service_level(options);
  const std::string of_level =
      text("service level ", int{level.value}, " (from ", level.origin, ')');
  if (!state.ethernet) {
    std::string keys;
    for (const PartitionKey& row : state.partitions) {
      keys += text(keys.empty() ? "" : " or ", spell_partition_key(row.key));
    }
    found.push_back({kFine, "class", text(name, ": ", of_level, ", partition ", keys)});
    return;
  }
  const auto [value, origin] = choose_traffic_class(device, state.number, true, options);
  found.push_back({kFine, "class",
                   text(name, ": traffic class ", int{value}, ", which is DSCP ", value / 4,
                        " (from ", origin, "), ", of_level)});
  if (const uint8_t forced = forced_traffic_class(device, state.number).value_or(value);
      forced != value) {
    found.push_back({kNote, "class",
                     text(name, ": the driver replaces every traffic class with ", int{forced}),
                     text("leave traffic_class unset, or change ", device.ibdev_path, "/tc/",
                          int{state.number}, "/traffic_class")});
  }
}

void check_port(ibv_context* context, uint8_t number, const AgentOptions& options,
                Findings& found) {
  const std::string name = text(context->device->name, " port ", int{number});
  ibv_port_attr port{};
  if (ibv().query_port(context, number, &port) != 0 || port.state != IBV_PORT_ACTIVE) {
    found.push_back({kNote, "RDMA", text(name, " is not active"),
                     "check its cable, and bring up its interface or start a subnet manager"});
    return;
  }
  const PortState state = read_port(context, number, options);
  found.push_back(
      {kFine, "RDMA",
       text(name, " is active: ", state.ethernet ? "Ethernet" : "InfiniBand", ", MTU ",
            128U << port.active_mtu, state.works() ? ", " + describe_rate(state) : "")});
  if (!state.works()) found.push_back({kProblem, "RDMA", text(name, ": ", state.problem)});
  for (const Gid& gid : read_gids(context, number, port)) {
    const bool is_chosen = state.works() && gid == state.gid;
    found.push_back({kFine, "GID", text(name, ", ", gid.describe(), is_chosen ? ", chosen" : "")});
  }
  if (state.works()) check_class(*context->device, state, options, found);
}

void check_data_direct(ibv_context* context, Findings& found) {
  constexpr uint32_t kConnectX8 = 4131;
  ibv_device_attr limits{};
  if (ibv().query_device(context, &limits) != 0 || limits.vendor_part_id != kConnectX8) return;
  found.push_back(
      {kNote, "GPUDirect",
       text(context->device->name,
            " is a ConnectX-8, and Towline does not use its Data Direct interface. Where "
            "that is the NIC's link to the GPU, transfers take a slower path")});
}

void check_device(ibv_device* device, const AgentOptions& options, Findings& found) {
  if (device->transport_type != IBV_TRANSPORT_IB) {
    found.push_back(
        {kNote, "RDMA",
         text(device->name, " is neither InfiniBand nor RoCE, so verbs does not use it")});
    return;
  }
  const std::vector<std::string> named = split_list(options.nic);
  const auto names_it = [&](std::string_view port) {
    return port.substr(0, port.find(':')) == device->name;
  };
  if (!named.empty() && std::ranges::none_of(named, names_it)) {
    found.push_back({kFine, "RDMA", text(device->name, " is not in nic, so it is not used")});
    return;
  }
  const Status status = attempt([&] {
    const auto [context, port_count] = open_device(device);
    for (uint8_t index = 0; index < port_count; ++index)
      check_port(context.get(), index + 1, options, found);
    check_data_direct(context.get(), found);
  });
  if (status.code() == Code::kInvalidArgument) {
    if (std::ranges::count(found, status.message(), &Finding::what) > 0) return;
    found.push_back({kProblem, "settings", status.message()});
  } else if (!status.ok()) {
    found.push_back({kProblem, "RDMA", status.message(),
                     "let this user open /dev/infiniband/* (in Docker, --device /dev/infiniband)"});
  }
}

Finding check_locked_memory(bool has_devices) {
  const std::optional<uint64_t> limit = locked_memory_limit();
  if (!limit) return {kFine, "locked memory", "unlimited"};
  const std::string size = format_bytes(*limit);
  if (!has_devices) return {kFine, "locked memory", text(size, "; only RDMA needs more")};
  const bool too_little = *limit < kLeastLockedForAuto;
  return {
      too_little ? kProblem : kNote, "locked memory",
      text(size, too_little ? ", too little for auto to take verbs"
                            : ", which bounds what RDMA can register"),
      "ulimit -l unlimited (in systemd, LimitMEMLOCK=infinity; in Docker, --ulimit memlock=-1)"};
}

}  // namespace

Findings check_host(const AgentOptions& options) {
  Findings found;
  const Status listed = attempt([&] {
    const DeviceList list;
    for (ibv_device* device : list.devices) check_device(device, options, found);
  });
  if (!listed.ok()) {
    found.push_back({kNote, "RDMA", listed.message(),
                     "if this host has an RDMA NIC, install rdma-core with its providers, and load "
                     "the NIC's driver"});
  }
  found.push_back(check_locked_memory(listed.ok()));
  return found;
}

}  // namespace towline::verbs
