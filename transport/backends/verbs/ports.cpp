#include <algorithm>
#include <set>

#include <towline/common/parse.hpp>
#include <towline/common/system.hpp>
#include <towline/transport/backends/verbs/ports.hpp>
#include <towline/transport/backends/verbs/wire.hpp>

namespace towline::verbs {
namespace {

using Ports = std::vector<std::shared_ptr<VerbsDevice>>;

/// Opens the device's ports. If `wanted` is not 0, it opens only that port.
Ports open_some(ibv_device* device, int wanted, const AgentOptions& options, Counters& counters) {
  // iWARP and EFA devices have no queue pairs of the kind that this backend connects.
  if (device->transport_type != IBV_TRANSPORT_IB) return {};
  const auto [context, port_count] = open_device(device);
  Ports ports;
  for (int number = 1; number <= port_count; ++number) {
    if (wanted == 0 || wanted == number) {
      ports.push_back(std::make_shared<VerbsDevice>(context, number, options, counters));
    }
  }
  return ports;
}

std::pair<std::string, int> parse_port(const std::string& spelled) {
  const size_t colon = spelled.find(':');
  if (colon == std::string::npos) return {spelled, 0};
  const int port = to_number<int>(spelled.substr(colon + 1)).value_or(0);
  if (port < 1) throw InvalidArgumentError("the NIC ", quote(spelled), " is not NAME or NAME:PORT");
  return {spelled.substr(0, colon), port};
}

std::string_view name_of(const ibv_device* device) { return device->name; }

bool works(const std::shared_ptr<VerbsDevice>& port) { return port->state()->works(); }

/// Returns true if any of the ports works. Otherwise, throws if one is active but lacks something.
bool any_works(const Ports& ports) {
  if (std::ranges::any_of(ports, works)) return true;
  for (const auto& port : ports) {
    const std::string problem = port->state()->problem;
    if (problem != kPortIsDown) throw ResourceError(port->name(), ": ", problem);
  }
  return false;
}

}  // namespace

DeviceList::DeviceList() {
  int count = 0;
  owned.reset(ibv().get_device_list(&count));
  if (!owned || count == 0) throw NotFoundError("there is no RDMA device");
  devices.assign(owned.get(), owned.get() + count);
  std::ranges::sort(devices, {}, [](const ibv_device* device) {
    return std::pair(bus_id_of(*device), name_of(device));
  });
}

std::pair<std::shared_ptr<ibv_context>, uint8_t> open_device(ibv_device* device) {
  const std::shared_ptr<ibv_context> context = VerbsHandle<ibv_context>(ibv().open_device(device));
  ibv_device_attr limits{};
  if (const int reason = context ? ibv().query_device(context.get(), &limits) : errno) {
    throw ResourceError("cannot open ", device->name, ": ", errno_text(reason));
  }
  return {context, limits.phys_port_cnt};
}

Ports open_ports(const AgentOptions& options, Counters& counters) {
  const DeviceList list;
  const std::vector<ibv_device*>& devices = list.devices;
  const auto none = [&](std::string_view which) {
    std::string names;
    for (const ibv_device* device : devices) names += text(names.empty() ? "" : ", ", device->name);
    return ResourceError("no active InfiniBand or RoCE port", which, " (the devices are ", names,
                         ")");
  };

  Ports ports;
  std::set<std::string> listed;
  for (const std::string& wanted : split_list(options.nic)) {
    const auto [name, port] = parse_port(wanted);
    const auto found = std::ranges::find(devices, name, name_of);
    const Ports opened =
        found == devices.end() ? Ports() : open_some(*found, port, options, counters);
    if (opened.empty()) throw none(text(" is named ", quote(wanted)));
    // A port that is down may come up later, but one that lacks a setting is a mistake.
    static_cast<void>(any_works(opened));
    for (const auto& each : opened) {
      if (!listed.insert(each->state()->name()).second)
        throw InvalidArgumentError("`nic` lists ", each->state()->name(), " twice");
      ports.push_back(each);
    }
  }
  if (!ports.empty() && !any_works(ports)) {
    throw ResourceError("every port in ", quote(options.nic), " is down");
  }
  if (ports.empty()) {
    Status first_failure;
    for (ibv_device* device : devices) {
      const Status status = attempt([&] {
        std::ranges::move(open_some(device, 0, options, counters), std::back_inserter(ports));
      });
      if (first_failure.ok()) first_failure = status;
    }
    if (!any_works(ports)) {
      first_failure.check();
      throw none("");
    }
  }
  if (ports.size() > kMaxPorts) std::erase_if(ports, std::not_fn(works));
  ports.resize(std::min(ports.size(), kMaxPorts));
  return ports;
}

}  // namespace towline::verbs
