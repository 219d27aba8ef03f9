#include <algorithm>

#include <towline/common/random.hpp>
#include <towline/common/system.hpp>
#include <towline/transport/backend/backlog.hpp>
#include <towline/transport/backend/device_sample.hpp>
#include <towline/transport/backend/dma_buf_scope.hpp>
#include <towline/transport/backend/locked_memory.hpp>
#include <towline/transport/backends/libfabric/domain.hpp>

namespace towline::libfabric {
namespace {

constexpr uint64_t kCopyBlockBytes = 16 * kKiB;
constexpr uint64_t kBlocksInSlab = 32;

uint64_t rights_for(Access access) {
  switch (access) {
    case Access::kLocalRead:
      return FI_WRITE;
    case Access::kLocalWrite:
      return FI_WRITE | FI_READ;
    case Access::kRemoteRead:
      return FI_REMOTE_READ;
    case Access::kRemoteWrite:
      break;
  }
  // Where EFA emulates a write, the target reads the bytes into this memory.
  return FI_REMOTE_READ | FI_REMOTE_WRITE | FI_READ;
}

uint64_t limit_of(uint64_t setting) { return setting == 0 ? UINT64_MAX : setting; }

}  // namespace

FabricDomain::FabricDomain(const OfferedDevice& device, const AgentOptions& options,
                           Counters& counters)
    : device_(device),
      max_message_(std::min({Backlog::kSliceBytes, limit_of(options.max_message_size),
                             limit_of(info().ep_attr->max_msg_size)})),
      registrations_(
          [this, &counters](Region region, Access access, Device* gpu) {
            auto handle = gpu != nullptr ? register_dma_buf(region, access, *gpu) : nullptr;
            if (!handle) handle = register_region(region, access, gpu);
            ++counters.registrations;
            return handle;
          },
          limit_of(options.max_region_size)) {
  check(ofi().fabric(info().fabric_attr, &fabric_, nullptr), "open the fabric");
  const std::shared_ptr<fid_fabric> fabric(fabric_, FabricDeleter());
  fid_domain* domain = nullptr;
  check(fi_domain(fabric_, &info(), &domain, nullptr), "open a domain");
  domain_ = {domain, [kept = fabric](fid_domain* spent) mutable {
               FabricDeleter()(spent);
               kept = nullptr;
             }};
  sample_region_ = register_region(sample_->region(), Access::kRemoteRead, nullptr);
}

uint64_t FabricDomain::rate() const {
  const fid_nic* nic = info().nic;
  return nic != nullptr && nic->link_attr != nullptr ? nic->link_attr->speed / 8 : 0;
}

KeyWindow FabricDomain::sample() const {
  return {sample_->region().start - sample_region_->origin, 1,
          fi_mr_key(sample_region_->handle.get())};
}

KeyWindows FabricDomain::windows_of(const Memory& memory, const RegisteredMemory& registered) {
  KeyWindows windows = list_windows(memory, registered, [](const Registration& part) {
    return fi_mr_key(region_of(part).handle.get());
  });
  for (KeyWindow& window : windows) {
    if (const Registration* part = registered.find(window.address)) {
      window.address -= region_of(*part).origin;
    }
  }
  return windows;
}

std::shared_ptr<FabricRegion> FabricDomain::register_region(Region region, Access access,
                                                            Device* gpu,
                                                            const DmaBufRange* dma_buf) const {
  const int modes = info().domain_attr->mr_mode;
  const iovec range{region.pointer(), region.size};
  WithLaterFields<fi_mr_attr> attributes;
  fi_mr_attr& wanted = attributes.fields;
  // The two kinds of range share one field.
  wanted.mr_iov = dma_buf != nullptr ? reinterpret_cast<const iovec*>(dma_buf) : &range;
  wanted.iov_count = 1;
  wanted.access = rights_for(access);
  // Over sockets the key is all that keeps a stranger out, so it must be hard to guess.
  if ((modes & FI_MR_PROV_KEY) == 0) wanted.requested_key = random_value<uint64_t>();
  const std::shared_ptr<void> entered = gpu != nullptr ? gpu->enter() : nullptr;
  if (gpu != nullptr) {
    wanted.iface = FI_HMEM_CUDA;
    wanted.device.cuda = gpu->ordinal();
  }
  auto made = std::make_shared<FabricRegion>(domain_, nullptr,
                                             (modes & FI_MR_VIRT_ADDR) != 0 ? 0 : region.start);
  fid_mr* registered = nullptr;
  const int result =
      fi_mr_regattr(handle(), &wanted, dma_buf != nullptr ? kDmaBufFlag : 0, &registered);
  if (result != 0 && dma_buf != nullptr) return nullptr;
  if (result != 0) check(result, text("register ", format_bytes(region.size)));
  made->handle.reset(registered);
  return made;
}

std::shared_ptr<FabricRegion> FabricDomain::register_dma_buf(Region region, Access access,
                                                             Device& gpu) const {
  if (ofi().version() < kNewestInterface) return nullptr;
  const Region pages = whole_pages(region);
  const auto file = DmaBufScope::export_pages(gpu, pages);
  if (!*file) return nullptr;
  const DmaBufRange range{file->get(), region.start - pages.start, region.size, pages.pointer()};
  return register_region(region, access, &gpu, &range);
}

std::string FabricDomain::probe_gpudirect(Device& gpu) const {
  const Region sample = sample_of(gpu);
  if (register_dma_buf(sample, Access::kRemoteWrite, gpu)) return "dma-buf";
  attempt([&] { register_region(sample, Access::kRemoteWrite, &gpu); })
      .within("there is no dma-buf, nor peer memory")
      .check();
  return "peer memory";
}

CopyBlock FabricDomain::take_block() {
  if (free_blocks_.empty()) {
    // With room for every block, giving one back cannot fail.
    free_blocks_.reserve((slabs_.size() + 1) * kBlocksInSlab);
    const auto memory = Allocation::create(kBlocksInSlab * kCopyBlockBytes);
    const CopySlab& slab = slabs_.emplace_back(
        memory, register_region(memory->region(), Access::kLocalWrite, nullptr));
    for (uint64_t at = 0; at < memory->size(); at += kCopyBlockBytes) {
      give_back({{memory->data() + at, kCopyBlockBytes}, fi_mr_desc(slab.region->handle.get())});
    }
  }
  const CopyBlock block = free_blocks_.back();
  free_blocks_.pop_back();
  return block;
}

void FabricDomain::check(ssize_t result, std::string_view action) const {
  if (result >= 0) return;
  const int reason = static_cast<int>(-result);
  // Only a provider that needs local registrations pins memory.
  const bool pins = (info().domain_attr->mr_mode & FI_MR_LOCAL) != 0;
  const auto limit = pins && reason == FI_ENOMEM ? locked_memory_limit() : std::nullopt;
  throw ResourceError("cannot ", action, " on ", name(), ": ",
                      reason < FI_ERRNO_OFFSET ? errno_text(reason) : ofi().strerror(reason),
                      limit ? "; " + describe_locked_memory_limit(*limit) : "");
}

}  // namespace towline::libfabric
