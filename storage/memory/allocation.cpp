#include <sys/mman.h>
#include <unistd.h>

#include <atomic>

#include <towline/common/background.hpp>
#include <towline/common/error.hpp>
#include <towline/common/log.hpp>
#include <towline/common/system.hpp>
#include <towline/common/units.hpp>
#include <towline/storage/memory/allocation.hpp>
#include <towline/storage/memory/device.hpp>
#include <towline/storage/memory/sealed_file.hpp>

namespace towline {
namespace {

std::shared_ptr<Allocation> create_private(uint64_t size) {
  constexpr uint64_t kHugePage = 2 * kMiB;
  const bool huge = size >= kHugePage;
  // The slack lets the data start on a huge page. It is never touched, so it costs no memory.
  const uint64_t mapped = huge ? std::max(size, size + kHugePage) : size;
  void* base = ::mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) {
    const int reason = errno;
    throw ResourceError("cannot allocate ", format_bytes(size), ": ", errno_text(reason));
  }
  std::shared_ptr<void> mapping(base, [mapped](void* start) { ::munmap(start, mapped); });
  auto* data = static_cast<std::byte*>(mapping.get());
  if (huge) {
    const auto address = reinterpret_cast<uintptr_t>(data);
    data += align_up(address, kHugePage) - address;
    ::madvise(data, size, MADV_HUGEPAGE);
  }
  return std::make_shared<Allocation>(data, size, std::move(mapping));
}

std::shared_ptr<Allocation> create_on_host(uint64_t size, Sharing sharing) {
  // Private memory is mapped first even for a shared allocation. That refuses an impossible size,
  // whereas the system accepts a memory file of any size.
  std::shared_ptr<Allocation> made = create_private(size);
  if (sharing == Sharing::kPrivate) return made;
  const Status unshared = attempt([&] { made = create_shared_memory(size); });
  if (static std::atomic_flag warned; !unshared.ok() && !warned.test_and_set()) {
    warn(unshared.within("peers on this host will copy some memory that they could map").message());
  }
  return made;
}

}  // namespace

std::shared_ptr<Allocation> Allocation::create(uint64_t size, Location location) {
  using enum Location::Kind;
  if (size == 0) {
    if (location.kind == kHost || location.kind == kPinned) {
      return std::make_shared<Allocation>(nullptr, 0, nullptr);
    }
    return std::make_shared<Allocation>(*location.device, Region{}, nullptr);
  }
  if (location.kind == kScratch) return location.device->allocate_scratch(size);
  std::shared_ptr<Allocation> made = location.kind == kDevice
                                         ? location.device->allocate(size)
                                         : create_on_host(size, location.sharing);
  if (location.kind == kPinned) {
    // A pair drops its second first, so the pages are unpinned before they are unmapped.
    made->keeper_ = std::make_shared<std::pair<std::shared_ptr<const void>, std::shared_ptr<void>>>(
        made->keeper_, location.device->pin(whole_pages(made->region())));
  }
  if (location.kind != kHost) made->keeper_ = slow_to_free(std::move(made->keeper_));
  return made;
}

Allocation::Allocation(Device& device, Region region, std::shared_ptr<const void> keeper)
    : Allocation(region.pointer(), region.size, std::move(keeper)) {
  device_ = &device;
}

Allocation::Allocation(void* data, uint64_t size, std::shared_ptr<const void> keeper,
                       Descriptor file)
    : data_(static_cast<std::byte*>(data)),
      size_(size),
      keeper_(std::move(keeper)),
      file_(std::move(file)) {}

Allocation::~Allocation() {
  for (const auto& weak : dependents_) {
    if (const auto dependent = weak.lock()) dependent->owner_died();
  }
}

void Allocation::add_dependent(std::weak_ptr<Dependent> dependent) {
  const std::scoped_lock lock(mutex_);
  // One allocation can have a registration for each of its tensors, so expired entries are swept
  // only when the list is full.
  if (dependents_.size() == dependents_.capacity()) {
    std::erase_if(dependents_, [](const auto& weak) { return weak.expired(); });
    dependents_.reserve(2 * dependents_.size());
  }
  dependents_.push_back(std::move(dependent));
}

uint64_t page_size() { return ::sysconf(_SC_PAGESIZE); }

Region whole_pages(Region region) {
  const uint64_t start = align_down(region.start, page_size());
  return {start, align_up(region.end(), page_size()) - start};
}

}  // namespace towline
