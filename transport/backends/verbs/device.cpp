#include <algorithm>
#include <cstring>

#include <towline/common/error.hpp>
#include <towline/common/system.hpp>
#include <towline/transport/backend/device_sample.hpp>
#include <towline/transport/backend/locked_memory.hpp>
#include <towline/transport/backends/verbs/device.hpp>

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

VerbsDevice::VerbsDevice(std::shared_ptr<ibv_context> context, uint8_t port_number,
                         const AgentOptions& options, Counters& counters)
    : name_(context->device->name), port_number_(port_number) {
  if (const int reason = ibv().query_device(context.get(), &limits_)) fail("query limits", reason);
  if (const int reason = ibv().query_port(context.get(), port_number, &port_))
    fail("query", reason);
  ibv_pd* domain = ibv().alloc_pd(context.get());
  if (domain == nullptr) fail("make a protection domain", errno);
  domain_ = {domain, [kept = std::move(context)](ibv_pd* pd) { VerbsDeleter()(pd); }};
  attempt(
      [&] { gid_ = choose_gid(read_gids(domain->context, port_number, port_), options.gid_index); })
      .within(name_)
      .check();
  // A larger request gains no speed, and a cancel has to wait for it.
  max_message_ = capped(std::min<uint64_t>(port_.max_msg_sz, kMiB), options.max_message_size);
  registrations_ = std::make_unique<RegistrationCache>(
      [this, &counters](Region region, Access access, Device* gpu) {
        auto handle = gpu != nullptr ? register_dma_buf(*gpu, region, access) : nullptr;
        // Without dma-buf, the kernel registers a GPU's address through the peer memory module, if
        // that is loaded.
        if (!handle) handle = register_region(region, access);
        ++counters.registrations;
        return handle;
      },
      capped(limits_.max_mr_size, options.max_region_size));
}

bool VerbsDevice::is_active() const { return is_port_active(context(), port_number_); }

bool is_port_active(ibv_context* context, uint8_t port_number) {
  ibv_port_attr port{};
  return ibv().query_port(context, port_number, &port) == 0 && port.state == IBV_PORT_ACTIVE;
}

std::vector<Gid> read_gids(ibv_context* context, uint8_t port_number, const ibv_port_attr& port) {
  std::vector<Gid> table;
  for (int index = 0; index < port.gid_tbl_len; ++index) {
    ibv_gid_entry entry{};
    if (ibv().query_gid(context, port_number, index, &entry, 0, sizeof entry) != 0) {
      continue;  // Tables have holes where addresses were removed.
    }
    Gid& gid = table.emplace_back(index);
    if (entry.gid_type == IBV_GID_TYPE_ROCE_V1) gid.type = Gid::Type::kRoceV1;
    if (entry.gid_type == IBV_GID_TYPE_ROCE_V2) gid.type = Gid::Type::kRoceV2;
    std::memcpy(gid.address.data(), entry.gid.raw, gid.address.size());
  }
  return table;
}

std::shared_ptr<void> VerbsDevice::register_region(Region region, Access access) const {
  // Relaxed ordering is an optional flag: a device or kernel without it ignores it.
  ibv_mr* registered = ibv().reg_mr(domain(), region.pointer(), region.size, region.start,
                                    access_flags(access) | IBV_ACCESS_RELAXED_ORDERING);
  if (registered == nullptr) {
    const int reason = errno;
    // A port with its cable out can still register, so any other error on an inactive port means a
    // broken NIC. A lack of memory is never the rail's fault.
    if (reason != ENOMEM && reason != EPERM && !is_active()) {
      throw ConnectionError(name_, " has broken down: ", errno_text(reason));
    }
    fail(text("register ", format_bytes(region.size)), reason);
  }
  return own(registered);
}

std::shared_ptr<void> VerbsDevice::register_dma_buf(Device& gpu, Region region,
                                                    Access access) const {
  const Region pages = whole_pages(region);
  const Descriptor file = gpu.offer_to_nic(pages);
  if (!file || ibv().reg_dmabuf_mr == nullptr) return nullptr;
  ibv_mr* registered = ibv().reg_dmabuf_mr(
      domain(), region.start - pages.start, region.size, region.start, file.get(),
      static_cast<int>(access_flags(access) | IBV_ACCESS_RELAXED_ORDERING));
  return registered != nullptr ? own(registered) : nullptr;
}

std::shared_ptr<void> VerbsDevice::own(ibv_mr* registered) const {
  return std::shared_ptr<ibv_mr>(registered, [kept = domain_](ibv_mr* mr) { VerbsDeleter()(mr); });
}

std::string VerbsDevice::probe_gpudirect(Device& gpu) const {
  const Region sample = sample_of(gpu);
  if (register_dma_buf(gpu, sample, Access::kRemoteWrite)) return "dma-buf";
  attempt([&] { register_region(sample, Access::kRemoteWrite); })
      .within("there is no dma-buf, nor peer memory (is nvidia-peermem loaded?)")
      .check();
  return "peer memory";
}

std::string VerbsDevice::describe() const {
  return text(name_, " port ", int{port_number_}, ", ", gid_.describe());
}

void VerbsDevice::fail(std::string_view action, int reason) const {
  const auto limit = locked_memory_limit();
  throw ResourceError("cannot ", action, " on ", name_, ": ",
                      limit && (reason == ENOMEM || (reason == EPERM && *limit == 0))
                          ? describe_locked_memory_limit(*limit)
                          : errno_text(reason));
}

}  // namespace towline::verbs
