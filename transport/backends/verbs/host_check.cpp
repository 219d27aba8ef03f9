#include <towline/transport/backend/locked_memory.hpp>
#include <towline/transport/backends/factories.hpp>
#include <towline/transport/backends/verbs/ports.hpp>

namespace towline::verbs {
namespace {

using enum Finding::Verdict;

void check_port(ibv_context* context, uint8_t number, const AgentOptions& options,
                Findings& found) {
  const std::string name = text(context->device->name, " port ", int{number});
  ibv_port_attr port{};
  if (ibv().query_port(context, number, &port) != 0 || port.state != IBV_PORT_ACTIVE) {
    found.push_back({kNote, "RDMA", text(name, " is not active"),
                     "check its cable, and bring up its interface or start a subnet manager"});
    return;
  }
  const bool ethernet = port.link_layer == IBV_LINK_LAYER_ETHERNET;
  found.push_back({kFine, "RDMA",
                   text(name, " is active: ", ethernet ? "Ethernet" : "InfiniBand", ", MTU ",
                        128U << port.active_mtu)});
  const std::vector<Gid> table = read_gids(context, number, port);
  int chosen = -1;
  const Status choice = attempt([&] { chosen = choose_gid(table, options.gid_index).index; });
  if (!choice.ok()) found.push_back({kProblem, "GID", choice.within(name).message()});
  for (const Gid& gid : table) {
    found.push_back(
        {kFine, "GID", text(name, ", ", gid.describe(), gid.index == chosen ? ", chosen" : "")});
  }
}

void check_device(ibv_device* device, const AgentOptions& options, Findings& found) {
  if (device->transport_type != IBV_TRANSPORT_IB) {
    found.push_back(
        {kNote, "RDMA",
         text(device->name, " is neither InfiniBand nor RoCE, so verbs does not use it")});
    return;
  }
  const Status status = attempt([&] {
    const auto [context, port_count] = open_device(device);
    for (uint8_t index = 0; index < port_count; ++index)
      check_port(context.get(), index + 1, options, found);
  });
  if (!status.ok()) {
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
