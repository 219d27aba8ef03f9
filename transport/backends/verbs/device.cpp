#include <fcntl.h>

#include <algorithm>

#include <towline/common/error.hpp>
#include <towline/common/system.hpp>
#include <towline/transport/backend/device_sample.hpp>
#include <towline/transport/backend/dma_buf_scope.hpp>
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
    : name_(context->device->name), options_(options), port_number_(port_number) {
  ibv_port_attr port{};
  if (const int reason = ibv().query_device(context.get(), &limits_)) fail("query limits", reason);
  if (const int reason = ibv().query_port(context.get(), port_number, &port)) fail("query", reason);
  ibv_pd* domain = ibv().alloc_pd(context.get());
  if (domain == nullptr) fail("make a protection domain", errno);
  domain_ = {domain, [kept = std::move(context)](ibv_pd* pd) { VerbsDeleter()(pd); }};
  refresh();
  constexpr int kDepth = 512;
  queue_depth_ = std::min({kDepth, limits_.max_qp_wr, limits_.max_cqe - 1});
  // A larger request gains no speed, and a cancel has to wait for it.
  max_message_ = capped(capped(kMiB, port.max_msg_sz), options.max_message_size);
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

uint32_t VerbsDevice::max_segments() const {
  return std::clamp(std::min(limits_.max_sge, limits_.max_sge_rd), 1, kMaxSegments);
}

std::shared_ptr<const PortState> VerbsDevice::state() const {
  const std::scoped_lock lock(mutex_);
  return state_;
}

void VerbsDevice::refresh() {
  auto state = std::make_shared<PortState>(read_port(context(), port_number_, options_));
  if (state->works()) has_worked_ = true;
  const std::scoped_lock lock(mutex_);
  if (state_ && !state->works()) {
    // A broken port cannot be asked for these, and must keep its position among the others.
    state->ethernet = state_->ethernet;
    state->bus_id = state_->bus_id;
  }
  state_ = std::move(state);
}

std::shared_ptr<ibv_cq> VerbsDevice::idle_completions() {
  const std::scoped_lock lock(mutex_);
  if (!idle_completions_) {
    idle_completions_ = VerbsHandle<ibv_cq>(ibv().create_cq(context(), 1, nullptr, nullptr, 0));
    if (!idle_completions_) fail("make a completion queue", errno);
  }
  return idle_completions_;
}

Descriptor VerbsDevice::duplicate(int descriptor) const {
  Descriptor copy(::fcntl(descriptor, F_DUPFD_CLOEXEC, 0));
  if (!copy) fail("watch for events", errno);
  return copy;
}

std::shared_ptr<void> VerbsDevice::register_region(Region region, Access access) const {
  // Relaxed ordering is an optional flag: a device or kernel without it ignores it.
  ibv_mr* registered = ibv().reg_mr(domain(), region.pointer(), region.size, region.start,
                                    access_flags(access) | IBV_ACCESS_RELAXED_ORDERING);
  if (registered == nullptr) {
    const int reason = errno;
    // A port with its cable out can still register, so any other error on an inactive port means a
    // broken NIC. A lack of memory is never the rail's fault.
    ibv_port_attr port{};
    const bool is_active =
        ibv().query_port(context(), port_number_, &port) == 0 && port.state == IBV_PORT_ACTIVE;
    if (reason != ENOMEM && reason != EPERM && !is_active) {
      throw ConnectionError(name_, " has broken down: ", errno_text(reason));
    }
    fail(text("register ", format_bytes(region.size)), reason);
  }
  return own(registered);
}

std::shared_ptr<void> VerbsDevice::register_dma_buf(Device& gpu, Region region,
                                                    Access access) const {
  const Region pages = whole_pages(region);
  const auto file = DmaBufScope::export_pages(gpu, pages);
  if (!*file || ibv().reg_dmabuf_mr == nullptr) return nullptr;
  ibv_mr* registered = ibv().reg_dmabuf_mr(
      domain(), region.start - pages.start, region.size, region.start, file->get(),
      static_cast<int>(access_flags(access) | IBV_ACCESS_RELAXED_ORDERING));
  return registered != nullptr ? own(registered) : nullptr;
}

std::shared_ptr<void> VerbsDevice::own(ibv_mr* registered) const {
  return std::shared_ptr<ibv_mr>(registered, [kept = domain_](ibv_mr* mr) { VerbsDeleter()(mr); });
}

std::string VerbsDevice::probe_gpudirect(Device& gpu) {
  const Region sample = sample_of(gpu);
  if (register_dma_buf(gpu, sample, Access::kRemoteWrite)) return "dma-buf";
  const Status status = attempt([&] { register_region(sample, Access::kRemoteWrite); });
  if (!status.ok()) {
    const std::scoped_lock lock(mutex_);
    refused_.insert(&gpu);
  }
  status.within("there is no dma-buf, nor peer memory (is nvidia-peermem loaded?)").check();
  return "peer memory";
}

bool VerbsDevice::refuses(const Device& gpu) const {
  const std::scoped_lock lock(mutex_);
  return refused_.contains(&gpu);
}

void VerbsDevice::fail(std::string_view action, int reason) const {
  const auto limit = locked_memory_limit();
  throw ResourceError("cannot ", action, " on ", name_, ": ",
                      limit && (reason == ENOMEM || (reason == EPERM && *limit == 0))
                          ? describe_locked_memory_limit(*limit)
                          : errno_text(reason));
}

}  // namespace towline::verbs
