// This file plugs hosts in, and holds the controls that change them.

#include "simulated/fabric/model.hpp"

#include <arpa/inet.h>
#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstring>

#include "simulated/fabric/host_files.hpp"

namespace towline::test::fabric {
namespace {

/// Each host has this many LIDs, and a port whose LID changes moves past those of all hosts.
constexpr int kLidsPerHost = 32;
constexpr int kLidJump = 0x1000;

/// Maps the registry from the file at `path`, or from private memory if that is null.
Registry* map_registry(const char* path) {
  const Descriptor file(path != nullptr ? ::open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600)
                                        : ::memfd_create("fabric", MFD_CLOEXEC));
  void* mapped = MAP_FAILED;
  if (file && ::ftruncate(file.get(), sizeof(Registry)) == 0) {
    mapped = ::mmap(nullptr, sizeof(Registry), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  }
  if (mapped == MAP_FAILED) {
    throw std::system_error(errno, std::generic_category(), "cannot map TOWLINE_FABRIC_FILE");
  }
  return static_cast<Registry*>(mapped);
}

void fill_gid_table(Port& port) {
  const auto add = [&](const ibv_gid& gid, ibv_gid_type type) {
    const auto index = static_cast<uint32_t>(port.gids.size());
    port.gids[index] = {gid, index, 1, type, 0};
  };
  const ibv_gid link_local{{0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0xa2, 0x88, 0xc2, 0xff, 0xfe, 0,
                            static_cast<uint8_t>(port.id.host),
                            static_cast<uint8_t>(port.id.index)}};
  const PortTable& table = port.table;
  if (!table.is_ethernet) return add(link_local, IBV_GID_TYPE_IB);
  add(link_local, IBV_GID_TYPE_ROCE_V1);
  add(link_local, IBV_GID_TYPE_ROCE_V2);
  if (table.base_address == 0) return;
  const uint32_t address =
      table.base_address + (port.id.host << (table.prefix_length < 24 ? 8 : 0));
  ibv_gid mapped{{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff}};
  const uint32_t swapped = htonl(address);
  std::memcpy(&mapped.raw[12], &swapped, sizeof swapped);
  add(mapped, IBV_GID_TYPE_ROCE_V1);
  add(mapped, IBV_GID_TYPE_ROCE_V2);
  add_interface(text("h", port.id.host, "p", port.id.index), address, table.prefix_length);
}

int plug_in(Model& model, const HostTable& table) {
  const int number = static_cast<int>(model.hosts.size());
  Host& host = *model.hosts.emplace_back(std::make_unique<Host>());
  host.table = table;
  for (const PortTable& each : table.ports) {
    const int index = static_cast<int>(host.ports.size());
    Port& port = host.ports.emplace_back();
    port.host = &host;
    port.id = {number, index};
    port.table = each;
    each.name.copy(port.name, sizeof port.name - 1);
    port.node_type = IBV_NODE_CA;
    port.transport_type = IBV_TRANSPORT_IB;
    port.lid = each.is_ethernet ? 0 : 2 + number * kLidsPerHost + index;
    port.links.resize(each.bond_members);
    fill_gid_table(port);
  }
  write_host_files(host);
  return number;
}

/// Runs `change` on a port under the lock, and then raises `event` on it, if there is one.
template <class Change>
void change_port(const PortName& name, std::optional<ibv_event_type> event, Change change) {
  Model& model = Model::get();
  const std::scoped_lock lock(model.mutex);
  std::deque<Port>& ports = model.hosts.at(name.host)->ports;
  const auto port =
      std::ranges::find_if(ports, [&](const Port& each) { return each.name == name.name; });
  if (port == ports.end()) throw std::invalid_argument(text("there is no port ", name.name));
  change(*port);
  if (event) {
    for (ModelContext* context : port->contexts) context->events.push(*event);
  }
  model.changed.notify_all();
}

template <class Use>
auto with_model(Use use) {
  Model& model = Model::get();
  const std::scoped_lock lock(model.mutex);
  model.changed.notify_all();
  return use(model);
}

/// A process that has TOWLINE_FABRIC_HOST set is one such host. It must say so to hwloc before it
/// has threads.
[[gnu::constructor]] void join_if_preloaded() try {
  const char* name = std::getenv("TOWLINE_FABRIC_HOST");
  if (name == nullptr) return;
  show_host(with_model([&](Model& model) {
    model.preloaded = host_table(name);
    model.settings.slowdown = 1;
    const int number = model.registry->joined++;
    model.add_joined_hosts();
    return number;
  }));
} catch (const std::exception& error) {
  std::fprintf(stderr, "the modelled fabric cannot start: %s\n", error.what());
  std::_Exit(1);
}

}  // namespace

Model& Model::get() {
  static Model* const kModel = [] {
    Registry* registry = map_registry(std::getenv("TOWLINE_FABRIC_FILE"));
    auto* made = new Model;
    made->registry = registry;
    return made;
  }();
  return *kModel;
}

void Model::add_joined_hosts() {
  while (preloaded && std::ssize(hosts) < registry->joined) plug_in(*this, *preloaded);
}

int no_event(int descriptor) {
  if ((::fcntl(descriptor, F_GETFL) & O_NONBLOCK) == 0) {
    with_model([](Model& model) { model.misuse("a request for an event would have blocked"); });
  }
  return errno = EAGAIN, -1;
}

void reset() {
  with_model([](Model& model) {
    for (const auto& host : model.hosts) {
      if (host->counts.contexts > 0) throw std::logic_error("a modelled device is still open");
    }
    model.hosts.clear();
    model.shown = nullptr;
    model.settings = {};
    forget_interfaces();
  });
  take_traffic();
}

int add_host(const HostTable& table) {
  return with_model([&](Model& model) { return plug_in(model, table); });
}

void show_host(int host) {
  with_model([&](Model& model) {
    model.shown = model.hosts.at(host).get();
    ::setenv("HWLOC_XMLFILE", model.shown->topology_file.c_str(), 1);
    ::setenv("HWLOC_THISSYSTEM", "1", 1);
  });
}

void set_moves_bytes(bool moves) {
  with_model([&](Model& model) { model.settings.moves_bytes = moves; });
}

void set_slowdown(double slowdown) {
  with_model([&](Model& model) { model.settings.slowdown = slowdown; });
}

void after_bytes(uint64_t bytes, std::function<void()> action) {
  with_model([&](Model& model) {
    model.settings.actions.emplace(model.carried + bytes, std::move(action));
  });
}

void set_port_up(const PortName& port, bool is_up) {
  change_port(port, is_up ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR,
              [&](Port& found) { found.table.is_up = is_up; });
}

void move_gid(const PortName& port) {
  change_port(port, IBV_EVENT_GID_CHANGE, [](Port& found) {
    // The last two entries are those of the IPv4 address.
    for (int moved = 0; moved < 2; ++moved) {
      auto entry = found.gids.extract(std::prev(found.gids.end(), 2));
      entry.mapped().gid_index = entry.key() += 2;
      found.gids.insert(std::move(entry));
    }
  });
}

void change_lid(const PortName& port) {
  change_port(port, IBV_EVENT_LID_CHANGE, [](Port& found) { found.lid += kLidJump; });
}

void set_path(const PortName& port, PathState state) {
  change_port(port, std::nullopt, [&](Port& found) { found.path = state; });
}

void set_resolution_timeout(Duration timeout) {
  with_model([&](Model& model) { model.settings.resolution_timeout = timeout; });
}

int blocked_resolutions() {
  return with_model([](Model& model) { return model.blocked_resolutions; });
}

ObjectCounts count_objects(int host) {
  return with_model([&](Model& model) { return model.hosts.at(host)->counts; });
}

std::vector<std::string> take_misuses() {
  return with_model([](Model& model) { return std::exchange(model.misuses, {}); });
}

}  // namespace towline::test::fabric
