#include <algorithm>
#include <cstring>

#include <towline/common/error.hpp>
#include <towline/transport/verbs/device.hpp>
#include <towline/transport/verbs/locked_memory.hpp>

namespace towline::verbs {
namespace {

unsigned access_flags(Access access) {
  switch (access) {
    case Access::kLocalRead:
      return 0;
    case Access::kLocalWrite:
      return IBV_ACCESS_LOCAL_WRITE;
    case Access::kRemoteRead:
      return IBV_ACCESS_REMOTE_READ;
    case Access::kRemoteWrite:
      break;
  }
  return IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
}

uint64_t capped(uint64_t limit, uint64_t wanted) {
  return wanted == 0 ? limit : std::min(limit, wanted);
}

}  // namespace

Device::Device(const AgentOptions& options, Counters& counters) {
  open(options.device);
  attempt([&] { gid_ = choose_gid(read_gids(), options.gid_index); }).within(name_).check();
  // A larger request gains no speed, and a cancel has to wait for it.
  max_message_ = capped(std::min<uint64_t>(port_.max_msg_sz, kMiB), options.max_message_size);
  registrations_ = std::make_unique<RegistrationCache>(
      [this, &counters](Region region, Access access) {
        auto handle = register_region(region, access);
        ++counters.registrations;
        return handle;
      },
      capped(limits_.max_mr_size, options.max_region_size));
}

void Device::open(std::string_view wanted) {
  int count = 0;
  const Handle<ibv_device*> list(Library::get().get_device_list(&count));
  if (!list || count == 0) throw NotFoundError("there is no RDMA device");
  const std::string_view wanted_name = wanted.substr(0, wanted.find(':'));
  int wanted_port = 0;
  if (wanted_name != wanted &&
      (!(std::istringstream(std::string(wanted.substr(wanted_name.size() + 1))) >> wanted_port) ||
       wanted_port < 1)) {
    throw InvalidArgumentError("the device ", quote(wanted), " is not NAME or NAME:PORT");
  }
  std::string names;
  for (ibv_device* device : std::span(list.get(), count)) {
    names += text(names.empty() ? "" : ", ", device->name);
    if ((wanted.empty() || wanted_name == device->name) && try_device(device, wanted_port)) return;
  }
  throw ResourceError("no active InfiniBand or RoCE port",
                      wanted.empty() ? "" : text(" is named ", quote(wanted)), " (the devices are ",
                      names, ")");
}

bool Device::try_device(ibv_device* device, int wanted_port) {
  const Library& ibv = Library::get();
  // iWARP and EFA devices have no queue pairs of the kind that this backend connects.
  if (device->transport_type != IBV_TRANSPORT_IB) return false;
  name_ = device->name;
  Handle<ibv_context> context(ibv.open_device(device));
  if (!context) fail("open the device", errno);
  if (const int reason = ibv.query_device(context.get(), &limits_)) fail("query limits", reason);
  for (int number = 1; number <= limits_.phys_port_cnt; ++number) {
    port_number_ = static_cast<uint8_t>(number);
    port_ = {};
    if ((wanted_port != 0 && wanted_port != number) ||
        ibv.query_port(context.get(), port_number_, &port_) != 0 ||
        port_.state != IBV_PORT_ACTIVE) {
      continue;
    }
    ibv_pd* domain = ibv.alloc_pd(context.get());
    if (domain == nullptr) fail("make a protection domain", errno);
    domain_ = {domain, [kept = std::shared_ptr(std::move(context))](ibv_pd* pd) { Release()(pd); }};
    return true;
  }
  return false;
}

std::vector<Gid> Device::read_gids() const {
  std::vector<Gid> table;
  for (int index = 0; index < port_.gid_tbl_len; ++index) {
    ibv_gid_entry entry{};
    if (Library::get().query_gid(context(), port_number_, index, &entry, 0, sizeof entry) != 0) {
      continue;  // Tables have holes where addresses were removed.
    }
    Gid& gid = table.emplace_back(index);
    if (entry.gid_type == IBV_GID_TYPE_ROCE_V1) gid.type = Gid::Type::kRoceV1;
    if (entry.gid_type == IBV_GID_TYPE_ROCE_V2) gid.type = Gid::Type::kRoceV2;
    std::memcpy(gid.address.data(), entry.gid.raw, gid.address.size());
  }
  return table;
}

std::shared_ptr<void> Device::register_region(Region region, Access access) const {
  // Relaxed ordering is an optional flag: a device or kernel without it ignores it.
  ibv_mr* registered = Library::get().reg_mr(
      domain(), reinterpret_cast<void*>(region.start),  // NOLINT(performance-no-int-to-ptr)
      region.size, region.start, access_flags(access) | IBV_ACCESS_RELAXED_ORDERING);
  if (registered == nullptr) {
    const int reason = errno;
    fail(text("register ", format_bytes(region.size)), reason);
  }
  return std::shared_ptr<ibv_mr>(registered, [kept = domain_](ibv_mr* mr) { Release()(mr); });
}

std::string Device::describe() const {
  return text(name_, " port ", int{port_number_}, ", ", gid_.describe());
}

void Device::fail(std::string_view action, int reason) const {
  const auto limit = locked_memory_limit();
  throw ResourceError("cannot ", action, " on ", name_, ": ",
                      limit && (reason == ENOMEM || (reason == EPERM && *limit == 0))
                          ? describe_locked_memory_limit(*limit)
                          : errno_text(reason));
}

}  // namespace towline::verbs
